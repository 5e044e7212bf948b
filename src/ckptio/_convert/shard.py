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
from ckptio._core.errors import NotFoundError, StorageError
from ckptio._core.log import log
from ckptio._core.nodes import Stored, byte_range, sources
from ckptio._core.notes import Note
from ckptio._core.options import Options
from ckptio._core.progress import Meter
from ckptio._core.sizes import MIB
from ckptio._core.workers import check_cancelled, parallel_map, uncancellable
from ckptio._formats.base import Entry, LayoutWriter, Piece, Segment, StreamWriter
from ckptio._formats.registry import writer_for
from ckptio._records import checksums
from ckptio._records.lease import Lease
from ckptio._records.ledger import Ledger
from ckptio._records.records import Copied, Receipt, Stamp
from ckptio._records.spec import Crc, Extra, Task
from ckptio._storage.store import HEAD_BYTES, CopyRefused, File, FileVersion, Location, Sink, Staged
from ckptio._stream.budget import WINDOW_BYTES, Writing
from ckptio._stream.buffers import scratch
from ckptio._stream.crcs import Crcs
from ckptio._stream.pipeline import stream
from ckptio._stream.spoiled import Effects, Spoiled

# Gives the data of these entries, in this order.
Supplier = Callable[[Sequence[Entry]], Generator[Piece, None, None]]
_Publish = Callable[[Sink, Receipt], FileVersion]


class _Damaged(StorageError):
    pass


class ShardWrite(NamedTuple):
    """One file of a run, with all that it takes to write it."""

    task: Task | Extra
    stamp: Stamp
    crcs: Sequence[Crc]
    lease: Lease
    options: Options
    is_staged: bool = False
    """Whether the file is to stay unseen until the switch, so that the old model stands until then."""


class Written(NamedTuple):
    receipt: Receipt
    staged: Staged | None = None
    """Where the data waits, if it is not yet on show."""


def budget_of(task: Task | Extra, dest: Location, memory: int) -> Writing:
    working = writer_for(task.format).working_bytes if isinstance(task, Task) else 0
    return Writing.of(memory, remote=dest.store.remote, writer=working)


def segments_of(task: Task | Extra, dest: Location, options: Options) -> Sequence[Segment | Copy]:
    """The file's layout. If its format has none ahead of the data, only the tensors that it stores."""
    if isinstance(task, Extra):
        whole = [Entry(task.file, content_of(task))]
        return with_copies(whole, dest.store) if options.server_copy and task.is_large else whole
    writer = writer_for(task.format)
    if isinstance(writer, StreamWriter):
        return writer.stored(task.shard)
    assert isinstance(writer, LayoutWriter)
    segments = writer.layout(task.shard)
    return with_copies(segments, dest.store) if options.server_copy else segments


def _read(
    effects: Effects, crcs: Crcs | None, memory: int, entries: Sequence[Entry]
) -> Generator[Piece, None, None]:
    by_name = {entry.name: entry for entry in entries}
    tensors = {entry.name: entry.node for entry in entries}
    with closing(
        stream(tensors, memory, WINDOW_BYTES, allocator=scratch, effects=effects, crcs=crcs)
    ) as filled:
        for parts, buffer in filled:
            for part in parts:
                block = part.node.dtype.block
                count = (part.stop - part.start) * block
                yield Piece(by_name[part.name], part.start * block, count, buffer[part.at : part.end])


def _create(dest: Location, options: Options, size: int) -> Sink:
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

    def commit(self, publish: _Publish, stamp: Stamp, spoiled: Spoiled) -> Receipt:
        check_cancelled()
        receipt = Receipt(
            stamp.fingerprint,
            self._size,
            "",
            self._hash.hexdigest(),
            self._copied,
            **spoiled._asdict(),
            revisions=stamp.revisions,
            sources=stamp.sources,
        )
        info = publish(self.sink, receipt)
        self._committed = True
        return replace(receipt, stored_version=info.version)


def spoiled_notes(receipts: Iterable[Receipt]) -> list[Note]:
    found = (Spoiled(each.overflowed, each.non_finite, each.zeroed) for each in receipts)
    return sorted({note for each in found for note in each.notes()}, key=str)


def attempt(
    job: ShardWrite,
    meter: Meter,
    supplier: Supplier | None,
    publish: _Publish,
    create: Callable[[int], Sink],
) -> Receipt:
    """Compute the file's bytes into the sink that `create` gives for their size, and `publish` that."""
    task, stamp, crcs, lease, options, _ = job
    dest, effects = lease.ledger.folder / task.file, Effects()
    seen, reading = source_crcs.watching(crcs), budget_of(task, dest, options.memory).reading
    supplier = supplier or partial(_read, effects, seen, reading)
    segments = segments_of(task, dest, options)
    copies = [each for each in sources(task.nodes) if isinstance(each, File) and each.may_be_a_copy]
    parallel_map(lambda file: file.check_whole(), copies)
    entries = [each for each in segments if isinstance(each, Entry)]
    with (
        closing(_Output(create(sum(map(size_of, segments))), meter)) as output,
        closing(supplier(entries)) as supplied,
    ):
        pieces = output.metered(supplied)
        try:
            if isinstance(task, Task) and isinstance(writer := writer_for(task.format), StreamWriter):
                for data in writer.encode(task.shard, pieces):
                    output.write(data)
            else:
                output.lay_out(segments, pieces)
            # The supplier makes its last checks as it ends.
            for _ in pieces:
                pass
            shared = source_crcs.check(crcs, seen, reading)
            spoiled = effects.spoiled()
            options.refuse_doubts(spoiled.notes())
            return replace(output.commit(publish, stamp, spoiled), source_crcs=shared)
        except CopyRefused:
            output.take_back_progress()
            raise


