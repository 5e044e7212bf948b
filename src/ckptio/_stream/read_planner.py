"""The one walk from nodes to tasks that fill buffers. An estimate is the same walk, with the tasks not run.

Stored bytes go straight to their place, through any one-input kernels on the way. Whatever else is computed
is cut into slabs: the inputs of a slab are read with all the other reads, and its program runs after them.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from msgspec.structs import replace

from ckptio._core.blobs import Blob, Memory
from ckptio._core.dtypes import unit_dtype, unit_shape
from ckptio._core.errors import error_prefix, quote
from ckptio._core.nodes import Map, Node, Stored, Tiled, View
from ckptio._core.workers import check_cancelled
from ckptio._ops import gather
from ckptio._ops.layout import flat_pieces
from ckptio._ops.table import operation, row_step
from ckptio._ops.units import Array
from ckptio._stream.arena import Arena
from ckptio._stream.batches import Batches
from ckptio._stream.budget import LOADING, ComputingBudget
from ckptio._stream.cached_scales import CachedScales
from ckptio._stream.program import RANGE_BYTES, Program, apply, cut, equivalent, needs_reading, tile_of
from ckptio._stream.reads import Fetcher, Read, ReadTask, wait_until_set
from ckptio._stream.shared_inputs import SharedInputs
from ckptio._stream.spans import Finish, Slice, Spans, reads_of_slices
from ckptio._stream.spoiled import Effects
from ckptio._stream.strides import copy_view, extent, has_gaps, is_small_view
from ckptio._stream.windows import is_shuffled

Kernels = tuple[Map, ...]
"""One-input operations, in the order in which they apply."""

_MOST_RANGES = 4096
# Copying this much takes less time than making a task of it would.
_SHORT_COPY = 128 * 1024


@dataclass
class Session(Fetcher):
    """What the tasks of one call or one stream share."""

    budget: ComputingBudget = LOADING
    effects: Effects = field(default_factory=Effects)
    shared: SharedInputs | None = None
    """The shared inputs of the tensor that is being planned, which may span many windows."""
    is_shuffled: bool = False
    """Whether that tensor is read in parts, each of which has rows from all over its source."""
    followed_by_scales: Set[Node] = frozenset()
    """The quantised tensors whose scales are the next tensor."""
    scales: CachedScales | None = None


def unit_count(node: Node) -> int:
    return node.count // node.dtype.block


def _through(effects: Effects, name: str, kernels: Kernels, units: Array, out: Array | None) -> Array:
    """Run the kernels on stored units while those are in the cache, with the result in `out` if given."""
    for kernel in kernels:
        is_last = out is not None and kernel is kernels[-1]
        result: Any = out if is_last else np.empty(units.shape, unit_dtype(kernel.dtype))
        effects.add(name, kernel, apply(kernel, result, units))
        units = result
    if out is not None and not kernels:
        np.copyto(out, units)
    return units


def _place(node: Stored, out: Array, finish: Finish, data: memoryview) -> None:
    finish(np.ndarray(out.shape, unit_dtype(node.dtype), data), out)


def _compute(session: Session, name: str, shared: SharedInputs, node: Node, out: Array) -> None:
    """Compute a node whose inputs are all in memory, a strip at a time."""
    wait_until_set(shared.ready)
    with error_prefix(f"tensor {quote(name)}"):
        for step, effect, _ in Program(node).run_in_strips(out, session.budget):
            check_cancelled()
            session.effects.add(name, step, effect)


def _is_reshape(node: Node) -> TypeGuard[View]:
    is_whole = isinstance(node, View) and node.strides is None and node.count == node.node.count
    return is_whole and node.dtype.block == 1


def _finish(name: str, shared: SharedInputs) -> None:
    with error_prefix(f"tensor {quote(name)}"):
        shared.finish()


class _Countdown:
    """Makes some calls when the last of `count` tasks ends, on its thread, so that no thread waits."""

    def __init__(self, count: int, calls: list[Callable[[], None]]) -> None:
        self._left, self._calls, self._lock = count, calls, threading.Lock()

    def run(self, task: Callable[[], None]) -> None:
        task()
        with self._lock:
            self._left -= 1
            if self._left:
                return
        for call in self._calls:
            call()


class ReadPlanner:
    """Turns parts of tensors into tasks. It collects their ranges first, so that neighbours can merge."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._slices: defaultdict[Blob, list[Slice]] = defaultdict(list)
        self._is_part = False
        self._clear()

    def _clear(self) -> None:
        self._reads: defaultdict[Blob, list[Read]] = defaultdict(list)
        self._ranges = self._held = self._slab_bytes = 0
        self._inputs: dict[Node, Array] = {}
        self._computations: list[Callable[[], None]] = []
        self._arena = Arena(self._session.budget.slab)
        self._batches = Batches(self._reads, self._arena, self._session.budget)

    def add(self, name: str, node: Node, start: int, stop: int, buffer: memoryview) -> Iterator[ReadTask]:
        """Plan to fill `buffer` with the row-major units [start, stop), and yield any tasks now due."""
        if start == stop:
            return iter(())
        if type(node) is Stored and node.strides is None:
            unit = node.dtype.unit_bytes
            offset, length = node.offset + start * unit, (stop - start) * unit
            if type(node.blob) is Memory and length <= _SHORT_COPY:
                buffer[:] = node.blob.data[offset : offset + length]
            else:
                self._reads[node.blob].append((offset, length, buffer))
            return iter(())
        if type(node) is Stored and is_small_view(node) and stop - start == unit_count(node):
            offset, length = extent(node)
            self._reads[node.blob].append((offset, length, partial(copy_view, node, offset, buffer)))
            return iter(())
        scales = self._session.scales
        if not (scales and scales.node == node) and self._batches.add(name, node, buffer):
            return self.flush() if self._batches.is_full else iter(())
        return self._add_tensor(name, node, start, stop, np.frombuffer(buffer, unit_dtype(node.dtype)))

    def finish(self) -> Iterator[ReadTask]:
        """All the tasks that are left. Slices wait until now, to see which of them can share a pass."""
        while self._slices:
            blob, slices = self._slices.popitem()
            yield from self._flushing(self._add_reads(blob, reads_of_slices(slices)))
        yield from self.flush()

    def flush(self) -> Iterator[ReadTask]:
        """The tasks for the ranges and computations that have been added since the last call."""
        session, calls, held = self._session, self._computations, self._held + self._batches.held
        calls += self._batches.calls(session.effects)
        computed = self._slab_bytes + self._batches.held
        tasks = list(session.tasks(self._reads))
        self._clear()
        if calls:
            tasks = tasks or [ReadTask(lambda: None, 0)]
            countdown = _Countdown(len(tasks), calls)
            tasks = [task._replace(run=partial(countdown.run, task.run)) for task in tasks]
            tasks[-1] = tasks[-1]._replace(scratch=tasks[-1].scratch + session.budget.strip)
        if tasks:
            tasks[-1] = tasks[-1]._replace(held=held, work=tasks[-1].work + computed)
        return iter(tasks)

    def _add_tensor(self, name: str, node: Node, start: int, stop: int, out: Array) -> Iterator[ReadTask]:
        session = self._session
        with error_prefix(f"tensor {quote(name)}"):
            scales = session.scales
            if scales and scales.planned == scales.codes.shape[0] and scales.node == node:
                self._computations.append(partial(scales.copy, start, out))
                return
            self._is_part = stop - start < unit_count(node)
            shared = session.shared
            if shared is None or shared.original is not node:
                shared = session.shared = SharedInputs(node, session.budget)
                session.is_shuffled = (self._is_part or node.nbytes > session.budget.slab) and is_shuffled(
                    node
                )
                if shared.node is not node:
                    for each, buffer in shared.buffers.items():
                        self._add_input(name, each, buffer)
                    self._computations.append(partial(_finish, name, shared))
            if scales := self._cached_scales(node, shared, start, stop):
                yield from self._add_rows(name, shared, scales, out.reshape(-1, node.shape[1]))
                return
            add, at = self._add_piece if shared.node is node else self._add_slabs, 0
            for piece in flat_pieces(shared.node, start, stop):
                part = out[at : (at := at + unit_count(piece))].reshape(unit_shape(piece.dtype, piece.shape))
                yield from add(name, shared, piece, part)

    def _cached_scales(self, node: Node, shared: SharedInputs, start: int, stop: int) -> CachedScales | None:
        """The cache that these rows' scales go into, if the codes have come in whole groups of rows.

        Otherwise it is None, and the weight is read a second time for its scales.
        """
        session = self._session
        if node not in session.followed_by_scales or not isinstance(shared.node, Map):
            return None
        if not start:
            session.scales = CachedScales(shared.node, node)
        scales, row = session.scales, node.shape[1]
        is_next = scales and scales.codes is shared.node and start == scales.planned * row
        return scales if is_next and not stop % (row * row_step(node)) else None

    def _add_rows(
        self, name: str, shared: SharedInputs, scales: CachedScales, out: Array
    ) -> Iterator[ReadTask]:
        """Plan the next rows of quantised codes, with their scales computed from the same reads."""
        first, step = scales.planned, row_step(scales.codes)
        for rows, own_scales, codes in scales.slabs(first, first + len(out), self._session.budget.slab):
            scaling, coding = Program(own_scales), Program(codes)
            yield from self._add_inputs(name, [*scaling.stored, *coding.stored], 0)
            self._add_program(name, shared, scaling, scales.units[rows.start // step : rows.stop // step])
            self._add_program(name, shared, coding, out[rows.start - first : rows.stop - first])
            self._computations.append(partial(scales.note_computed, rows))

    def _add_program(self, name: str, shared: SharedInputs, program: Program, out: Array) -> None:
        node = program.over(self._inputs)
        self._computations.append(partial(_compute, self._session, name, shared, node, out))

    def _add_inputs(self, name: str, inputs: Sequence[Node], least: int) -> Iterator[ReadTask]:
        """Plan the reads of one computation's inputs, after a flush if they would overfill the slab."""
        distinct = dict.fromkeys(inputs)
        needed = max(least, sum(each.nbytes for each in distinct))
        if self._ranges >= _MOST_RANGES or self._slab_bytes + needed > self._session.budget.slab:
            yield from self.flush()
        self._slab_bytes += needed
        for each in distinct:
            if each not in self._inputs:
                self._add_input(name, each, self._inputs.setdefault(each, self._arena.units(each)))

    def _add_piece(self, name: str, shared: SharedInputs, piece: Node, out: Array) -> Iterator[ReadTask]:
        """Plan a piece, sending stored bytes straight to their place in `out`, which has its unit shape."""
        pending: list[tuple[Node, Array, Kernels]] = [(piece, out, ())]
        while pending:
            node, out, kernels = pending.pop()
            node = equivalent(node)
            if isinstance(node, Stored) and has_gaps(node) and needs_reading(node):
                self._slices[node.blob].append(Slice(node, out, self._finish(name, kernels)))
            elif isinstance(gather.under(node), Stored):
                yield from self._flushing(self._add_stored(name, node, out, kernels, self._is_part))
            elif _is_reshape(node) and out.flags.c_contiguous:
                pending.append((node.node, out.reshape(unit_shape(node.dtype, node.node.shape)), kernels))
            elif isinstance(node, Tiled):
                tiles = (tile for tile in reversed(node.tiles) if tile.node.count)
                pending += ((tile.node, tile_of(out, tile.origin, tile.node), kernels) for tile in tiles)
            elif isinstance(node, Map) and len(node.inputs) == 1 and operation(node.op).elementwise:
                pending.append((node.inputs[0], out, (node, *kernels)))
            else:
                for kernel in kernels:
                    node = replace(kernel, shape=node.shape, inputs=(node,))
                yield from self._add_slabs(name, shared, node, out)

    def _flushing(self, adding: Iterator[None]) -> Iterator[ReadTask]:
        """Add reads, and hand them on a few thousand at a time: a column of a tall matrix has millions."""
        for _ in adding:
            if self._ranges >= _MOST_RANGES:
                yield from self.flush()

    def _finish(self, name: str, kernels: Kernels) -> Finish:
        return partial(_through, self._session.effects, name, kernels)

    def _add_reads(self, blob: Blob, reads: Iterator[tuple[Read, int]]) -> Iterator[None]:
        for read, count in reads:
            self._reads[blob].append(read)
            self._ranges, self._held = self._ranges + count, self._held + count * RANGE_BYTES
            yield

    def _add_stored(
        self, name: str, node: Node, out: Array, kernels: Kernels, is_part: bool
    ) -> Iterator[None]:
        """Add the ranges of a stored node, or of gathers over one, as the result is iterated."""
        stored: Any = gather.under(node)
        if type(node) is Stored and node.strides is None and out.flags.c_contiguous:
            if not kernels:
                data = out.reshape(-1).view(np.uint8).data
                self._reads[stored.blob].append((node.offset, node.nbytes, data))
                return iter(())
            node, out = replace(node, shape=(node.count,)), out.reshape(-1)
        elif type(node) is Stored and node.strides is None and is_small_view(node):
            # As each of an array's thousands of chunks is, for which a plan would cost more than the read.
            place = partial(_place, node, out, self._finish(name, kernels))
            return self._add_reads(node.blob, iter([((node.offset, node.nbytes, place), 1)]))
        spans = Spans(node, is_one_of_passes=is_part and self._session.is_shuffled)
        return self._add_reads(stored.blob, spans.reads(out, self._finish(name, kernels)))

    def _add_input(self, name: str, node: Node, buffer: Array) -> None:
        self._held += buffer.nbytes
        for _ in self._add_stored(name, node, buffer, (), is_part=True):
            pass

    def _add_slabs(self, name: str, shared: SharedInputs, node: Node, out: Array) -> Iterator[ReadTask]:
        """Plan a computed node, in slabs whose inputs fit the budget."""
        budget = self._session.budget
        for program, slab in cut(node, out, Program.reading, budget.slab, budget.most):
            yield from self._add_inputs(name, program.stored, slab.nbytes // 4)
            self._add_program(name, shared, program, slab)
