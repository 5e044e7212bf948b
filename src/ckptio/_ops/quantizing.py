"""The kernels that quantise a matrix, symmetrically and with no calibration data."""

import numpy as np

from ckptio._core.dtypes import DTYPES, DType
from ckptio._core.errors import UnsupportedError
from ckptio._core.nodes import Map
from ckptio._ops.cast import simd_cast
from ckptio._ops.effects import Effect
from ckptio._ops.strips import downcast, strips, upcast
from ckptio._ops.units import Array

_LARGEST_FLOAT8 = 448
_Q8_0 = np.dtype([("scale", "u2"), ("codes", "V32")])


def _rows(units: Array) -> Array:
    """One matrix, for that of a tensor or for those of a batch, which lie one after another."""
    return units.reshape(-1, units.shape[-1])


def _finite(largest: Array, dtype: DType) -> Array:
    """The largest magnitudes of some blocks, in float32."""
    wide = upcast(largest, dtype, np.empty(largest.shape, np.float32))
    if not np.isfinite(wide).all():
        raise UnsupportedError("it has a NaN or an infinity, which cannot be quantised: spare it with --keep")
    return wide


def block_scale(node: Map, out: Array, units: Array) -> None:
    """Compute each block's largest magnitude over the limit, which is given doubled since it may be 7.5."""
    rows, limit = int(node.args[0]), np.float32(int(node.args[2]) / 2)
    units, out = _rows(units), _rows(out)
    # Without their signs, floats are in the order of their bits, and NaN comes last.
    mask, largest = np.iinfo(units.dtype).max >> 1, np.empty(out.shape, units.dtype)
    for part, _ in strips(len(units), units.shape[1], rows):
        magnitudes = units[part] & mask
        if rows > 1:
            magnitudes = magnitudes.reshape(-1, rows, units.shape[1]).max(1)
        blocks = magnitudes.reshape(len(magnitudes), out.shape[1], -1)
        largest[part.start // rows : part.stop // rows] = blocks.max(2)
    wide = _finite(largest, node.inputs[0].dtype)
    downcast(np.where(wide == 0, np.float32(1), wide / limit), out, node.dtype)
    # A scale that rounds to zero becomes the least number of its type.
    np.maximum(out, 1, out=out)


def _packed(wide: Array, bits: int) -> Array:
    """Round and pack codes as compressed-tensors does: made positive, the first in the lowest bits."""
    half = 1 << bits - 1
    np.rint(wide, out=wide).clip(-half, half - 1, out=wide)
    wide += half
    codes = wide.astype(np.uint8)
    if bits == 4:
        pairs = codes.view(np.uint16)
        codes = (pairs | pairs >> 4).astype(np.uint8)
    return codes.view(np.uint32)


def quantize(node: Map, out: Array, units: Array, scale_units: Array) -> None:
    """Divide by the scales and round. That is in float32, so each code is the nearest for its scale."""
    (weight, scale), bits = node.inputs, int(node.args[0])
    out, units, scale_units = map(_rows, (out, units, scale_units))
    scales = upcast(scale_units, scale.dtype, np.empty(scale_units.shape, np.float32))
    rows = len(units) // len(scales)
    # Only a scale that has lost precision, by being tiny, can leave a quotient far out of range.
    clips = scales.min() < (2.0**-14 if scale.dtype == "float16" else 2.0**-126)
    codes = out if out.flags.c_contiguous else np.empty_like(out, order="C")
    for part, wide in strips(*units.shape):
        upcast(units[part], weight.dtype, wide)
        first, last = part.start // rows, (part.start + len(wide) - 1) // rows
        if first == last:  # numpy is quickest along whole rows
            wide /= scales[first].repeat(wide.shape[1] // scales.shape[1])
        else:
            blocks = wide.reshape(len(wide), scales.shape[1], -1)
            blocks /= scales[np.arange(part.start, part.start + len(wide)) // rows, :, None]
        if bits:
            codes[part] = _packed(wide, bits)
            continue
        if clips:
            wide.clip(-_LARGEST_FLOAT8, _LARGEST_FLOAT8, out=wide)
        simd_cast(wide.reshape(-1), codes[part].reshape(-1), "e4m3")
    if codes is not out:
        out[...] = codes


def _largest_magnitudes(blocks: Array) -> Array:
    """For each row of units. numpy is slow along short rows, so whole words of them are turned first."""
    words = blocks.view(np.uint64).T.copy()
    magnitudes = words.view(blocks.dtype)
    magnitudes &= np.iinfo(blocks.dtype).max >> 1
    largest: Array = magnitudes.max(0)
    while len(largest) > len(blocks):
        largest = np.maximum(largest[::2], largest[1::2])
    return largest


@np.errstate(over="ignore", divide="ignore")
def quantize_blocks(node: Map, out: Array, units: Array) -> Effect:
    """ggml's Q8_0: the largest magnitude over 127 as float16, and each value times the inverse of that."""
    dtype, effect = node.inputs[0].dtype, Effect.NONE
    blocks = np.ascontiguousarray(units).reshape(-1, node.dtype.block)
    result = out if out.flags.c_contiguous else np.empty_like(out, order="C")
    fields = result.reshape(-1).view(_Q8_0)
    for part, wide in strips(*blocks.shape):
        scales = _finite(_largest_magnitudes(blocks[part]), dtype) / np.float32(127)
        effect |= downcast(scales, halves := np.empty(len(scales), np.uint16), DTYPES["float16"])
        inverses = 1 / scales
        inverses[np.isinf(inverses)] = 0
        upcast(blocks[part], dtype, wide)
        wide *= inverses[:, None]
        # Halves must round away from zero. Their last bit is clear, and setting it moves no other value
        # across a half.
        bits = wide.view(np.uint32)
        bits |= 1
        codes = np.rint(wide, out=wide).astype(np.int8)
        fields["scale"][part], fields["codes"][part] = halves, codes.reshape(-1).view("V32")
    if result is not out:
        out[...] = result
    return effect
