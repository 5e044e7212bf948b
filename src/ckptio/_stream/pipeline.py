"""Bounded read-ahead: windows filled by threads, and handed out in order."""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import NamedTuple

from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import MIB
from ckptio._core.workers import Workers, check_cancelled, gather
from ckptio._stream import tuning
from ckptio._stream.budget import WINDOW_BYTES, ComputingBudget, DecodingBudget, StreamingBudget
from ckptio._stream.buffers import address_of, allocate, scratch
from ckptio._stream.cached_scales import followed_by_scales
from ckptio._stream.crcs import Crcs
from ckptio._stream.read_planner import ReadPlanner, Session
from ckptio._stream.reads import ReadTask
from ckptio._stream.spilling import DecoderRoom
from ckptio._stream.spoiled import Effects
from ckptio._stream.windows import Part, Window, joined, pack, together

Allocator = Callable[[int], memoryview]
Filled = tuple[list[Part], memoryview]

LITTLE_WORK = 2 * MIB
_UNBOUNDED = 1 << 62
# What it takes to keep track of a task that waits for a thread.
_TASK_BYTES = 2048


class Scheduler:
    """Hands tasks to threads in order, and stops planning more while those in flight hold too much.

    The first few are held back. If no more follow, they run on the caller's thread, which is quicker.
    """

    def __init__(self, workers: Workers, most_held: int) -> None:
        self._workers, self._most_held = workers, most_held
        self._running: deque[tuple[Future[None], int]] = deque()
        self._held_back: deque[ReadTask] = deque()
        self._held = self._work = self.submitted = 0

    @property
    def ended(self) -> int:
        """How many of the first tasks are known to have ended."""
        return self.submitted - len(self._running) - len(self._held_back)

    def submit(self, task: ReadTask) -> None:
        self._held_back.append(task)
        self._work += task.work
        self.submitted += 1
        if self.submitted > 1 and self._work > LITTLE_WORK:
            self.start()

    def start(self) -> None:
        """Hold back no more tasks."""
        self._work = _UNBOUNDED
        while self._held_back:
            task = self._held_back.popleft()
            self._running.append((self._workers.submit(task.run), task.held + _TASK_BYTES))
            self._held += task.held + _TASK_BYTES
        while self._held > self._most_held and len(self._running) > 2:
            self.wait_for(self.ended + 1)

    def wait_for(self, count: int) -> None:
        """Wait until the first `count` tasks have ended. If one fails, its error is raised."""
        while self._held_back and self.ended < count:
            self._held_back.popleft().run()
        if ending := [self._running.popleft() for _ in range(count - self.ended)]:
            gather([future for future, _ in ending])
            self._held -= sum(held for _, held in ending)


class _Reading(NamedTuple):
    window: Window
    buffer: memoryview
    tasks: int
    """How many tasks have to end, this window's and all earlier ones."""
    cost: int
    confirm: Callable[[], None]


def window_buffer(window: Window, allocator: Allocator = allocate) -> memoryview:
    """Allocate a window's buffer, not just past the source's place in its page: x86 copies slowly there."""
    buffer, first = allocator(window.nbytes + 64), window.parts[0]
    if isinstance(first.node, Stored):
        offset = first.node.offset + first.start * first.node.dtype.unit_bytes
        if 0 < (address_of(buffer) - offset) % 4096 < 32:  # The copy would take three times as long.
            return buffer[64:]
    return buffer[:-64]


def tasks_to_fill(windows: Iterable[tuple[Window, memoryview]], session: Session) -> Iterator[ReadTask]:
    """Plan the tasks that fill these windows' buffers."""
    planner = ReadPlanner(session)
    for window, buffer in windows:
        for part in window.reads():
            yield from planner.add(part.name, part.node, part.start, part.stop, buffer[part.at : part.end])
    yield from planner.finish()