def _send(
    job: ShardWrite, meter: Meter, supplier: Supplier | None, publish: _Publish, to: Location
) -> Receipt:
    send = partial(attempt, job, meter, supplier, publish, partial(_create, to, job.options))
    with job.lease.naming_takeover():
        try:
            return send()
        except CopyRefused as refusal:
            log.info("the store does not copy parts of %s (%s): streaming it", to.url, refusal)
            to.store.copies = False
        except NotFoundError:
            # The last act of a run that we took over from can drop our parts, as any commit does on Azure.
            if supplier:
                raise
            job.lease.check()
        return send()


def _stage(job: ShardWrite, meter: Meter, supplier: Supplier | None) -> Written:
    staged = list[Staged]()

    def keep(sink: Sink, receipt: Receipt) -> FileVersion:
        staged.append(sink.stage())
        return receipt.info

    receipt = _send(job, meter, supplier, keep, job.lease.ledger.folder / job.task.file)
    return Written(receipt, staged[-1])


def _stage_checked(job: ShardWrite, meter: Meter, supplier: Supplier | None) -> Written:
    """Stage the file, and read it back before anything is replaced."""
    file, ledger = job.task.file, job.lease.ledger
    dest, store = ledger.folder / file, ledger.folder.store
    if store.stages_in_files:
        receipt, staged = _stage(job, meter, supplier)
        assert staged
        hidden = Location(store, store.staged_path(dest.path, staged.name))
        _check(hidden.current(), dest, receipt, job.options.memory)
        return Written(receipt, staged)
    trial = ledger.trial_location(file)
    try:
        receipt = _send(job, meter, supplier, lambda sink, _: sink.commit(), trial)
        _check(stored := trial.current(receipt.info), dest, receipt, job.options.memory)
        copying = job._replace(task=Extra(file, byte_range(stored, 0, stored.size)), crcs=())
        return Written(replace(receipt, stored_version=""), _stage(copying, Meter(0), None).staged)
    finally:
        with suppress(StorageError), uncancellable():
            store.delete(trial.path)


def write(job: ShardWrite, meter: Meter, supplier: Supplier | None = None) -> Written:
    """Write the file, and a shard's receipt. It is safe to repeat, as a task always gives the same bytes."""
    file, lease = job.task.file, job.lease
    if is_shard := isinstance(job.task, Task):
        log.info("writing %s", (lease.ledger.folder / file).url)
    if job.is_staged:
        return (_stage_checked if job.options.verify else _stage)(job, meter, supplier)

    def publish(sink: Sink, receipt: Receipt) -> FileVersion:
        return lease.commit(file, sink.commit, receipt)

    receipt = _send(job, meter, supplier, publish, lease.ledger.folder / file)
    if is_shard:
        with lease.naming_takeover(), uncancellable():  # another shard's failure must not cost us this one
            lease.confirm({file: receipt}, weights=True)
            lease.save_receipt(file, receipt)
    if job.options.verify:
        read_back(lease.ledger, file, receipt, job.options.memory)
    return Written(receipt)


def content_of(extra: Extra) -> Stored:
    """The bytes of a small file. They are fetched once, for planning, for its checksum and for writing."""
    content, blob = extra.content, extra.content.blob
    if isinstance(blob, File) and 0 < blob.size <= HEAD_BYTES:
        return replace(content, blob=Memory(blob.head()))
    return content


def receipt_of_extra(extra: Extra, stamp: Stamp, options: Options) -> Receipt:
    """The receipt that writing the file would give, but for the version."""
    return Receipt(
        stamp.fingerprint, extra.content.nbytes, "", checksums.digest([content_of(extra)], options.memory)
    )


def _check(stored: File, dest: Location, receipt: Receipt, memory: int) -> None:
    """Raise unless the `stored` file, which is or will be at `dest`, is the one in the receipt."""
    found = list(checksums.mismatches(stored, receipt, memory=memory))
    if any(each.is_certain for each in found):
        raise _Damaged(f"{dest.url} does not read back as it was written: run the command again")
    if found:
        raise StorageError(f"cannot verify {dest.url}: {found[0].text}")


def read_back(ledger: Ledger, file: str, receipt: Receipt, memory: int) -> None:
    """Check a file that is on show. A wrong one is deleted, or a later run would take it for done."""
    location = ledger.folder / file
    try:
        _check(location.current(receipt.info), location, receipt, memory)
    except _Damaged:
        remedy = "Delete it, and run the command again"
        with suppress(StorageError):
            ledger.delete(file)
            remedy = "It has been deleted: run the command again"
        raise StorageError(f"{location.url} does not read back as it was written. {remedy}") from None
