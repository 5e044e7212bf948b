"""The one walk from nodes to tasks that fill buffers. An estimate is the same walk, with the tasks not run.

Stored bytes go straight to their place, through any one-input kernels on the way. Whatever else is computed
is cut into slabs: the inputs of a slab are read with all the other reads, and its program runs after them.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec.structs import replace

from ckptio._core.blobs import Blob, Encoded
from ckptio._core.dtypes import unit_dtype, unit_shape
from ckptio._core.errors import error_prefix, quote
from ckptio._core.nodes import Map, Node, Stored, Tiled
from ckptio._ops.layout import flat_pieces, strides_of
from ckptio._ops.table import operation, row_step
from ckptio._ops.units import Array, empty
from ckptio._ops.views import lowest
from ckptio._storage.workers import check_cancelled
from ckptio._stream.batches import Batches
from ckptio._stream.budget import LOADING, ComputingBudget
from ckptio._stream.cached_scales import CachedScales
from ckptio._stream.crcs import Crcs
from ckptio._stream.program import RANGE_BYTES, Program, apply, cut, equivalent, tile_of
from ckptio._stream.reads import Decoder, Read, ReadTask, tasks_for, wait_until_set
from ckptio._stream.shared_inputs import SharedInputs
from ckptio._stream.spoiled import Effects
from ckptio._stream.strides import Spans, strided_view

Kernels = tuple[Map, ...]
"""One-input operations, in the order in which they apply."""

_MOST_RANGES = 4096


@dataclass
class Session:
    """What the tasks of one stream share."""

    long_read: int = 0
    """Lets reads straight into their buffers be this long, if that is longer than usual."""
    budget: ComputingBudget = LOADING
    effects: Effects = field(default_factory=Effects)
    crcs: Crcs | None = None
    decoders: dict[Encoded, Decoder] = field(default_factory=dict)
    shared: SharedInputs | None = None
    """The shared inputs of the tensor that is being planned, which may span many windows."""
    followed_by_scales: Set[Node] = frozenset()
    """The quantised tensors whose scales are the next tensor."""
    scales: CachedScales | None = None


def unit_count(node: Node) -> int:
    return node.count // node.dtype.block


def _place(session: Session, name: str, kernels: Kernels, node: Stored, out: Array, data: memoryview) -> None:
    """Put a span of `node` in `out`. Its kernels run while it is in the cache."""
    strides = strides_of(node)
    flat = np.frombuffer(data, unit_dtype(node.dtype))
    units = strided_view(flat, out.shape, strides, -lowest(out.shape, strides))
    if not kernels:
        np.copyto(out, units)
    for kernel in kernels:
        result = out if kernel is kernels[-1] else np.empty(out.shape, unit_dtype(kernel.dtype))
        session.effects.add(name, kernel, apply(kernel, result, units))
        units = result


def _compute(session: Session, name: str, shared: SharedInputs, node: Node, out: Array) -> None:
    """Compute a node whose inputs are all in memory, a strip at a time."""
    wait_until_set(shared.ready)
    with error_prefix(f"tensor {quote(name)}"):
        for step, effect, _ in Program(node).run_in_strips(out, session.budget):
            check_cancelled()
            session.effects.add(name, step, effect)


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
        self._clear()

    def _clear(self) -> None:
        self._reads: defaultdict[Blob, list[Read]] = defaultdict(list)
        self._ranges = self._held = self._slab_bytes = 0
        self._inputs: dict[Node, Array] = {}
        self._computations: list[Callable[[], None]] = []
        self._batches = Batches(self._reads, self._session.budget)

    def add(self, name: str, node: Node, start: int, stop: int, buffer: memoryview) -> Iterator[ReadTask]:
        """Plan to fill `buffer` with the row-major units [start, stop), and yield any tasks now due."""
        if start == stop:
            return iter(())
        if type(node) is Stored and node.strides is None:
            unit = node.dtype.unit_bytes
            self._reads[node.blob].append((node.offset + start * unit, (stop - start) * unit, buffer))
            return iter(())
        scales = self._session.scales
        if not (scales and scales.node == node) and self._batches.add(name, node, buffer):
            return self.flush() if self._batches.is_full else iter(())
        return self._add_tensor(name, node, start, stop, np.frombuffer(buffer, unit_dtype(node.dtype)))

    def flush(self) -> Iterator[ReadTask]:
        """The tasks for all that has been added since the last call."""
        session, calls, held = self._session, self._computations, self._held + self._batches.held
        calls += self._batches.calls(session.effects)
        tasks = [
            task
            for blob, reads in self._reads.items()
            for task in tasks_for(
                blob, reads, session.decoders, session.long_read, len(self._reads), session.crcs
            )
        ]
        self._clear()
        if calls:
            tasks = tasks or [ReadTask(lambda: None, 0)]
            countdown = _Countdown(len(tasks), calls)
            tasks = [task._replace(run=partial(countdown.run, task.run)) for task in tasks]
            tasks[-1] = tasks[-1]._replace(scratch=tasks[-1].scratch + session.budget.strip)
        if tasks:
            tasks[-1] = tasks[-1]._replace(held=held)
        return iter(tasks)

    def _add_tensor(self, name: str, node: Node, start: int, stop: int, out: Array) -> Iterator[ReadTask]:
        session = self._session
        with error_prefix(f"tensor {quote(name)}"):
            scales = session.scales
            if scales and scales.planned == scales.codes.shape[0] and scales.node == node:
                self._computations.append(partial(scales.copy, start, out))
                return
            shared = session.shared
            if shared is None or shared.original is not node:
                shared = session.shared = SharedInputs(node, session.budget)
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

    def _add_inputs(self, name: str, inputs: Sequence[Stored], least: int) -> Iterator[ReadTask]:
        """Plan the reads of one computation's inputs, after a flush if they would overfill the slab."""
        distinct = dict.fromkeys(inputs)
        needed = max(least, sum(each.nbytes for each in distinct))
        if self._ranges >= _MOST_RANGES or self._slab_bytes + needed > self._session.budget.slab:
            yield from self.flush()
        self._slab_bytes += needed
        for each in distinct:
            if each not in self._inputs:
                self._add_input(name, each, self._inputs.setdefault(each, empty(each)))

    def _add_piece(self, name: str, shared: SharedInputs, piece: Node, out: Array) -> Iterator[ReadTask]:
        """Plan a piece, sending stored bytes straight to their place in `out`, which has its unit shape."""
        pending: list[tuple[Node, Array, Kernels]] = [(piece, out, ())]
        while pending:
            node, out, kernels = pending.pop()
            node = equivalent(node)
            if isinstance(node, Stored):
                for _ in self._add_stored(name, node, out, kernels):
                    if self._ranges >= _MOST_RANGES:
                        yield from self.flush()
            elif isinstance(node, Tiled):
                tiles = (tile for tile in reversed(node.tiles) if tile.node.count)
                pending += ((tile.node, tile_of(out, tile.origin, tile.node), kernels) for tile in tiles)
            elif isinstance(node, Map) and len(node.inputs) == 1 and operation(node.op).elementwise:
                pending.append((node.inputs[0], out, (node, *kernels)))
            else:
                for kernel in kernels:
                    node = replace(kernel, shape=node.shape, inputs=(node,))
                yield from self._add_slabs(name, shared, node, out)

    def _add_stored(self, name: str, node: Stored, out: Array, kernels: Kernels) -> Iterator[None]:
        """Add a stored node's ranges. It yields after each, since a column of a tall matrix has millions."""
        if node.strides is None and out.flags.c_contiguous:
            if not kernels:
                self._reads[node.blob].append((node.offset, node.nbytes, out.reshape(-1).view(np.uint8).data))
                return
            node, out = replace(node, shape=(node.count,)), out.reshape(-1)
        for offset, nbytes, box in Spans(node):
            place = partial(_place, self._session, name, kernels, node, out[box])
            self._reads[node.blob].append((offset, nbytes, place))
            self._ranges, self._held = self._ranges + 1, self._held + RANGE_BYTES
            yield

    def _add_input(self, name: str, node: Node, buffer: Array) -> None:
        assert isinstance(node, Stored)
        self._held += buffer.nbytes
        for _ in self._add_stored(name, node, buffer, ()):
            pass

    def _add_slabs(self, name: str, shared: SharedInputs, node: Node, out: Array) -> Iterator[ReadTask]:
        """Plan a computed node, in slabs whose inputs fit the budget."""
        budget = self._session.budget
        for program, slab in cut(node, out, Program.reading, budget.slab, budget.most):
            yield from self._add_inputs(name, program.stored, slab.nbytes // 4)
            self._add_program(name, shared, program, slab)
