"""Writing one file: its bytes, then its receipt."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial

import xxhash
from msgspec.structs import replace

from ckptio._convert import hashing, plan_json, records, source_crcs
from ckptio._convert.copies import Copy, size_of, with_copies
from ckptio._convert.lease import Commit, Lease
from ckptio._convert.read_back import read_back
from ckptio._convert.records import Copied, Receipt
from ckptio._convert.spec import Crc, Extra, PortableTask, Settings, Spec, Task, writer_for
from ckptio._formats.base import Entry, LayoutWriter, Piece, Segment, StreamWriter
from ckptio._model.blobs import Memory
from ckptio._model.doubts import refuse_doubts
from ckptio._model.errors import NotFoundError, quote
from ckptio._model.log import log
from ckptio._model.nodes import Stored
from ckptio._model.sizes import MIB
from ckptio._storage.store import HEAD_BYTES, CopyRefused, Expected, File, Info, Location, Sink
from ckptio._storage.urls import Options, locate
from ckptio._storage.workers import check_cancelled, uncancellable
from ckptio._stream.budget import WINDOW_BYTES, Writing
from ckptio._stream.buffers import scratch
from ckptio._stream.crcs import Crcs
from ckptio._stream.pipeline import stream
from ckptio._stream.progress import Meter

# Gives the data of these entries, in this order.
Supplier = Callable[[Sequence[Entry]], Generator[Piece, None, None]]
_Publish = Callable[[Commit, Receipt], Info]


def budget_of(task: Task, dest: Location, memory: int) -> Writing:
    return Writing.of(memory, remote=dest.store.remote, writer=writer_for(task.format).working_bytes)


def segments_of(task: Task, dest: Location, settings: Settings) -> Sequence[Segment | Copy] | None:
    """The file's layout, or None if its format has none ahead of the data."""
    writer = writer_for(task.format)
    if not isinstance(writer, LayoutWriter):
        return None
    segments = writer.layout(task.shard)
    return with_copies(segments, dest.store) if settings.server_copy else segments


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


class _Nowhere(Sink):
    def write(self, data: bytes | memoryview) -> None:
        pass

    def commit(self, expected: Expected | None = None) -> Info:
        return Info(0, "")

    def abort(self) -> None:
        pass


def _create(dest: Location, size: int, settings: Settings) -> Sink:
    upload = Writing.of(settings.memory, remote=dest.store.remote).upload
    return dest.store.create(dest.path, size=size, memory=upload, fsync=settings.fsync)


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
        self._copied.append(Copied(self._size, copy.length, copy.source.url, *copy.source.pin, copy.offset))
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

    def commit(self, publish: _Publish, fingerprint: str, overflowed: set[str]) -> Receipt:
        check_cancelled()
        receipt = Receipt(
            fingerprint, self._size, "", self._hash.hexdigest(), self._copied, sorted(overflowed)
        )
        info = publish(self.sink.commit, receipt)
        self._committed = True
        return replace(receipt, stored_version=info.version)


def overflow_doubts(names: Iterable[str]) -> list[str]:
    return [
        f"tensor {quote(name)} has finite values that overflowed in the cast: leave it as it is with --keep"
        for name in names
    ]


def _attempt(
    task: Task,
    crcs: Sequence[Crc],
    dest: Location,
    settings: Settings,
    meter: Meter,
    supplier: Supplier | None,
    publish: _Publish,
    sink: Sink | None = None,
) -> Receipt:
    overflowed, writer = set[str](), writer_for(task.format)
    seen, reading = source_crcs.watching(crcs), budget_of(task, dest, settings.memory).reading
    supplier = supplier or partial(_read, overflowed, seen, reading)
    segments = segments_of(task, dest, settings)
    if segments is None:
        assert isinstance(writer, StreamWriter)
        entries, size = writer.stored(task.shard), task.nbytes
    else:
        entries, size = [each for each in segments if isinstance(each, Entry)], sum(map(size_of, segments))
    with (
        closing(_Output(sink or _create(dest, size, settings), meter)) as output,
        closing(supplier(entries)) as supplied,
    ):
        pieces = output.metered(supplied)
        try:
            if segments is None:
                assert isinstance(writer, StreamWriter)
                for data in writer.encode(task.shard, pieces):
                    output.write(data)
            else:
                output.lay_out(segments, pieces)
            # The supplier makes its last checks as it ends.
            for _ in pieces:
                pass
            shared = source_crcs.check(crcs, seen, reading)
            refuse_doubts(overflow_doubts(sorted(overflowed)) if settings.strict else ())
            return replace(
                output.commit(publish, plan_json.fingerprint(task), overflowed), source_crcs=shared
            )
        except CopyRefused:
            output.take_back_progress()
            raise


