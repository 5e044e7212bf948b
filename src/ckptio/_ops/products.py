"""The kernel of the matrix product."""

from collections.abc import Iterator
from math import prod

import numpy as np

from ckptio._core.nodes import Map
from ckptio._ops.units import Array, values

_THIN = 32
# BLAS runs a product of so few multiplications on the calling thread. Its own threads would fight with ours.
SERIAL_PRODUCT = 1 << 18
_LEAST_STEP = 8


def _extents(node: Map) -> tuple[int, int, int]:
    return node.shape[0], node.inputs[0].shape[1], node.shape[1]


def is_thin(node: Map) -> bool:
    """Whether a product does so little with each value that it is best computed a strip at a time."""
    return min(_extents(node)) <= _THIN


def _strips(node: Map) -> tuple[int, Iterator[slice]]:
    """The longest of the three extents (rows, inner, columns), by its number, and the strips along it."""
    extents = _extents(node)
    longest = max(extents)
    step = max(_LEAST_STEP, SERIAL_PRODUCT * longest // max(1, prod(extents))) if is_thin(node) else longest
    return extents.index(longest), (slice(first, first + step) for first in range(0, longest, step))


def _widened(factor: Array) -> Array:
    is_inexact = factor.dtype.kind in "fc"
    return factor.astype(np.promote_types(factor.dtype, np.float64), copy=False) if is_inexact else factor


def matmul(node: Map, out: Array, *units: Array) -> None:
    """Multiply two matrices, summing floats in float64 and rounding once.

    BLAS sums in an order that depends on the shapes, which depend on the slice and on the memory budget. The
    wider sum keeps that from showing in a float32 result.
    """
    left, right = (values(each, source.dtype) for each, source in zip(units, node.inputs))
    result, (axis, strips) = values(out, node.dtype), _strips(node)
    if axis == 1:
        terms = (_widened(left[:, strip]) @ _widened(right[strip]) for strip in strips)
        result[...] = sum(terms, next(terms))
        return
    if axis == 2:
        left, right, result = right.T, left.T, result.T
    right = _widened(right)
    for strip in strips:
        result[strip] = _widened(left[strip]) @ right
