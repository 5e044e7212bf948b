"""Bounded read-ahead: windows filled by threads, and handed out in order."""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from ckptio._model.nodes import Node, Stored
from ckptio._storage.workers import Workers, check_cancelled, gather
from ckptio._stream import tuning
from ckptio._stream.buffers import address_of, allocate
from ckptio._stream.reads import Task
from ckptio._stream.windows import Part, Window, pack
from ckptio._stream.work import Session, Work, estimate

Allocator = Callable[[int], memoryview]
Filled = tuple[list[Part], memoryview]

_UNBOUNDED = 1 << 62


class _Reading(NamedTuple):
    window: Window
    buffer: memoryview
    futures: list[Future[None]]
    cost: int


def placed(window: Window, allocator: Allocator = allocate) -> memoryview:
    """A buffer for the window. x86 copies three times slower to just past the source's place in its page."""
    buffer, first = allocator(window.nbytes + 64), window.parts[0]
    if isinstance(first.node, Stored):
        offset = first.node.offset + first.start * first.node.dtype.unit_bytes
        if 0 < (address_of(buffer) - offset) % 4096 < 32:
            return buffer[64:]
    return buffer[:-64]


def tasks_to_fill(windows: Iterable[tuple[Window, memoryview]], session: Session) -> list[Task]:
    work = Work(session)
    for window, buffer in windows:
        for part in window.reads():
            work.add(part.name, part.node, part.start, part.stop, buffer[part.at : part.end])
    return list(work.tasks())


def fill(
    windows: Iterable[Window],
    threads: int,
    *,
    ahead: int = _UNBOUNDED,
    depth: int = _UNBOUNDED,
    place: Callable[[Window], memoryview] = placed,
    session: Session | None = None,
) -> Generator[Filled, None, None]:
    """Each window's parts with their bytes, holding at most `depth` windows and about `ahead` bytes.

    Memory is reserved in output order, and only when the consumer asks, so nothing can deadlock.
    """
    session = session or Session()
    reading: deque[_Reading] = deque()
    reserved = 0

    def finish_oldest() -> Generator[Filled, None, None]:
        nonlocal reserved
        window, buffer, futures, cost = reading.popleft()
        gather(futures)
        reserved -= cost
        for parts in [[part] for part in window.parts] if window.joined else [window.parts]:
            check_cancelled()
            yield parts, buffer
            workers.check_usable()

    with Workers(threads) as workers:
        for window in windows:
            while reading and (reserved + window.nbytes > ahead or len(reading) >= depth):
                yield from finish_oldest()
            buffer = place(window)
            tasks = tasks_to_fill([(window, buffer)], session)
            cost = window.nbytes + sum(heapq.nlargest(threads, (task.scratch for task in tasks)))
            reading.append(_Reading(window, buffer, [workers.submit(task.run) for task in tasks], cost))
            reserved += cost
        while reading:
            yield from finish_oldest()


class Budget(NamedTuple):
    """How a stream spends its memory: the consumer holds one window while others are read."""

    memory: int
    size: int

    @classmethod
    def of(cls, memory: int, size: int) -> "Budget":
        return cls(memory, max(1, min(size, memory // 4)))

    def windows(self, tensors: Iterable[tuple[str, Node]], align: int = 1) -> Iterable[Window]:
        return pack(tensors, self.size, align=align, wide=self.memory * 2 // 5)


def stream(
    tensors: Mapping[str, Node],
    memory: int,
    size: int,
    *,
    align: int = 1,
    allocator: Allocator = allocate,
    session: Session | None = None,
) -> Generator[Filled, None, None]:
    """The tensors, in order, in windows of about `size` bytes."""
    budget, tuned = Budget.of(memory, size), tuning.for_nodes(list(tensors.values()))
    ahead = min(memory - budget.size, max(tuned.ahead, 2 * budget.size))
    # Each thread may hold scratch memory of its own.
    threads = max(2, min(tuned.threads, memory // min(budget.size, tuned.scratch) // 2))
    windows, place = budget.windows(tensors.items(), align), partial(placed, allocator=allocator)
    return fill(windows, threads, ahead=ahead, place=place, session=session)


def cost(tensors: Mapping[str, Node], memory: int, size: int) -> tuple[int, int]:
    """The bytes that `stream` would fetch, and in how many reads."""
    fetched = reads = 0
    for window in Budget.of(memory, size).windows(tensors.items()):
        window_bytes, window_reads = estimate([(part.node, part.start, part.stop) for part in window.reads()])
        fetched, reads = fetched + window_bytes, reads + window_reads
    return fetched, reads
