"""The kernels that the table names. Each fills `out` from its inputs, arrays of units that may be strided.

A kernel returns its `Effect`, if it rounds, or if it can spoil a value with no overflow or division by zero.
Those two the processor reports, at no cost.
"""

import cmath
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptio._core.dtypes import DType
from ckptio._core.errors import ArgumentError, PlanError
from ckptio._core.nodes import Map
from ckptio._ops import cast as casts
from ckptio._ops.effects import Effect, of_rounding
from ckptio._ops.table import operands
from ckptio._ops.units import Array, is_plain, values


def _halves(units: Array, dtype: DType) -> Array:
    """A copy with one item for each real number: two to a complex unit."""
    width = dtype.unit_bytes // 2 if dtype.kind == "complex" else dtype.unit_bytes
    return np.array(units, order="C").reshape(-1).view(f"u{width}")


def _store(halves: Array, out: Array) -> None:
    out[...] = halves.view(out.dtype).reshape(out.shape)


def byteswap(node: Map, out: Array, units: Array) -> None:
    if node.dtype.block > 1:
        from ckptio._ops.blocks import swap_blocks

        out[...] = swap_blocks(node.dtype, _block_bytes(units)).view(out.dtype).reshape(out.shape)
    else:
        _store(_halves(units, node.dtype).byteswap(inplace=True), out)


def negate(node: Map, out: Array, units: Array) -> None:
    """Negate each value, or for "conj" its imaginary part. A float has only its sign bit flipped."""
    halves = _halves(units, node.dtype)
    if node.dtype.kind in ("float", "complex"):
        halves[slice(1, None, 2) if node.op == "conj" else ...] ^= 1 << (8 * halves.itemsize - 1)
    else:
        np.negative(halves, out=halves)
    _store(halves, out)


def _input_values(node: Map, units: Sequence[Array]) -> list[Array]:
    return [values(each, source.dtype) for each, source in zip(units, node.inputs)]


def affine(node: Map, out: Array, *units: Array) -> None:
    """(quantised - zero point) * scale, in float32."""
    quantized, zero, scale = _input_values(node, units)
    centred = quantized.astype(np.float32) - zero.astype(np.float32)
    out.view(np.float32)[...] = centred * scale.astype(np.float32)


def _block_bytes(units: Array) -> NDArray[np.uint8]:
    return np.ascontiguousarray(units).reshape(-1).view(np.uint8).reshape(-1, units.itemsize)


def dequantize(node: Map, out: Array, units: Array) -> None:
    from ckptio._ops import blocks

    direct = is_plain(out)
    result = out if direct else np.empty(out.shape, out.dtype)
    packed = node.inputs[0].dtype
    blocks.dequantize(packed, _block_bytes(units), result.view(np.float32).reshape(-1, packed.block))
    if not direct:
        out[...] = result


def cast(node: Map, out: Array, units: Array) -> Effect:
    source = node.inputs[0].dtype
    return of_rounding(units, source, out, node.dtype, casts.cast(units, source, out, node.dtype))


def ufunc(node: Map, out: Array, *units: Array) -> Effect:
    """Apply the numpy function that has the operation's name."""
    arrays, result = _input_values(node, units), values(out, node.dtype)
    given = operands(arrays, node.args)
    try:
        getattr(np, node.op)(*given, out=result)
    except ValueError as error:  # an integer to a negative power
        raise ArgumentError(f"{error} Cast to a float first") from None
    if node.dtype.kind not in ("float", "complex") or not _may_spoil(node, given, result):
        return Effect.NONE
    spoiled = reduce(np.logical_and, map(np.isfinite, arrays), ~np.isfinite(result))
    return Effect.NON_FINITE if spoiled.any() else Effect.NONE


def _may_spoil(node: Map, given: Sequence[Any], result: Array) -> bool:
    """Whether it may have made a NaN or an infinity in a way that is no overflow and no division by zero."""
    if node.op in ("sqrt", "power"):
        return not np.isfinite(result).all()
    number = given[int(node.args[2])] if node.args else 0
    is_wild = isinstance(number, float | complex) and not cmath.isfinite(number)
    return is_wild or (node.op == "divide" and not np.asarray(given[1]).all())


def where(node: Map, out: Array, condition: Array, *units: Array) -> None:
    """Choose between two units at each place."""
    inputs, chosen = iter(units), condition.view(np.bool_)
    first, second = (
        np.frombuffer(bytes.fromhex(str(text)), out.dtype)[0] if text else next(inputs) for text in node.args
    )
    if out.dtype.kind != "u":
        out[...] = np.where(chosen, first, second)
        return
    # numpy's own `where` branches at each value, which takes ten times as long as these three passes.
    np.bitwise_xor(first, second, out=out)
    out *= chosen
    out ^= second


def unreadable(node: Map, out: Array, *units: Array) -> None:
    raise PlanError(str(node.args[0]))
