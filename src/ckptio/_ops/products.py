"""Matrix products, through BLAS."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ckptio._core.nodes import Map
from ckptio._ops.units import Array, values

_THIN = 32
# BLAS runs a product of so few multiplications on the calling thread. Its own threads would fight with ours.
_SERIAL_PRODUCT = 1 << 18
_LEAST_STEP, _FAT_STEP, _LEAST_WIDTH = 8, 2048, 32


def _extents(node: Map) -> tuple[int, int, int]:
    return node.shape[0], node.inputs[0].shape[1], node.shape[1]


def is_thin(node: Map) -> bool:
    """Whether a product does so little with each value that it is best computed a strip at a time."""
    return min(_extents(node)) <= _THIN


def _strips(node: Map) -> tuple[int, Iterator[slice]]:
    """The longest of the three extents (rows, inner, columns), by its number, and the strips along it."""
    extents = _extents(node)
    longest = max(extents)
    step = (
        max(_LEAST_STEP, _SERIAL_PRODUCT * longest // max(1, prod(extents))) if is_thin(node) else _FAT_STEP
    )
    return extents.index(longest), (slice(first, first + step) for first in range(0, longest, step))


def multiply_here(left: Array, right: Array, out: Array) -> Array:
    """Fill `out` with `left @ right` in blocks of columns, each so small that BLAS uses only this thread."""
    rows, inner = left.shape[-2:]
    width = max(_LEAST_WIDTH, _SERIAL_PRODUCT // (rows * inner) // _LEAST_WIDTH * _LEAST_WIDTH)
    whole = out.shape[-1] // width * width

    def blocks(matrix: Array) -> Array:
        return matrix[..., :whole].reshape(*matrix.shape[:-1], whole // width, width).swapaxes(-3, -2)

    np.matmul(left[..., None, :, :], blocks(right), out=blocks(out))
    np.matmul(left, right[..., whole:], out=out[..., whole:])
    return out


def _sum_type(node: Map, left: Array, right: Array) -> Any:
    """The type to add up in. BLAS multiplies no integers, but float64 holds all sums of small ones."""
    dtype = np.result_type(left, right)
    if dtype.kind in "fc":
        return np.promote_types(dtype, np.float64)
    if dtype.kind == "b" or is_thin(node):
        return dtype
    largest = prod(max(-int(each.min()), int(each.max())) for each in (left, right))
    return np.float64 if largest * len(right) < 1 << 53 else dtype


def matmul(node: Map, out: Array, *units: Array) -> None:
    """Multiply two matrices, summing floats in float64 and rounding once.

    BLAS sums in an order that depends on the shapes, which depend on the slice and on the memory budget. The
    wider sum keeps that from showing in a float32 result.
    """
    left, right = (values(each, source.dtype) for each, source in zip(units, node.inputs))
    result, (axis, strips) = values(out, node.dtype), _strips(node)
    wide = partial(np.asarray, dtype=_sum_type(node, left, right))

    def store(target: Array, sums: Array) -> None:
        # An integer that does not fit wraps around, as numpy's does. A float would not.
        is_integer = sums.dtype.kind == "f" and target.dtype.kind != "f"
        target[...] = sums.astype(np.int64) if is_integer else sums

    if axis == 1:
        terms = (wide(left[:, strip]) @ wide(right[strip]) for strip in strips)
        store(result, sum(terms, next(terms)))
        return
    if axis == 2:
        left, right, result = right.T, left.T, result.T
    right = wide(right)
    for strip in strips:
        store(result[strip], wide(left[strip]) @ right)