def write_shard(
    task: Task,
    crcs: Sequence[Crc],
    folder: Location,
    settings: Settings,
    lease: Lease,
    meter: Meter,
    supplier: Supplier | None = None,
) -> Receipt:
    """Safe to repeat, since the same task gives the same bytes."""
    dest = folder / task.file
    attempt = partial(
        _attempt, task, crcs, dest, settings, meter, supplier, partial(lease.commit, folder, task.file)
    )
    log.info("writing %s", dest.url)
    with lease.naming_takeover(folder):
        try:
            receipt = attempt()
        except CopyRefused as refusal:
            log.info("the store does not copy parts of %s (%s): streaming it", dest.url, refusal)
            dest.store.copies = False
            receipt = attempt()
        except NotFoundError:
            # The last act of a run that we took over from can drop our parts, as any commit does on Azure.
            if supplier:
                raise
            lease.check(folder)
            receipt = attempt()
        with uncancellable():  # another shard's failure must not cost us this one
            lease.confirm(folder, {task.file: receipt}, weights=True)
            save = partial(records.save, records.receipt_location(dest), receipt, fsync=False)
            lease.commit(folder, records.receipt_name(task.file), save)
    return receipt


def expected_receipt(task: Task, crcs: Sequence[Crc], folder: Location, settings: Settings) -> Receipt:
    """The receipt that writing the shard would give. Nothing is written."""
    streamed = replace(settings, server_copy=False)
    return _attempt(
        task, crcs, folder / task.file, streamed, Meter(0), None, lambda commit, _: commit(None), _Nowhere()
    )


def _content(extra: Extra) -> Stored:
    """A small file is fetched once, for planning, for its checksum and for writing."""
    content, blob = extra.content, extra.content.blob
    if isinstance(blob, File) and 0 < blob.size <= HEAD_BYTES:
        return replace(content, blob=Memory(blob.head()))
    return content


def expected_of_extra(extra: Extra, settings: Settings) -> Receipt:
    """The receipt that writing it would give, but for the version."""
    digest = hashing.digest([_content(extra)], settings.memory)
    return Receipt(plan_json.fingerprint(extra), extra.content.nbytes, "", digest)


def write_extra(extra: Extra, folder: Location, settings: Settings, lease: Lease) -> Receipt:
    entry = Entry(extra.file, _content(extra))
    reading = Writing.of(settings.memory, remote=folder.store.remote).reading
    with (
        lease.naming_takeover(folder),
        closing(_Output(_create(folder / extra.file, entry.node.nbytes, settings), Meter(0))) as output,
        closing(_read(set(), None, reading, [entry])) as pieces,
    ):
        output.lay_out([entry], pieces)
        return output.commit(partial(lease.commit, folder, extra.file), plan_json.fingerprint(extra), set())


def job_json(spec: Spec, task: Task) -> str:
    """For `run_job`, in any process."""
    return plan_json.dumps(PortableTask(spec.folder, spec.settings, task, spec.crcs.get(task.file, ())))


def run_job(
    text: str,
    lease: Lease,
    source_options: Options | None,
    dest_options: Options | None,
    *,
    retry: bool = False,
    verify: bool = False,
    memory: int | None = None,
    shares_worker: bool = False,
) -> Receipt:
    """Write the shard that a `PortableTask` describes. `retry` clears what a killed attempt left."""
    job = plan_json.loads(text, PortableTask, source_options)
    folder = locate(job.folder, dest_options, job.settings.limits)
    folder.store.shares_worker = shares_worker
    if retry:
        dest = folder / job.task.file
        folder.store.clear_partial([dest.path], [records.receipt_location(dest).path])
    settings = replace(job.settings, memory=min(memory or job.settings.memory, job.settings.memory))
    receipt = write_shard(job.task, job.crcs, folder, settings, lease, Meter(0))
    if verify:
        read_back(folder / job.task.file, receipt, settings.memory)
    return receipt
