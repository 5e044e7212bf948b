"""Questions about a view's strides."""

import numpy as np

from ckptio._core.dtypes import Shape, unit_dtype, unit_shape
from ckptio._core.nodes import Stored
from ckptio._core.sizes import KIB
from ckptio._ops.layout import span, strides_of
from ckptio._ops.units import Array
from ckptio._ops.views import lowest

_SMALL_VIEW, _SMALL_GAPS = 256 * KIB, 16 * KIB


def storage_order(shape: Shape, strides: Shape) -> list[int]:
    """The axes from outermost to innermost. Those that do not move through storage go first."""
    return sorted(
        range(len(shape)), key=lambda axis: (shape[axis] > 1 and strides[axis] != 0, -abs(strides[axis]))
    )


def is_permuted(shape: Shape, strides: Shape) -> bool:
    """Whether the axes are in another order than in storage, as after a transpose."""
    moving = [abs(stride) for extent, stride in zip(shape, strides) if extent > 1 and stride]
    return moving != sorted(moving, reverse=True)


def extent(node: Stored) -> tuple[int, int]:
    """The offset and the length of the bytes from the node's first in its blob to its last."""
    if node.strides is None:
        return node.offset, node.nbytes
    shape, unit = unit_shape(node.dtype, node.shape), node.dtype.unit_bytes
    return node.offset + lowest(shape, node.strides) * unit, span(shape, node.strides) * unit


def has_gaps(node: Stored) -> bool:
    """Whether much of its extent is not its own, as with a block of columns."""
    return node.strides is not None and 2 * extent(node)[1] > 3 * node.nbytes


def is_small_view(node: Stored) -> bool:
    """Whether it is so small, with its gaps, that reading its whole extent beats making a plan."""
    return (nbytes := node.nbytes) <= _SMALL_VIEW and extent(node)[1] <= nbytes + _SMALL_GAPS


def copy_view(node: Stored, start: int, out: memoryview, data: memoryview) -> None:
    """Fill `out` with the node's units from `data`, which is its blob from the byte `start` on."""
    shape, dtype = unit_shape(node.dtype, node.shape), unit_dtype(node.dtype)
    strides = [stride * dtype.itemsize for stride in strides_of(node)]
    np.ndarray(shape, dtype, out)[...] = np.ndarray(shape, dtype, data, node.offset - start, strides)


def strided_view(units: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    """A view of contiguous units. numpy checks that it stays within them."""
    size = units.itemsize
    return np.ndarray(shape, units.dtype, units, offset * size, [stride * size for stride in strides])
