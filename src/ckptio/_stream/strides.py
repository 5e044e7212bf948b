"""Cutting a strided view of a file into spans that are worth reading."""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckptio._core.dtypes import Shape, unit_shape
from ckptio._core.nodes import Stored
from ckptio._ops.layout import span, strides_of
from ckptio._ops.units import Array
from ckptio._ops.views import lowest
from ckptio._stream import tuning


def storage_order(shape: Shape, strides: Shape) -> list[int]:
    """The axes from outermost to innermost. Those that do not move through storage go first."""
    return sorted(
        range(len(shape)), key=lambda axis: (shape[axis] > 1 and strides[axis] != 0, -abs(strides[axis]))
    )


def is_permuted(shape: Shape, strides: Shape) -> bool:
    """Whether the axes are in another order than in storage, as after a transpose."""
    moving = [abs(stride) for extent, stride in zip(shape, strides) if extent > 1 and stride]
    return moving != sorted(moving, reverse=True)


def strided_view(units: Array, shape: Shape, strides: Shape, offset: int) -> Array:
    """A view of contiguous units. numpy checks that it stays within them."""
    size = units.itemsize
    return np.ndarray(shape, units.dtype, units, offset * size, [stride * size for stride in strides])


class Span(NamedTuple):
    """`nbytes` from `offset` in the blob, which hold the part of the tensor that `box` picks."""

    offset: int
    nbytes: int
    box: Any


class Spans:
    """One range for each box of a grid over the tensor, with the boxes that cost the least to read."""

    def __init__(self, node: Stored) -> None:
        self._node, self._unit = node, node.dtype.unit_bytes
        self._shape, self._strides = shape, strides = unit_shape(node.dtype, node.shape), strides_of(node)
        self._order = [axis for axis in storage_order(shape, strides) if shape[axis] > 1 and strides[axis]]
        tuned = tuning.for_blob(node.blob)
        runs = prod(shape[axis] for axis in self._order if abs(strides[axis]) > 1)
        # A request is worth as many bytes as we would read through to save it.
        self._request_bytes = tuned.gap(runs)
        self._box = min(self._boxes(tuned.scratch // self._unit), key=self._cost)
        self.count, self.cost = self._count(self._box), self._cost(self._box)

    def _boxes(self, most: int) -> Iterator[Shape]:
        """The candidate boxes, of at most `most` units: whole on inner axes, and one index on outer ones."""
        box = list(self._shape)
        for axis in self._order:
            box[axis] = 1
            if (row := span(tuple(box), self._strides)) <= most:
                rows = min(self._shape[axis], (most - row) // abs(self._strides[axis]) + 1)
                yield (*box[:axis], rows, *box[axis + 1 :])
        yield tuple(box)

    def _count(self, box: Shape) -> int:
        return prod(-(-extent // step) for extent, step in zip(self._shape, box))

    def _cost(self, box: Shape) -> int:
        boxes = prod(self._shape) / prod(box)
        return int(boxes * span(box, self._strides) * self._unit) + self._count(box) * self._request_bytes

    def __iter__(self) -> Iterator[Span]:
        """Yield the spans in the order of the file, which compressed data needs."""
        shape, strides, box = self._shape, self._strides, self._box
        cut = [axis for axis in reversed(self._order) if box[axis] < shape[axis]]
        firsts = {axis: range(0, shape[axis], box[axis])[:: 1 if strides[axis] > 0 else -1] for axis in cut}
        index, extents = [slice(None)] * len(shape), list(box)
        for number in range(self.count):
            start = 0
            for axis in cut:
                number, place = divmod(number, len(firsts[axis]))
                first = firsts[axis][place]
                index[axis] = slice(first, first + box[axis])
                extents[axis] = min(box[axis], shape[axis] - first)
                start += first * strides[axis]
            start += lowest(tuple(extents), strides)
            nbytes = span(tuple(extents), strides) * self._unit
            yield Span(self._node.offset + start * self._unit, nbytes, (*index, ...))
