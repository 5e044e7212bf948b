"""The kernels that merge a LoRA adapter, with PEFT's order of operations."""

import math

import numpy as np

from ckptio._model.nodes import Map
from ckptio._ops.cast import Array
from ckptio._ops.strips import narrow, strips, widen

# BLAS has other code for the edges of a product, which may round otherwise. Padding leaves no edges, so
# that a result does not depend on where a slice or the memory budget cut it.
_TILE = 32


def _padded(matrix: Array, axis: int) -> Array:
    extra = -matrix.shape[axis] % _TILE
    numbers = np.ascontiguousarray(matrix).view(np.float32)
    return np.pad(numbers, [(0, extra * (each == axis)) for each in range(2)]) if extra else numbers


def update(node: Map, out: Array, weight: Array, b: Array, a: Array) -> bool:
    """`weight + (b @ a) * scale` in float32. The second argument has the update rounded first."""
    dtype, factor, overflow = node.inputs[0].dtype, np.float32(float(node.args[0])), False
    b, a, (rows, columns) = _padded(b, 0), _padded(a, 1), out.shape
    # Scaling by a power of two is exact, so it may as well be done to the small factor.
    if is_exact := abs(math.frexp(factor)[0]) == 0.5:
        b = b * factor
    wide = None
    with np.errstate(all="ignore"):
        for part, product in strips(len(b), a.shape[1], _TILE):
            delta = np.matmul(b[part], a, out=product)[: rows - part.start, :columns]
            if not is_exact:
                delta *= factor
            if node.args[1]:
                overflow |= narrow(delta, rounded := np.empty(delta.shape, weight.dtype), dtype)
                widen(rounded, dtype, delta)
            wide = np.empty(delta.shape, np.float32) if wide is None else wide[: len(delta)]
            np.add(widen(weight[part], dtype, wide), delta, out=wide)
            overflow |= narrow(wide, out[part], node.dtype)
    return overflow


def row_norm(node: Map, out: Array, units: Array) -> None:
    numbers = units.view(np.float32)
    out.view(np.float32)[:, 0] = np.sqrt(np.einsum("ij,ij->i", numbers, numbers, dtype=np.float64))
