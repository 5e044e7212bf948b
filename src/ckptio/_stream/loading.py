"""Reading whole tensors, with no bound on memory."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Mapping
from itertools import starmap
from math import inf
from typing import Any

from ckptio._core.blobs import Encoded, Memory, Source
from ckptio._core.nodes import Node, Stored, byte_range, children, source_of, walk
from ckptio._core.sizes import MIB
from ckptio._core.workers import Workers, check_cancelled
from ckptio._ops.layout import is_gather
from ckptio._stream import loops, tuning
from ckptio._stream.batches import compute_at_once
from ckptio._stream.buffers import scratch
from ckptio._stream.pipeline import LITTLE_WORK, Filled, Scheduler, tasks_to_fill, window_buffer
from ckptio._stream.read_planner import Session, unit_count
from ckptio._stream.spoiled import Effects
from ckptio._stream.strides import copy_view, extent, is_small_view
from ckptio._stream.windows import Part, Window, pack, together

# Small tensors share a buffer of this size, so that they cost one allocation and one read.
_ARENA_BYTES = 4 * MIB


def load(tensors: Mapping[str, Node]) -> Generator[Filled, None, None]:
    """The tensors in order, each whole and aligned. Trust none of them until the generator has ended."""
    threads, long_read = tuning.for_loading(list(tensors.values()))
    session = Session(long_read)
    with Workers(threads) as workers:
        scheduler, reading = Scheduler(workers, session.budget.pending), []
        # One read can fill a group of neighbours, though each keeps its own buffer.
        for group in together(
            pack(tensors.items(), _ARENA_BYTES, align=64, whole=True), tensors, long_read, inf
        ):
            windows = [(window, window_buffer(window)) for window in group]
            for task in tasks_to_fill(windows, session):
                scheduler.submit(task)
            reading.append((windows, scheduler.submitted))
        while reading:
            windows, tasks = reading.pop(0)
            scheduler.wait_for(tasks)
            for window, buffer in windows:
                check_cancelled()
                yield window.parts, buffer
    session.finish()


def _whole(name: str, node: Node) -> Window:
    return Window([Part(name, node, 0, unit_count(node), 0, node.nbytes)])


def read_all_into(
    tensors: Mapping[str, Node], buffers: Mapping[str, memoryview], arrived: Callable[[int], None]
) -> Effects:
    """Fill each tensor's own buffer, and return the effects of the kernels."""
    threads, long_read = tuning.for_loading(list(tensors.values()))
    session = Session(long_read)
    reading: deque[tuple[int, int]] = deque()
    with Workers(threads) as workers:
        scheduler = Scheduler(workers, session.budget.pending)
        for group in together(
            starmap(_whole, tensors.items()), tensors, max(long_read, 2 * _ARENA_BYTES), inf
        ):
            for task in tasks_to_fill([(each, buffers[each.parts[0].name]) for each in group], session):
                scheduler.submit(task)
            reading.append((scheduler.submitted, sum(window.nbytes for window in group)))
            while reading and reading[0][0] <= scheduler.ended:
                arrived(reading.popleft()[1])
        for tasks, nbytes in reading:
            scheduler.wait_for(tasks)
            arrived(nbytes)
    session.finish()
    return session.effects


def _expect(node: Node) -> None:
    """Tell the loops of remote files which bytes the node has, where those lie close together."""
    extents: defaultdict[Source, list[tuple[int, int]]] = defaultdict(list)
    for leaf in walk([node], lambda each: () if is_gather(each) else children(each)):
        if type(leaf) is Stored and (source := source_of(leaf)) and source.remote:
            if not isinstance(blob := leaf.blob, Encoded):
                extents[source].append(extent(leaf))
            elif 2 * leaf.nbytes >= blob.size:
                extents[source].append((blob.offset, blob.length))
    for source, found in extents.items():
        start, stop = min(found)[0], max(map(sum, found))
        if stop - start <= 4 * node.nbytes + tuning.REMOTE.large_gap:
            loops.expect(source, start, stop)


def _read_at_once(name: str, node: Node, buffer: memoryview) -> bool:
    """Fill `buffer` with no plan, if the node lies in one short range, or is computed from such."""
    if type(node) is not Stored:
        return compute_at_once(name, node, buffer, read_into)
    if len(buffer) > LITTLE_WORK:
        return False
    blob: Any = node.blob
    offset = node.offset
    if node.strides is not None:
        if not is_small_view(node):
            return False
        start, length = extent(node)
        read_into(name, byte_range(blob, start, length), data := scratch(length))
        copy_view(node, start, buffer, data)
    elif type(blob) is Memory:
        buffer[:] = blob.data[offset : offset + len(buffer)]
    elif type(blob) is Encoded:
        if not (decoder := loops.take_decoder(blob)):
            return False
        decoder.read(offset, buffer, None)
        loops.keep_decoder(decoder)
    else:
        loops.read(blob, offset, buffer)
    return True


def read_into(name: str, node: Node, buffer: memoryview) -> None:
    """Fill `buffer` with one tensor. A small one is read on this thread, and a loop of them is read ahead."""
    if not buffer or _read_at_once(name, node, buffer):
        return
    threads, long_read = tuning.for_loading([node])
    if not long_read:  # as for remote files
        _expect(node)
    session = Session(long_read)
    with Workers(threads) as workers:
        scheduler = Scheduler(workers, session.budget.pending)
        for task in tasks_to_fill([(_whole(name, node), buffer)], session):
            scheduler.submit(task)
        scheduler.wait_for(scheduler.submitted)
    session.finish()
