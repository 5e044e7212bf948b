"""Turning wanted ranges into tasks: neighbours merged, large ones split, in file order."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from ckptio._core.blobs import Blob, Encoded, Memory, Source
from ckptio._core.sizes import MIB, round_up
from ckptio._storage.workers import check_cancelled
from ckptio._stream import tuning
from ckptio._stream.buffers import scratch
from ckptio._stream.codecs.decoders import decode
from ckptio._stream.crcs import Crcs

# Where a range's bytes go: straight into a buffer, or through scratch memory to a function.
Destination = memoryview | Callable[[memoryview], None]
Read = tuple[int, int, Destination]

_DECODER_BYTES = 16 * MIB
_MOST_IDLE_DECODERS = 8


class ReadTask(NamedTuple):
    run: Callable[[], None]
    scratch: int
    """The memory that it needs while it runs."""
    fetched: int = 0
    held: int = 0
    """The memory that it holds from when it is planned."""


def wait_until_set(event: threading.Event) -> None:
    """Wait for a task that was queued earlier. If that one fails, the stream is cancelled."""
    while not event.wait(0.1):
        check_cancelled()


def _merge(reads: list[Read], blob: Blob, long_read: int) -> Iterator[list[Read]]:
    """Group sorted reads into runs that take one request each, and split those that are too long."""
    tuned = tuning.for_blob(blob)
    part, gap = max(tuned.part, long_read), tuned.gap(len(reads))
    run: list[Read] = []
    start = end = 0
    for read in reads:
        offset, length, target = read
        direct = type(target) is memoryview
        if run and not (
            end <= offset <= end + gap and offset + length - start <= (part if direct else tuned.scratch)
        ):
            yield run
            run = []
        # A slab is whole rows, so it may be a little over.
        if isinstance(target, memoryview) and length > part * 5 // 4:
            step = round_up(-(-length // -(-length // part)), 4096)
            for at in range(0, length, step):
                yield [(offset + at, min(step, length - at), target[at : at + step])]
            continue
        if not run:
            start = offset
        run.append(read)
        end = offset + length
    if run:
        yield run


def _scratch_needed(run: list[Read]) -> int:
    return sum(round_up(length, 16) for _, length, target in run if type(target) is not memoryview)


def _fetch(source: Source, run: list[Read], needed: int, crcs: Crcs | None) -> None:
    """Read a run in one request, and pass each range to its destination. Gaps go to a spare buffer."""
    spare = scratch(needed)
    junk = spare[:0]
    buffers: list[memoryview] = []
    consumers, wanted = [], []
    end = run[0][0]
    for offset, length, target in run:
        if offset > end:
            junk = junk if len(junk) >= offset - end else scratch(offset - end)
            buffers.append(junk[: offset - end])
        if isinstance(target, memoryview):
            buffers.append(target)
        else:
            buffers.append(spare[:length])
            consumers.append((target, buffers[-1]))
            spare = spare[round_up(length, 16) :]
        wanted.append((offset, buffers[-1]))
        end = offset + length
    source.read_into(run[0][0], buffers)
    if crcs:
        for offset, buffer in wanted:
            crcs.see(source, offset, buffer)
    for consume, buffer in consumers:
        consume(buffer)


def _copy(memory: Memory, run: list[Read]) -> None:
    for offset, length, target in run:
        if isinstance(target, memoryview):
            target[:] = memory.data[offset : offset + length]
        else:
            target(memory.data[offset : offset + length])


class Decoder:
    """Decodes one blob for many tasks, which take turns in the order they were planned, to read forward."""

    def __init__(self, blob: Encoded, crcs: Crcs | None) -> None:
        self._blob, self._crcs = blob, crcs
        self._last_turn: threading.Event | None = None
        self._planned = 0
        """How far the tasks that are planned will have decoded."""
        self._restart()

    def _restart(self) -> None:
        self._pieces, self._piece, self._start = decode(self._blob), memoryview(b""), 0

    def task(self, reads: list[Read]) -> ReadTask:
        previous, self._last_turn = self._last_turn, threading.Event()
        decoded = 0
        for offset, length, _ in reads:
            decoded += offset + length - (self._planned if offset >= self._planned else 0)
            self._planned = offset + length
        share = self._blob.length * decoded // self._blob.size
        run = partial(self._run, reads, previous, self._last_turn)
        return ReadTask(run, min(self._blob.size, _DECODER_BYTES), share)

    def _run(self, reads: list[Read], previous: threading.Event | None, turn: threading.Event) -> None:
        if previous:
            wait_until_set(previous)
        try:
            for offset, length, target in reads:
                buffer = target if isinstance(target, memoryview) else scratch(length)
                self._read(offset, buffer)
                if not isinstance(target, memoryview):
                    target(buffer)
        except BaseException:
            self._restart()
            raise
        finally:
            turn.set()

    def _read(self, offset: int, buffer: memoryview) -> None:
        if offset < self._start:
            self._restart()
        while buffer:
            while offset >= self._start + len(self._piece):
                check_cancelled()
                self._start += len(self._piece)
                self._piece = next(self._pieces)
                if self._crcs:
                    self._crcs.see(self._blob, self._start, self._piece)
            piece = self._piece[offset - self._start :][: len(buffer)]
            buffer[: len(piece)] = piece
            buffer, offset = buffer[len(piece) :], offset + len(piece)


def tasks_for(
    blob: Blob,
    reads: list[Read],
    decoders: dict[Encoded, Decoder],
    long_read: int,
    blobs: int,
    crcs: Crcs | None,
) -> Iterator[ReadTask]:
    """The tasks for the reads of one blob. It is one of `blobs` read together, which keep their decoders."""
    reads.sort(key=itemgetter(0))
    if isinstance(blob, Encoded):
        decoder = decoders.pop(blob, None) or Decoder(blob, crcs)
        if reads[-1][0] + reads[-1][1] < blob.size:
            decoders[blob] = decoder
            if len(decoders) > _MOST_IDLE_DECODERS + blobs:
                del decoders[next(iter(decoders))]
        yield decoder.task(reads)
        return
    for run in _merge(reads, blob, long_read):
        if isinstance(blob, Memory):
            yield ReadTask(partial(_copy, blob, run), 0)
        else:
            assert isinstance(blob, Source)
            needed, fetched = _scratch_needed(run), run[-1][0] + run[-1][1] - run[0][0]
            yield ReadTask(partial(_fetch, blob, run, needed, crcs), needed, fetched)
