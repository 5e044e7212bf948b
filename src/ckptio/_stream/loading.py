"""Reading whole tensors, with no bound on memory."""

from collections import deque
from collections.abc import Callable, Generator, Mapping
from itertools import chain, islice, starmap

from ckptio._core.batching import batched
from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import MIB
from ckptio._storage.workers import Workers, check_cancelled
from ckptio._stream import tuning
from ckptio._stream.batches import compute_at_once
from ckptio._stream.pipeline import Filled, Scheduler, tasks_to_fill, window_buffer
from ckptio._stream.read_planner import Session, unit_count
from ckptio._stream.spoiled import Effects
from ckptio._stream.windows import Part, Window, pack

# Small tensors share a buffer of this size, so that they cost one allocation and one read.
_ARENA_BYTES = 4 * MIB


def load(tensors: Mapping[str, Node]) -> Generator[Filled, None, None]:
    """The tensors in order, each whole and aligned."""
    threads, long_read = tuning.for_loading(list(tensors.values()))
    session = Session(long_read)
    with Workers(threads) as workers:
        scheduler, reading = Scheduler(workers, session.budget.pending), []
        # One read can fill a group of neighbours, though each keeps its own buffer.
        for group in batched(pack(tensors.items(), _ARENA_BYTES, align=64, whole=True), long_read):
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
        for group in batched(starmap(_whole, tensors.items()), max(long_read, 2 * _ARENA_BYTES)):
            for task in tasks_to_fill([(each, buffers[each.parts[0].name]) for each in group], session):
                scheduler.submit(task)
            reading.append((scheduler.submitted, sum(window.nbytes for window in group)))
            while reading and reading[0][0] <= scheduler.ended:
                arrived(reading.popleft()[1])
        for tasks, nbytes in reading:
            scheduler.wait_for(tasks)
            arrived(nbytes)
    return session.effects


def read_into(name: str, node: Node, buffer: memoryview) -> None:
    """Fill `buffer` with one tensor."""
    if type(node) is not Stored and compute_at_once(name, node, buffer, read_into):
        return None
    threads, long_read = tuning.for_loading([node])
    session, window = Session(long_read), _whole(name, node)
    tasks = tasks_to_fill([(window, buffer)], session)
    first = list(islice(tasks, 2))
    if len(first) == 1:  # a thread would cost more than a small read does
        return first[0].run()
    with Workers(threads) as workers:
        scheduler = Scheduler(workers, session.budget.pending)
        for task in chain(first, tasks):
            scheduler.submit(task)
        return scheduler.wait_for(scheduler.submitted)
