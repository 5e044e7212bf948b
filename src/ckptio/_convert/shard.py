"""Writing one file: its bytes, then its receipt."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import xxhash
from msgspec.structs import replace

from ckptio._convert import source_crcs
from ckptio._convert.copies import Copy, size_of, with_copies
from ckptio._core.blobs import Memory
from ckptio._core.errors import NotFoundError, StorageError, quote
from ckptio._core.log import log
from ckptio._core.nodes import Stored
from ckptio._core.notes import Note, noted
from ckptio._core.options import Options
from ckptio._core.progress import Meter
from ckptio._core.sizes import MIB
from ckptio._formats.base import Entry, LayoutWriter, Piece, Segment, StreamWriter
from ckptio._formats.registry import writer_for
from ckptio._records import checksums
from ckptio._records.lease import Lease
from ckptio._records.ledger import Ledger
from ckptio._records.records import Copied, Receipt, Stamp
from ckptio._records.spec import Crc, Extra, Task
from ckptio._storage.store import HEAD_BYTES, CopyRefused, File, FileVersion, Location, Sink
from ckptio._storage.workers import check_cancelled, uncancellable
from ckptio._stream.budget import WINDOW_BYTES, Writing
from ckptio._stream.buffers import scratch
from ckptio._stream.crcs import Crcs
from ckptio._stream.pipeline import stream

# Gives the data of these entries, in this order.
Supplier = Callable[[Sequence[Entry]], Generator[Piece, None, None]]
_Publish = Callable[[Sink, Receipt], FileVersion]


class ShardWrite(NamedTuple):
    """One task of a run, with all that it takes to write it."""

    task: Task
    stamp: Stamp
    crcs: Sequence[Crc]
    lease: Lease
    options: Options
    is_staged: bool = False
    """Whether the shard is to stay unseen until `commit_staged`, so that the old model stands until then."""


class Written(NamedTuple):
    receipt: Receipt
    staged: Sink | None = None
    """What publishes the shard, if that is yet to be done."""


def budget_of(task: Task, dest: Location, memory: int) -> Writing:
    return Writing.of(memory, remote=dest.store.remote, writer=writer_for(task.format).working_bytes)


def segments_of(task: Task, dest: Location, options: Options) -> Sequence[Segment | Copy]:
    """The file's layout. If its format has none ahead of the data, only the tensors that it stores."""
    writer = writer_for(task.format)
    if isinstance(writer, StreamWriter):
        return writer.stored(task.shard)
    assert isinstance(writer, LayoutWriter)
    segments = writer.layout(task.shard)
    return with_copies(segments, dest.store) if options.server_copy else segments


def _read(
    overflowed: set[str], crcs: Crcs | None, memory: int, entries: Sequence[Entry]
) -> Generator[Piece, None, None]:
    by_name = {entry.name: entry for entry in entries}
    tensors = {entry.name: entry.node for entry in entries}
    with closing(
        stream(tensors, memory, WINDOW_BYTES, allocator=scratch, overflowed=overflowed, crcs=crcs)
    ) as filled:
        for parts, buffer in filled:
            for part in parts:
                block = part.node.dtype.block
                count = (part.stop - part.start) * block
                yield Piece(by_name[part.name], part.start * block, count, buffer[part.at : part.end])


def _create(dest: Location, size: int, options: Options) -> Sink:
    upload = Writing.of(options.memory, remote=dest.store.remote).upload
    return dest.store.create(dest.path, size=size, memory=upload, fsync=options.fsync)


