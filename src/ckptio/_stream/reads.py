"""Turning wanted ranges into tasks: neighbours merged, large ones split, in file order."""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from ckptio._core.blobs import Blob, Encoded, Memory, Source
from ckptio._core.errors import Error
from ckptio._core.ranges import merged
from ckptio._core.sizes import KIB, MIB, round_up
from ckptio._core.workers import check_cancelled
from ckptio._ops.units import Array
from ckptio._stream import loops, tuning
from ckptio._stream.budget import MOST_ENCODED_AHEAD
from ckptio._stream.buffers import scratch
from ckptio._stream.crcs import Crcs
from ckptio._stream.decoding import Decoder
from ckptio._stream.spilling import DecoderRoom, SpillFile, SpillingDecoder

Consumer = Callable[[memoryview], None]


class Ranges(NamedTuple):
    """Many ranges of a local file, whose bytes go back to back to one function."""

    starts: Array
    stops: Array
    consume: Consumer


Read = tuple[int, int, memoryview | Consumer | Ranges]
"""An offset, a length, and where the bytes go: straight into a buffer, or through scratch memory."""

_DECODER_BYTES = 16 * MIB
_MOST_IDLE_DECODERS = 8
# Compressed ranges up to these sizes, stored and decoded, are fetched with their neighbours.
_SMALL_ENCODED, _SMALL_DECODED = 256 * KIB, 4 * MIB


class ReadTask(NamedTuple):
    run: Callable[[], None]
    scratch: int
    """The memory that it needs while it runs."""
    fetched: int = 0
    held: int = 0
    """The memory that it holds from when it is planned."""
    work: int = 0
    """How long it takes, as the bytes that could be read from a local file in that time."""
    requests: int = 1


def wait_until_set(event: threading.Event) -> None:
    """Wait for a task that was queued earlier. If that one fails, the stream is cancelled."""
    while not event.wait(0.1):
        check_cancelled()


