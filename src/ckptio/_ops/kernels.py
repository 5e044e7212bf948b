"""The kernels that `Map` nodes name. All take and fill arrays of units, which may be strided."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptio._model.dtypes import DType
from ckptio._model.errors import UnsupportedError, quote
from ckptio._model.nodes import Map
from ckptio._ops.cast import cast, values

Array = NDArray[Any]


def _halves(units: Array, dtype: DType) -> Array:
    """A copy with one item for each real number: two to a complex unit."""
    width = dtype.unit_bytes // 2 if dtype.kind == "complex" else dtype.unit_bytes
    return np.array(units, order="C").reshape(-1).view(f"u{width}")


def _store(halves: Array, out: Array) -> None:
    out[...] = halves.view(out.dtype).reshape(out.shape)


def _byteswap(node: Map, out: Array, units: Array) -> None:
    if node.dtype.block > 1:
        from ckptio._ops.blocks import swap_blocks

        out[...] = swap_blocks(node.dtype, _block_bytes(units)).view(out.dtype).reshape(out.shape)
    else:
        _store(_halves(units, node.dtype).byteswap(inplace=True), out)


def _negate(node: Map, out: Array, units: Array) -> None:
    halves = _halves(units, node.dtype)
    if node.dtype.kind in ("float", "complex"):
        halves[slice(1, None, 2) if node.op == "conj" else ...] ^= 1 << (8 * halves.itemsize - 1)
    else:
        np.negative(halves, out=halves)
    _store(halves, out)


def _affine(node: Map, out: Array, *units: Array) -> None:
    """(quantised - zero point) * scale, in float32."""
    quantized, zero, scale = (values(each, source.dtype) for each, source in zip(units, node.inputs))
    with np.errstate(all="ignore"):
        out.view(np.float32)[...] = (quantized.astype(np.float32) - zero.astype(np.float32)) * scale.astype(
            np.float32
        )


def _block_bytes(units: Array) -> NDArray[np.uint8]:
    return np.ascontiguousarray(units).reshape(-1).view(np.uint8).reshape(-1, units.itemsize)


def _dequantize(node: Map, out: Array, units: Array) -> None:
    """`out` has one more axis than `units`: the float32 values of each block."""
    from ckptio._ops.blocks import dequantize

    direct = out.flags.c_contiguous and out.flags.aligned
    result = out if direct else np.empty(out.shape, out.dtype)
    dequantize(node.inputs[0].dtype, _block_bytes(units), result.view(np.float32).reshape(-1, out.shape[-1]))
    if not direct:
        out[...] = result


_OPS: dict[str, Callable[..., None]] = {
    "byteswap": _byteswap,
    "neg": _negate,
    "conj": _negate,
    "affine": _affine,
    "dequantize": _dequantize,
}


def apply(node: Map, out: Array, *units: Array) -> bool:
    """Fill `out` from the inputs' units. True if a finite value was too large for the result."""
    if node.op == "cast":
        return cast(units[0], node.inputs[0].dtype, out, node.dtype)
    if node.op not in _OPS:
        raise UnsupportedError(f"there is no kernel named {quote(node.op)}: upgrade ckptio")
    _OPS[node.op](node, out, *units)
    return False