class _Output:
    """One attempt at a file. Leaving it without a commit removes every trace."""

    def __init__(self, sink: Sink, meter: Meter) -> None:
        self.sink = sink
        self._meter, self._hash = meter, xxhash.xxh3_128()
        self._copied: list[Copied] = []
        self._size = self._metered = 0
        self._committed = False

    def close(self) -> None:
        if not self._committed:
            self.sink.abort()

    def take_back_progress(self) -> None:
        self._meter.add(total=self._metered)

    def _advance(self, nbytes: int) -> None:
        self._metered += nbytes
        self._meter.add(nbytes)

    def metered(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        waiting = 0
        for piece in pieces:
            yield piece
            waiting += len(piece.data)
            if waiting >= MIB:  # a call for each tiny tensor would cost more than its bytes
                self._advance(waiting)
                waiting = 0
        self._advance(waiting)

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        if view.nbytes:
            self._hash.update(view)
            self.sink.write(view.cast("B"))
            self._size += view.nbytes

    def _copy(self, copy: Copy) -> None:
        self.sink.copy(copy.source, copy.offset, copy.length)
        url, pin = copy.source.url, copy.source.pin
        self._copied.append(Copied(self._size, copy.length, url, pin.size, pin.version, copy.offset))
        self._size += copy.length
        self._advance(copy.length)

    def lay_out(self, segments: Sequence[Segment | Copy], pieces: Iterator[Piece]) -> None:
        before_copy, start = {}, 0
        for at, segment in enumerate(segments):
            if isinstance(segment, Copy):
                before_copy[start], start = sum(map(size_of, segments[start:at])), at + 1
        for at, segment in enumerate(segments):
            if before_copy.get(at):
                self.sink.expect(before_copy[at])
            if isinstance(segment, Entry):
                end = segment.node.count
                for piece in pieces:
                    self.write(piece.data)
                    if piece.offset + piece.count == end:
                        break
            elif isinstance(segment, Copy):
                self._copy(segment)
            else:
                self.write(segment)

    def commit(self, publish: _Publish, stamp: Stamp, overflowed: set[str]) -> Receipt:
        check_cancelled()
        receipt = Receipt(
            stamp.fingerprint,
            self._size,
            "",
            self._hash.hexdigest(),
            self._copied,
            sorted(overflowed),
            revisions=stamp.revisions,
            sources=stamp.sources,
        )
        info = publish(self.sink, receipt)
        self._committed = True
        return replace(receipt, stored_version=info.version)


def _overflow_note(name: str) -> Note:
    return noted(
        "cast-overflow", f"tensor {quote(name)} has finite values that overflowed in the cast", [name]
    )


def overflow_notes(receipts: Iterable[Receipt]) -> list[Note]:
    return [_overflow_note(name) for name in sorted({name for each in receipts for name in each.overflowed})]


def attempt(
    job: ShardWrite, meter: Meter, supplier: Supplier | None, publish: _Publish, sink: Sink | None = None
) -> Receipt:
    """Compute the shard's bytes, pass them to the `sink` or else to a new file, and `publish` that."""
    task, stamp, crcs, lease, options, _ = job
    dest, overflowed, writer = lease.ledger.folder / task.file, set[str](), writer_for(task.format)
    seen, reading = source_crcs.watching(crcs), budget_of(task, dest, options.memory).reading
    supplier = supplier or partial(_read, overflowed, seen, reading)
    segments = segments_of(task, dest, options)
    entries = [each for each in segments if isinstance(each, Entry)]
    with (
        closing(_Output(sink or _create(dest, sum(map(size_of, segments)), options), meter)) as output,
        closing(supplier(entries)) as supplied,
    ):
        pieces = output.metered(supplied)
        try:
            if isinstance(writer, StreamWriter):
                for data in writer.encode(task.shard, pieces):
                    output.write(data)
            else:
                output.lay_out(segments, pieces)
            # The supplier makes its last checks as it ends.
            for _ in pieces:
                pass
            shared = source_crcs.check(crcs, seen, reading)
            options.refuse_doubts(map(_overflow_note, sorted(overflowed)))
            return replace(output.commit(publish, stamp, overflowed), source_crcs=shared)
        except CopyRefused:
            output.take_back_progress()
            raise


def _record(job: ShardWrite, receipt: Receipt) -> Receipt:
    """Save the receipt of a shard that was just committed, and read the shard back if that is asked for."""
    with job.lease.naming_takeover(), uncancellable():  # another shard's failure must not cost us this one
        job.lease.confirm({job.task.file: receipt}, weights=True)
        job.lease.save_receipt(job.task.file, receipt)
    if job.options.verify:
        read_back(job.lease.ledger, job.task.file, receipt, job.options.memory)
    return receipt


def write(job: ShardWrite, meter: Meter, supplier: Supplier | None = None) -> Written:
    """Write the shard, then its receipt. It is safe to repeat, since a task always gives the same bytes."""
    dest, staged = job.lease.ledger.folder / job.task.file, list[Sink]()

    def publish(sink: Sink, receipt: Receipt) -> FileVersion:
        if not job.is_staged:
            return job.lease.commit(job.task.file, sink.commit, receipt)
        sink.stage()
        staged.append(sink)
        return receipt.info

    log.info("writing %s", dest.url)
    with job.lease.naming_takeover():
        try:
            receipt = attempt(job, meter, supplier, publish)
        except CopyRefused as refusal:
            log.info("the store does not copy parts of %s (%s): streaming it", dest.url, refusal)
            dest.store.copies = False
            receipt = attempt(job, meter, supplier, publish)
        except NotFoundError:
            # The last act of a run that we took over from can drop our parts, as any commit does on Azure.
            if supplier:
                raise
            job.lease.check()
            receipt = attempt(job, meter, supplier, publish)
    return Written(receipt, *staged) if staged else Written(_record(job, receipt))


def commit_staged(job: ShardWrite, receipt: Receipt, staged: Sink, *, may_redo: bool) -> Receipt:
    """Publish a staged shard. If the store has lost it, or only now refuses its copies, write it again."""
    try:
        with job.lease.naming_takeover():
            info = job.lease.commit(job.task.file, staged.commit, receipt)
    except (NotFoundError, CopyRefused):
        if not may_redo:
            raise
        job.lease.ledger.clear_partial([job.task.file])
        return write(job._replace(is_staged=False), Meter(0)).receipt
    return _record(job, replace(receipt, stored_version=info.version))


def _content(extra: Extra) -> Stored:
    """The bytes of a small file. They are fetched once, for planning, for its checksum and for writing."""
    content, blob = extra.content, extra.content.blob
    if isinstance(blob, File) and 0 < blob.size <= HEAD_BYTES:
        return replace(content, blob=Memory(blob.head()))
    return content


def receipt_of_extra(extra: Extra, stamp: Stamp, options: Options) -> Receipt:
    """The receipt that writing the file would give, but for the version."""
    return Receipt(
        stamp.fingerprint, extra.content.nbytes, "", checksums.digest([_content(extra)], options.memory)
    )


def write_extra(extra: Extra, stamp: Stamp, lease: Lease, options: Options) -> Receipt:
    entry, dest = Entry(extra.file, _content(extra)), lease.ledger.folder / extra.file
    reading = Writing.of(options.memory, remote=dest.store.remote).reading
    with (
        lease.naming_takeover(),
        closing(_Output(_create(dest, entry.node.nbytes, options), Meter(0))) as output,
        closing(_read(set(), None, reading, [entry])) as pieces,
    ):
        output.lay_out([entry], pieces)
        return output.commit(lambda sink, new: lease.commit(extra.file, sink.commit, new), stamp, set())


def read_back(ledger: Ledger, file: str, receipt: Receipt, memory: int) -> None:
    """Check a file that was just written. A wrong one is deleted, or a later run would take it for done."""
    location = ledger.folder / file
    found = list(checksums.mismatches(location.current(receipt.info), receipt, memory=memory))
    if any(each.is_certain for each in found):
        remedy = "Delete it, and run the command again"
        with suppress(StorageError):
            ledger.delete(file)
            remedy = "It has been deleted: run the command again"
        raise StorageError(f"{location.url} does not read back as it was written. {remedy}")
    if found:
        raise StorageError(f"cannot verify {location.url}: {found[0].text}")