def fill(
    windows: Iterable[Window],
    threads: int,
    *,
    ahead: int = _UNBOUNDED,
    depth: int = _UNBOUNDED,
    place: Callable[[Window], memoryview] = window_buffer,
    session: Session | None = None,
) -> Generator[Filled, None, None]:
    """Yield each window's parts with their bytes, holding at most `depth` windows and about `ahead` bytes.

    Memory is reserved in output order, and only when the consumer asks, so nothing can deadlock.
    """
    session = session or Session()
    reading: deque[_Reading] = deque()
    reserved = 0

    def finish_oldest() -> Generator[Filled, None, None]:
        nonlocal reserved
        window, buffer, tasks, cost, confirm = reading.popleft()
        scheduler.wait_for(tasks)
        reserved -= cost
        confirm()
        for parts in window.lots():
            check_cancelled()
            yield parts, buffer
            workers.check_usable()

    with Workers(threads) as workers:
        scheduler = Scheduler(workers, session.budget.pending)
        for window in windows:
            if reading:
                scheduler.start()
            while reading and (reserved + window.nbytes > ahead or len(reading) >= depth):
                yield from finish_oldest()
            buffer = place(window)
            largest, held = [0] * threads, 0
            for task in tasks_to_fill([(window, buffer)], session):
                scheduler.submit(task)
                heapq.heappushpop(largest, task.scratch)
                held += task.held
            cost = window.nbytes + sum(largest) + min(held, session.budget.pending)
            reading.append(_Reading(window, buffer, scheduler.submitted, cost, session.confirmation()))
            reserved += cost
        while reading:
            yield from finish_oldest()
    session.finish()


def _windows(tensors: Mapping[str, Node], budget: StreamingBudget, align: int = 1) -> Iterator[Window]:
    packed = pack(tensors.items(), budget.window, align=align, wide=budget.wide_window)
    return map(joined, together(packed, tensors, budget.read, budget.wide_window))


def _session(tensors: Mapping[str, Node], memory: int, is_sample: bool) -> Session:
    budget = ComputingBudget.of(memory)
    if is_sample:  # It needs only a few of a weight's scales, which would be read whole to be shared.
        budget = budget._replace(shared=0)
    scaled = followed_by_scales(tensors.values(), budget.shared)
    session = Session(is_sample=is_sample, budget=budget, followed_by_scales=scaled)
    decoders, session.encoded_ahead = DecodingBudget.of(memory)
    session.room = DecoderRoom(tensors.values(), decoders)
    return session


def stream(
    tensors: Mapping[str, Node],
    memory: int,
    size: int,
    *,
    align: int = 1,
    allocator: Allocator = allocate,
    effects: Effects | None = None,
    crcs: Crcs | None = None,
    is_sample: bool = False,
) -> Generator[Filled, None, None]:
    """Stream the tensors in windows of about `size` bytes. `effects` gets those of the kernels."""
    budget = StreamingBudget.of(memory, size, tuning.for_nodes(list(tensors.values())))
    session = _session(tensors, memory, is_sample)
    session.effects, session.crcs = effects or session.effects, crcs
    session.resumes, windows = crcs is None, _windows(tensors, budget, align)
    place = partial(window_buffer, allocator=allocator)
    return fill(windows, budget.threads, ahead=budget.ahead, place=place, session=session)


def pieces_of(tensors: Mapping[str, Node], memory: int) -> Iterator[tuple[str, memoryview]]:
    """The tensors' bytes in order, each piece after its tensor's name."""
    with closing(stream(tensors, memory, WINDOW_BYTES, allocator=scratch)) as filled:
        yield from ((part.name, buffer[part.at : part.end]) for parts, buffer in filled for part in parts)


def cost(tensors: Mapping[str, Node], memory: int, size: int, *, is_sample: bool = False) -> tuple[int, int]:
    """The bytes that `stream` would fetch, and in how many reads. Untouched buffers cost nothing."""
    budget, session = StreamingBudget.of(memory, size, tuning.LOCAL), _session(tensors, memory, is_sample)
    session.resumes = False
    fetched = reads = 0
    for window in _windows(tensors, budget):
        for task in tasks_to_fill([(window, scratch(window.nbytes))], session):
            fetched, reads = fetched + task.fetched, reads + (task.fetched and task.requests)
    return fetched, reads
