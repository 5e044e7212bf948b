"""The kernels that turn quantised codes into values."""

import numpy as np

from ckptio._core.errors import FormatError
from ckptio._core.nodes import Map
from ckptio._ops.effects import Effect
from ckptio._ops.strips import downcast, strips, upcast
from ckptio._ops.units import Array, values

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def _nibbles(data: Array, order: object) -> Array:
    """Unpack two 4-bit values from each byte, in this order."""
    pairs: Array = data.astype(np.uint16)
    pairs = (pairs << 8 | pairs >> 4 if order == "high" else pairs << 4 | pairs) & 0x0F0F
    codes = pairs.view(np.uint8)
    return codes.reshape(-1, 8)[:, _AWQ_PLACES].reshape(codes.shape) if order == "awq" else codes


def _fields(data: Array, bits: int) -> Array:
    """Unpack values of any width up to 8 bits. Every `bits` bytes of a row hold eight of them."""
    rows, runs = len(data), -(-data.shape[1] // bits)
    padded = np.pad(data, [(0, 0), (0, runs * bits - data.shape[1])])
    spread = np.zeros((rows, runs, 8), np.uint8)
    spread[..., :bits] = padded.reshape(rows, runs, bits)
    numbers = spread.view(np.uint64)[..., 0].copy()
    for place in range(8):
        spread[..., place] = numbers >> np.uint64(place * bits) & np.uint64(2**bits - 1)
    return spread.reshape(rows, -1)


def unpack(node: Map, out: Array, words: Array) -> None:
    bits, order = node.args
    data = np.ascontiguousarray(words).reshape(-1, words.shape[-1]).view(np.uint8)
    codes = data if bits == 8 else _nibbles(data, order) if bits == 4 else _fields(data, int(bits))
    out[...] = codes[:, : out.shape[-1]].reshape(out.shape)


def take(node: Map, out: Array, table: Array, units: Array) -> None:
    """`table[..., indices]`: a code book's values, or the scale of each column's group."""
    indices, length = values(units, node.inputs[1].dtype), table.shape[-1]
    if not 0 <= indices.min() <= indices.max() < length:
        raise FormatError(f"it has a code or a group's number that is not among the {length:,} there are")
    if table.ndim > 1 or not out.flags.c_contiguous:
        out[...] = table.take(indices, axis=-1)
        return
    # numpy first widens the indices to 64 bits, and those should stay in the cache.
    flat, results = indices.reshape(-1), out.reshape(-1)
    for part, _ in strips(flat.size, 4):
        table.take(flat[part], out=results[part], mode="wrap")


def repeat(node: Map, out: Array, units: Array) -> None:
    axis, times = map(int, node.args)
    axis -= len(node.shape)
    out[...] = units.take(np.arange(out.shape[axis]) // times, axis)


def scale(node: Map, out: Array, codes: Array, *given: Array) -> Effect:
    """`(codes - zero) * scale` in float32, rounded once. The zeros follow the scales, if there are any."""
    columns, size = out.shape[-1], int(node.args[0]) or out.shape[-1]
    factors = [
        np.broadcast_to(each.view(np.float32), (*out.shape[:-1], each.shape[-1])).reshape(-1, each.shape[-1])
        for each in given
    ]
    result = out if out.ndim == 2 or out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    codes, rows, effect = codes.reshape(-1, columns), result.reshape(-1, columns), Effect.NONE
    whole = columns // size
    for part, wide in strips(len(rows), columns):
        upcast(codes[part], node.inputs[0].dtype, wide)
        full, rest = wide[:, : whole * size].reshape(len(wide), whole, size), wide[:, whole * size :]
        for function, factor in reversed(list(zip((np.multiply, np.subtract), factors))):
            function(full, factor[part, :whole, None], out=full)
            function(rest, factor[part, -1:], out=rest)
        effect |= downcast(wide, rows[part], node.dtype)
    if result is not out:
        out[...] = result
    return effect
