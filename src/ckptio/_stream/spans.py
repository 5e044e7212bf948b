"""Reading a stored tensor that is sliced, transposed or picked from, and putting its bytes in place."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckptio._core.blobs import Source
from ckptio._core.dtypes import Shape, unit_dtype, unit_shape
from ckptio._core.nodes import Node, Stored
from ckptio._core.ranges import merged
from ckptio._core.sizes import KIB, MIB
from ckptio._ops import gather, layout
from ckptio._ops.layout import span, strides_of
from ckptio._ops.units import Array
from ckptio._ops.views import lowest
from ckptio._stream import tuning
from ckptio._stream.reads import Ranges, Read
from ckptio._stream.strides import storage_order, strided_view

Finish = Callable[[Array, Array | None], Array]
"""Gives the result of a tensor's kernels on some of its stored units, in the array if one is passed."""

_PLANNED_ROWS, _TASK_RANGES = 1 << 15, 512
# This many rows take as much memory to keep track of as one read does.
_ROWS_IN_A_READ = 32
_FEW_SPANS = 16


def _as_slice(positions: Array) -> Any:
    """A slice if the positions rise evenly, since numpy then needs no copy; otherwise they themselves."""
    step = int(positions[1] - positions[0]) if len(positions) > 1 else 1
    is_even = step > 0 and (len(positions) < 3 or (positions[1:] - positions[:-1] == step).all())
    return slice(positions[0], positions[-1] + 1, step) if is_even else positions


def _picked(units: Array, lists: dict[int, Array]) -> Array:
    for axis, positions in lists.items():
        units = gather.picked(units, axis, positions)
    return units