def _pieces(reads: list[Read], most: int) -> Iterator[Read]:
    """The reads, with those that go straight into a buffer cut to about `most` bytes."""
    for read in reads:
        offset, length, target = read
        if type(target) is memoryview and length > most * 5 // 4:  # A slab is whole rows, so a little over.
            step = round_up(-(-length // -(-length // most)), 4096)
            for at in range(0, length, step):
                yield offset + at, min(step, length - at), target[at : at + step]
        else:
            yield read


def _call_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()


def _overlap(run: list[Read]) -> bool:
    return any(one[0] + one[1] > following[0] for one, following in pairwise(run))


def _gap_for_samples(reads: list[Read], gap: int) -> int:
    """The widest gap to read through, if all the gaps together may add only a third to the reads."""
    spare = sum(length for _, length, _ in reads) // 3
    for each in sorted(max(0, after[0] - before[0] - before[1]) for before, after in pairwise(reads)):
        if (spare := spare - each) < 0:
            return min(gap, each - 1)
    return gap


def _runs(
    reads: list[Read], blob: Blob, long_read: int, is_sample: bool
) -> Iterator[tuple[int, int, list[Read]]]:
    """Group sorted reads into runs that take one request each, and split those that are too long."""
    tuned = tuning.for_blob(blob)
    part, gap = max(tuned.part, long_read), tuned.gap(len(reads))
    gap = _gap_for_samples(reads, gap) if is_sample else gap
    for start, stop, run in merged(reads, gap, part):
        if stop - start > tuned.scratch:
            is_direct = all(type(read[2]) is memoryview for read in run) and not _overlap(run)
            if stop - start > (most := part if is_direct else tuned.scratch):
                yield from merged(sorted(_pieces(run, most), key=itemgetter(0)), gap, most)
                continue
        yield start, stop, run


def _hand_out(data: memoryview, start: int, run: list[Read]) -> None:
    """Give each read its part of `data`, which begins at `start`."""
    for offset, length, target in run:
        if type(target) is memoryview:
            target[:] = data[offset - start : offset - start + length]
        else:
            target(data[offset - start : offset - start + length])  # type: ignore[operator]


def _decode_small(blob: Encoded, reads: list[Read], crcs: Crcs | None, data: memoryview) -> None:
    _decode(Decoder(blob, data), reads, crcs)


def _decode(decoder: Decoder, reads: list[Read], crcs: Crcs | None) -> None:
    for offset, length, target in reads:
        decoder.read(offset, buffer := target if type(target) is memoryview else scratch(length), crcs)
        if buffer is not target:
            target(buffer)  # type: ignore[operator]


class _SharedDecoder:
    """Lets many tasks share a decoder, in the order in which they were planned, so that it reads forward."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self._planned = decoder, 0
        self._last: threading.Event | None = None

    def task(self, reads: list[Read], crcs: Crcs | None) -> ReadTask:
        previous, self._last = self._last, threading.Event()
        blob, decoded = self.decoder.blob, 0
        for offset, length, _ in reads:
            decoded += offset + length - (self._planned if offset >= self._planned else 0)
            self._planned = offset + length
        run, work = partial(self._run, reads, crcs, previous, self._last), sum(map(itemgetter(1), reads))
        work += tuning.for_blob(blob.source).request
        return ReadTask(
            run, min(blob.size, _DECODER_BYTES), blob.length * decoded // blob.size, work=4 * work
        )

    def _run(
        self, reads: list[Read], crcs: Crcs | None, previous: threading.Event | None, turn: threading.Event
    ) -> None:
        if previous:
            wait_until_set(previous)
        try:
            _decode(self.decoder, reads, crcs)
        finally:
            turn.set()


@dataclass
class Fetcher:
    """Makes the tasks that read for one call or one stream, and holds what they share."""

    long_read: int = 0
    """Lets reads straight into their buffers be this long, if that is longer than usual."""
    crcs: Crcs | None = None
    resumes: bool = True
    """Whether decoders go on from where an earlier call left them. Checksums need every byte to pass by."""
    is_sample: bool = False
    """Whether the user has asked for few bytes, which then count for more than few requests do."""
    room: DecoderRoom = field(default_factory=lambda: DecoderRoom((), 0))
    """By default it knows of no chunk, and so spills none."""
    encoded_ahead: int = MOST_ENCODED_AHEAD
    _decoders: dict[Encoded, _SharedDecoder] = field(default_factory=dict)
    _spilled: dict[Encoded, _SharedDecoder] = field(default_factory=dict)
    _unconfirmed: list[Callable[[], None]] = field(default_factory=list)

    def confirmation(self) -> Callable[[], None]:
        """What to call once the tasks that were planned since the last such call have ended.

        It raises unless each of their reads was of its file's pinned version.
        """
        unconfirmed, self._unconfirmed = self._unconfirmed, []
        return lambda: _call_each(unconfirmed)

    def finish(self) -> None:
        """Once every task has ended well: confirm the reads, and leave the decoders to later calls."""
        self.confirmation()()
        for turns in self._decoders.values() if self.resumes else ():
            loops.keep_decoder(turns.decoder)

    def tasks(self, wanted: Mapping[Blob, list[Read]]) -> Iterator[ReadTask]:
        """The tasks for the reads of some blobs."""
        plain = {blob: reads for blob, reads in wanted.items() if not isinstance(blob, Encoded)}
        # The chunks that start together mostly end together, and their file then goes.
        file = cache(SpillFile) if len(plain) < len(wanted) else SpillFile
        for blob, reads in wanted.items():
            if isinstance(blob, Encoded):
                reads.sort(key=itemgetter(0))
                if turns := self._decoder(blob, reads[-1][0] + reads[-1][1], file):
                    if len(self._decoders) > _MOST_IDLE_DECODERS + len(wanted):
                        self.room.release(oldest := next(iter(self._decoders)))
                        del self._decoders[oldest]
                    yield turns.task(reads, self.crcs)
                else:
                    read = blob.offset, blob.length, partial(_decode_small, blob, reads, self.crcs)
                    plain.setdefault(blob.source, []).append(read)
        for blob, reads in plain.items():
            yield from self._plain_tasks(blob, reads)

    def _decoder(self, blob: Encoded, stop: int, file: Callable[[], SpillFile]) -> _SharedDecoder | None:
        """The decoder for reads up to `stop`, kept if more may follow. None if one small read will do."""
        ends = stop >= blob.size
        part = None if ends else self.room.wanted(blob)
        goes_on = part is not None and stop < part.stop
        if blob in self._spilled:
            return self._spilled[blob] if goes_on else self._spilled.pop(blob)
        turns = self._decoders.pop(blob, None)
        kept = None if turns or not self.resumes else loops.take_decoder(blob)
        if ends and not (turns or kept) and blob.length <= _SMALL_ENCODED and blob.size <= _SMALL_DECODED:
            return None
        if turns:
            if not goes_on:
                self.room.release(blob)
        elif part and goes_on and not self.room.take(blob):
            decoder = SpillingDecoder(blob, self.encoded_ahead, part, file())
            return self._spilled.setdefault(blob, _SharedDecoder(decoder))
        turns = turns or _SharedDecoder(kept or Decoder(blob, ahead=self.encoded_ahead))
        # Only a later call could use a decoder that the stream is done with, and few are kept for those.
        is_spare = part and not goes_on and len(self._decoders) >= _MOST_IDLE_DECODERS
        if (not ends or kept) and not is_spare:
            self._decoders[blob] = turns
        return turns

    def _plain_tasks(self, blob: Blob, reads: list[Read]) -> Iterator[ReadTask]:
        reads.sort(key=itemgetter(0))
        single = [read for read in reads if type(read[2]) is not Ranges]
        request = tuning.for_blob(blob).request
        for start, stop, run in _runs(single, blob, self.long_read, self.is_sample):
            if isinstance(blob, Memory):
                yield ReadTask(partial(_hand_out, blob.data, 0, run), 0, work=stop - start)
                continue
            assert isinstance(blob, Source)
            needed = sum(round_up(length, 16) for _, length, target in run if type(target) is not memoryview)
            if len(run) > 1 and _overlap(run):
                needed, run = stop - start, [(start, stop - start, partial(_hand_out, start=start, run=run))]
            fetch = partial(self._fetch, blob, run, needed, self._unconfirmed)
            yield ReadTask(fetch, needed, stop - start, 0, stop - start + request)
        for _, length, target in reads if len(single) < len(reads) else ():
            if type(target) is Ranges and isinstance(blob, Source):
                count, fetch = len(target.starts), partial(self._fetch_ranges, blob, length, target)
                yield ReadTask(fetch, length, length, 0, length + count * request, count)

    def _fetch(
        self, source: Source, run: list[Read], needed: int, unconfirmed: list[Callable[[], None]]
    ) -> None:
        """Read a run in one request, and pass each range to its destination. Gaps go to a spare buffer."""
        spare = scratch(needed)
        junk = spare[:0]
        buffers: list[memoryview] = []
        consumers: list[tuple[Consumer, memoryview]] = []
        wanted, end = [], run[0][0]
        for offset, length, target in run:
            if offset > end:
                junk = junk if len(junk) >= offset - end else scratch(offset - end)
                buffers.append(junk[: offset - end])
            if type(target) is memoryview:
                buffers.append(target)
            else:
                buffers.append(spare[:length])
                consumers.append((target, buffers[-1]))  # type: ignore[arg-type]
                spare = spare[round_up(length, 16) :]
            wanted.append((offset, buffers[-1]))
            end = offset + length
        offset, buffers = loops.copy_kept(source, run[0][0], buffers)
        confirm = source.read_unconfirmed(offset, buffers) if buffers else None
        if confirm:
            unconfirmed.append(confirm)
        if self.crcs:
            for offset, buffer in wanted:
                self.crcs.see(source, offset, buffer)
        try:
            for consume, buffer in consumers:
                consume(buffer)
        except Error:
            if confirm:  # The bytes of another version would look like damage.
                confirm()
            raise

    def _fetch_ranges(self, source: Source, length: int, ranges: Ranges) -> None:
        starts, stops, at = ranges.starts.tolist(), ranges.stops.tolist(), 0
        source.read_ranges(starts, stops, data := scratch(length))
        if self.crcs:
            for start, stop in zip(starts, stops):
                self.crcs.see(source, start, data[at : (at := at + stop - start)])
        ranges.consume(data)
