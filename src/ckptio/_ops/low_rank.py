"""The kernels that merge a LoRA adapter, with PEFT's order of operations."""

import math

import numpy as np

from ckptio._core.nodes import Map
from ckptio._ops.effects import Effect
from ckptio._ops.products import multiply_here
from ckptio._ops.strips import downcast, strips, upcast
from ckptio._ops.units import Array


def _fixed_point(factor: Array, rank_axis: int) -> Array:
    """The factor in float64, with each vector rounded to a grid on which its dot products are exact.

    BLAS adds in an order that depends on the shapes and on the processor. An exact sum is the same in any
    order, so a merge gives the same bytes for every slice, memory budget and machine. Up to rank 32, the grid
    is as fine as float32 is at the vector's largest value. It loses one bit for every fourfold rank.
    """
    numbers = factor.view(np.float32).astype(np.float64)
    bits = (53 - (numbers.shape[rank_axis] - 1).bit_length()) // 2
    _, exponent = np.frexp(abs(numbers).max(rank_axis, keepdims=True))
    step = np.ldexp(1.0, exponent - bits)
    return np.rint(numbers / step) * step  # type: ignore[no-any-return]


def update(node: Map, out: Array, weight: Array, b: Array, a: Array) -> Effect:
    """Compute `weight + (b @ a) * scale` in float32. Old plans set `args[1]` to round the update first."""
    dtype, scale = node.inputs[0].dtype, np.float32(float(node.args[0]))
    exact = None
    b, a = _fixed_point(b, -1), _fixed_point(a, -2)
    # An adapter from a run that diverged spoils a sound weight.
    effect = Effect.NONE if np.isfinite(b.sum() + a.sum() + scale) else Effect.NON_FINITE
    # Scaling by a power of two is exact, so it may as well be done to the small factor.
    if is_exact := abs(math.frexp(scale)[0]) == 0.5:
        b *= scale
    *batch, rows, columns = out.shape
    for strip, flat in strips(rows, out.size // rows):
        part, delta = np.s_[..., strip, :], flat.reshape(*batch, -1, columns)
        exact = np.empty(delta.size) if exact is None else exact[: delta.size]
        delta[...] = multiply_here(b[part], a, exact.reshape(delta.shape))
        if not is_exact:
            delta *= scale
        if node.args[1]:
            rounded = np.empty(delta.shape, weight.dtype)
            effect |= downcast(delta, rounded, dtype) & Effect.OVERFLOWED
            upcast(rounded, dtype, delta)
        # The float64 sums are done with, and their memory is in the cache.
        delta += upcast(weight[part], dtype, exact.view(np.float32)[: delta.size].reshape(delta.shape))
        effect |= downcast(delta, out[part], node.dtype)
    return effect


def row_norm(node: Map, out: Array, units: Array) -> None:
    """Compute each row's Euclidean norm. numpy adds a contiguous row in one fixed order, so it is stable."""
    for part, _ in strips(*units.shape):
        squares = np.square(units[part].view(np.float32), dtype=np.float64, order="C")
        out.view(np.float32)[part, 0] = np.sqrt(squares.sum(1))
