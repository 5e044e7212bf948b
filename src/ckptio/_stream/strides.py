"""Cutting a strided view into spans that are worth reading."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from ckptio._model.dtypes import Shape
from ckptio._ops.layout import span
from ckptio._stream.buffers import Array


class Span(NamedTuple):
    """Units [start, start + count), which fill `out` when seen with this shape and these strides."""

    start: int
    count: int  # type: ignore[assignment]
    shape: Shape
    strides: Shape
    out: Array

    def view(self, units: Array) -> Array:
        return np.ndarray(self.shape, units.dtype, units, 0, [s * units.itemsize for s in self.strides])


def storage_order(shape: Shape, strides: Shape) -> list[int]:
    """The axes from outermost to innermost. Those that do not move through storage go first."""
    return sorted(
        range(len(shape)), key=lambda axis: (shape[axis] > 1 and strides[axis] != 0, -abs(strides[axis]))
    )


def is_permuted(shape: Shape, strides: Shape) -> bool:
    moving = [abs(stride) for extent, stride in zip(shape, strides) if extent > 1 and stride]
    return moving != sorted(moving, reverse=True)


def spans(
    shape: Shape, strides: Shape, start: int, out: Array, most: int, gap: Callable[[int], int]
) -> Iterator[Span]:
    """Spans of at most `most` units, with no hole over `gap(rows)`. `out` may have axes beyond `shape`."""
    for axis, stride in enumerate(strides):
        if stride < 0:
            start += (shape[axis] - 1) * stride
            out = np.flip(out, axis)
    order = storage_order(shape, strides)
    out = out.transpose(*order, *range(len(order), out.ndim))
    shape, strides = tuple(shape[axis] for axis in order), tuple(abs(strides[axis]) for axis in order)
    still = sum(extent == 1 or not stride for extent, stride in zip(shape, strides))
    widest = gap(prod(shape[still:-1]) if strides[-1:] == (1,) else prod(shape[still:]))
    sparse = [
        axis
        for axis in range(still, len(shape))
        if strides[axis] - span(shape[axis + 1 :], strides[axis + 1 :]) > widest
    ]

    def cut(axis: int, shape: Shape, start: int, out: Array) -> Iterator[Span]:
        count = span(shape, strides)
        if axis == len(shape) or (count <= most and not (sparse and axis <= sparse[-1])):
            yield Span(start, count, shape, strides, out)
            return
        row = span(shape[axis + 1 :], strides[axis + 1 :])
        step = 1 if row > most or (sparse and axis <= sparse[-1]) else (most - row) // strides[axis] + 1
        for first in range(0, shape[axis], step):
            rows = min(step, shape[axis] - first)
            part = out[(slice(None),) * axis + (slice(first, first + rows),)]
            yield from cut(
                axis + 1, (*shape[:axis], rows, *shape[axis + 1 :]), start + first * strides[axis], part
            )

    return cut(still, shape, start, out)