class Spans:
    """Plans the reads of a `Stored` node, or of gathers over one.

    The tensor is cut into a grid of the boxes that cost the least to read. Where those are many and short, or
    a list picks among them, they are *rows*: numpy plans them, and one read takes hundreds.
    """

    def __init__(self, node: Node, *, is_one_of_passes: bool = False) -> None:
        """If it `is_one_of_passes`, others will read the rows between these, so wide gaps are skipped."""
        stored = gather.under(node)
        assert isinstance(stored, Stored)
        self._node, self._unit = stored, stored.dtype.unit_bytes
        self._lists = {} if stored is node else gather.lists_of(node)
        self._shape, self._strides = shape, strides = unit_shape(node.dtype, stored.shape), strides_of(stored)
        self._order = [axis for axis in storage_order(shape, strides) if shape[axis] > 1 and strides[axis]]
        self._tuned = tuned = tuning.for_blob(stored.blob)
        wanted = unit_shape(node.dtype, node.shape)
        runs = prod(wanted[axis] for axis in self._order if abs(strides[axis]) > 1 or axis in self._lists)
        # A request is worth as many bytes as we would read through to save it.
        self._gap = tuned.gap(runs)
        self._box = min(self._boxes(tuned.scratch // self._unit), key=self._cost)
        self.count, self.cost = self._count(self._box), self._cost(self._box)
        """How many reads there are to keep track of, and their work in bytes."""
        self._outer = self._outer_axes()
        if self._outer:
            rows, whole = prod(wanted[axis] for axis in self._outer), self._bytes_from(0)
            self.cost = min(rows * (self._bytes_from(len(self._outer)) + self._gap), whole + self._gap)
            requests = min(rows, whole // self._gap) if tuned is tuning.REMOTE else 0
            self.count = 1 + max(rows // _ROWS_IN_A_READ, requests)
            if is_one_of_passes and 8 * whole >= rows * self._gap:
                self._gap = 0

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
        return int(boxes * span(box, self._strides) * self._unit) + self._count(box) * self._gap

    def _bytes_from(self, depth: int) -> int:
        """The span of one position of the `depth` outermost axes."""
        inner = self._order[depth:]
        return self._unit * (1 + sum((self._shape[axis] - 1) * abs(self._strides[axis]) for axis in inner))

    def _skips_much(self, axis: int) -> bool:
        """Whether the list on this axis leaves gaps that are worth skipping."""
        step, depth = abs(self._strides[axis]) * self._unit, self._order.index(axis)
        gaps = np.diff(np.sort(self._lists[axis])) * step - self._bytes_from(depth + 1)
        return 8 * int(gaps[gaps > self._gap].sum()) > self._bytes_from(depth)

    def _outer_axes(self) -> list[int]:
        """The axes whose positions are the rows, outermost first. There are none if boxes serve better."""
        order, box, shape = self._order, self._box, self._shape
        listed = [a for a in order if a in self._lists and (box[a] < shape[a] or self._skips_much(a))]
        single = [axis for axis in order if box[axis] == 1]
        depth = max((order.index(axis) + 1 for axis in listed + single), default=0)
        if listed:
            return order[:depth]
        is_short = self.count >= _FEW_SPANS and self._bytes_from(depth) <= self._tuned.scratch // 8
        return order[:depth] if is_short and self._tuned is tuning.LOCAL else []

    def reads(self, out: Array, finish: Finish) -> Iterator[tuple[Read, int]]:
        """The reads that fill `out`, in the order of the file, each with how many reads it counts as."""
        if not self._outer:
            return self._of_boxes(out, finish)
        is_long = self._bytes_from(len(self._outer)) > self._tuned.scratch // 4
        return self._of_positions(out, finish) if is_long else self._of_rows(out, finish)

    def _of_boxes(self, out: Array, finish: Finish) -> Iterator[tuple[Read, int]]:
        shape, strides, box = self._shape, self._strides, self._box
        cut = [axis for axis in reversed(self._order) if box[axis] < shape[axis]]
        firsts = {axis: range(0, shape[axis], box[axis])[:: 1 if strides[axis] > 0 else -1] for axis in cut}
        index: Any = [slice(None)] * len(shape)
        extents = list(box)
        for number in range(self._count(box)):
            start = 0
            for axis in cut:
                number, place = divmod(number, len(firsts[axis]))
                first = firsts[axis][place]
                index[axis] = slice(first, first + box[axis])
                extents[axis] = min(box[axis], shape[axis] - first)
                start += first * strides[axis]
            held = tuple(extents)
            offset = self._node.offset + (start + lowest(held, strides)) * self._unit
            place_box = partial(self._place_box, held, out[(*index, ...)], finish)
            yield (offset, span(held, strides) * self._unit, place_box), 1

    def _place_box(self, shape: Shape, out: Array, finish: Finish, data: memoryview) -> None:
        flat = np.frombuffer(data, unit_dtype(self._node.dtype))
        finish(
            _picked(strided_view(flat, shape, self._strides, -lowest(shape, self._strides)), self._lists), out
        )

    def _of_positions(self, out: Array, finish: Finish) -> Iterator[tuple[Read, int]]:
        """Plan each position of the outermost list by itself, as each is a large tensor."""
        axis = next(axis for axis in self._outer if axis in self._lists)
        positions = self._lists[axis]
        for at in np.argsort(positions * self._strides[axis]).tolist():
            node = layout.along(self._node, axis, range(positions[at], positions[at] + 1))
            for other in self._lists.keys() - {axis}:
                node = layout.gather(node, other, self._lists[other].tolist())
            yield from Spans(node).reads(out[(slice(None),) * axis + (slice(at, at + 1),)], finish)

    def _rows(self, extents: list[int]) -> Iterator[tuple[list[Array], Array]]:
        """Some rows at a time, in the order of the file: their index in the result, and their first bytes."""
        lists = {axis: self._lists[axis] for axis in self._outer if axis in self._lists}
        orders = {axis: np.argsort(each * self._strides[axis]) for axis, each in lists.items()}
        inner = tuple(1 if axis in self._outer else extent for axis, extent in enumerate(self._shape))
        total, step = prod(extents), max(_PLANNED_ROWS, *map(len, lists.values()), 0)
        for first in range(0, total, step):
            index: list[Array] = []
            units: Any = lowest(inner, self._strides)
            numbers = np.unravel_index(np.arange(first, min(total, first + step)), extents)
            for axis, extent, at in zip(self._outer, extents, numbers):
                stride = self._strides[axis]
                index.append(orders[axis][at] if axis in lists else at if stride > 0 else extent - 1 - at)
                units = units + (lists[axis][index[-1]] if axis in lists else index[-1]) * stride
            order = np.argsort(starts := np.asarray(self._node.offset + units * self._unit), kind="stable")
            yield [each[order] for each in index], starts[order]

    def _of_rows(self, out: Array, finish: Finish) -> Iterator[tuple[Read, int]]:
        blob, most, length = self._node.blob, self._tuned.scratch, self._bytes_from(len(self._outer))
        is_file = isinstance(blob, Source)
        ranges = _TASK_RANGES if is_file and self._tuned is tuning.LOCAL else 1
        out = out.transpose(*self._outer, *(axis for axis in range(out.ndim) if axis not in self._outer))
        for index, starts in self._rows(list(out.shape[: len(self._outer)])):
            # Rows whose gaps are read through make a range, and the ranges of a read lie back to back.
            steps = np.diff(starts, prepend=starts[0])
            begins = steps > length + (self._gap if is_file else most)
            places, firsts = np.cumsum(np.where(begins, length, steps)), np.flatnonzero(begins)
            low = 0
            while low < len(starts):
                high = int(places.searchsorted(places[low] + most - length, "right"))
                cuts = firsts[firsts.searchsorted(low, "right") : firsts.searchsorted(high)]
                if len(cuts) >= ranges:
                    high, cuts = int(cuts[ranges - 1]), cuts[: ranges - 1]
                at = places[low:high] - places[low]
                target: Any = partial(self._place_rows, [each[low:high] for each in index], at, out, finish)
                if len(cuts):
                    bounds = np.concatenate([[low], cuts, [high]])
                    target = Ranges(starts[bounds[:-1]], starts[bounds[1:] - 1] + length, target)
                yield (int(starts[low]), int(at[-1]) + length, target), 1 + (high - low) // _ROWS_IN_A_READ
                low = high

    def _place_rows(
        self, index: list[Array], at: Array, out: Array, finish: Finish, data: memoryview
    ) -> None:
        """Put rows, which begin `at` these bytes of the data, at their `index` in `out`."""
        inner = [axis for axis in range(len(self._shape)) if axis not in self._outer]
        shape, strides = tuple(self._shape[a] for a in inner), tuple(self._strides[a] for a in inner)
        lists = {1 + inner.index(axis): each for axis, each in self._lists.items() if axis in inner}
        flat = np.frombuffer(data, unit_dtype(self._node.dtype))
        starts = len(flat) - span(shape, strides) + 1
        everywhere = strided_view(flat, (starts, *shape), (1, *strides), -lowest(shape, strides))
        step = max(1, MIB // (self._unit * max(prod(shape), prod(out.shape[len(index) :]))))
        for some in (slice(first, first + step) for first in range(0, len(at), step)):
            units = _picked(everywhere[_as_slice(at[some] // self._unit)], lists)
            place = _as_slice(index[0][some]) if len(index) == 1 else tuple(each[some] for each in index)
            if isinstance(place, slice):
                finish(units, out[place])
            else:
                out[place] = finish(units, None)


class Slice(NamedTuple):
    """A stored tensor that has gaps, in which the bytes of others may lie."""

    node: Stored
    out: Array
    finish: Finish


class _Rows(NamedTuple):
    """A slice as `count` rows of `length` bytes, which are the positions of `axis`, from byte `start` on."""

    start: int
    nbytes: int
    axis: int
    length: int
    of: Slice


def reads_of_slices(slices: list[Slice]) -> Iterator[tuple[Read, int]]:
    """The reads for some slices of one blob. Those that interleave, as blocks of columns do, share a pass."""
    by_pitch: defaultdict[int, list[_Rows]] = defaultdict(list)
    for each in slices:
        node, unit = each.node, each.node.dtype.unit_bytes
        shape, strides = unit_shape(node.dtype, node.shape), strides_of(node)
        axis = max(range(len(shape)), key=lambda axis: abs(strides[axis]) * (shape[axis] > 1))
        pitch, nbytes = strides[axis] * unit, span(shape, strides) * unit
        start = node.offset + lowest(shape, strides) * unit
        by_pitch[pitch].append(_Rows(start, nbytes, axis, nbytes - (shape[axis] - 1) * abs(pitch), each))
    for pitch, found in by_pitch.items():
        for start, stop, group in merged(sorted(found, key=lambda rows: rows.start), -1):
            alone = [Spans(rows.of.node) for rows in group]
            tuned = tuning.for_blob(group[0].of.node.blob)
            if len(group) == 1 or pitch <= 0 or sum(spans.cost for spans in alone) <= stop - start:
                for spans, rows in zip(alone, group):
                    yield from spans.reads(rows.of.out, rows.of.finish)
            elif pitch > tuned.part:
                yield from reads_of_slices([each for rows in group for each in _by_position(rows)])
            else:
                # Each strip costs a copy for each slice, so more slices get longer strips.
                step = max(1, min(tuned.part, max(tuned.scratch, 32 * KIB * len(group))) // pitch) * pitch
                beyond = max((rows.start - start) % pitch + rows.length for rows in group) - pitch
                for at in range(start, stop, step):
                    place = partial(_place_strip, group, pitch, at, at + step)
                    yield (at, min(stop, at + step + beyond) - at, place), 1


def _by_position(rows: _Rows) -> Iterator[Slice]:
    node, out, finish = rows.of
    for at in range(out.shape[rows.axis]):
        one: Any = layout.along(node, rows.axis, range(at, at + 1))
        yield Slice(one, out[(slice(None),) * rows.axis + (slice(at, at + 1),)], finish)


def _place_strip(group: list[_Rows], pitch: int, start: int, stop: int, data: memoryview) -> None:
    """Put in place every row that begins between these bytes."""
    for rows in group:
        node, out, finish = rows.of
        first, end = (max(0, -((rows.start - edge) // pitch)) for edge in (start, stop))
        if (part := out[(slice(None),) * rows.axis + (slice(first, end),)]).size:
            strides = [stride * node.dtype.unit_bytes for stride in strides_of(node)]
            offset = node.offset + first * pitch - start
            finish(np.ndarray(part.shape, unit_dtype(node.dtype), data, offset, strides), part)
