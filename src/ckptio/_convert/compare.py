"""Whether a stored file holds the bytes that some work would write. Nothing is written to find out."""

from contextlib import suppress
from dataclasses import replace

from ckptio._convert import shard
from ckptio._convert.planner import Planned
from ckptio._core.progress import Meter
from ckptio._records import checksums
from ckptio._records.lease import Lease
from ckptio._records.records import Receipt, Stamp
from ckptio._records.spec import Extra, Task
from ckptio._storage.store import Expected, File, FileVersion, Sink, Staged


class _Differs(Exception):
    pass


class _Comparing(Sink):
    """Stores nothing. It stops the work if the start of the file differs, as another model's does."""

    def __init__(self, stored: File) -> None:
        self._stored, self._head = stored, memoryview(stored.head())

    def write(self, data: bytes | memoryview) -> None:
        count = min(len(self._head), len(data))
        if self._head[:count] != data[:count]:
            raise _Differs
        self._head = self._head[count:]

    def expect(self, length: int) -> None:
        pass

    def copy(self, source: File, offset: int, length: int) -> None:
        self._head = self._head[:0]

    def stage(self) -> Staged:
        raise NotImplementedError

    def commit(self, expected: Expected | None = None) -> FileVersion:
        return self._stored.pin

    def abort(self) -> None:
        pass


def receipt_if_held(
    planned: Planned, work: Task | Extra, stamp: Stamp, stored: File, known: Receipt | None
) -> Receipt | None:
    """The work's receipt, if the file holds its bytes. A `known` receipt spares reading the file."""
    spec, ledger, options = planned
    expected = None
    if isinstance(work, Extra):
        if stored.size == work.content.nbytes:
            expected = shard.receipt_of_extra(work, stamp, options)
    else:
        # Ranges that the store copied are compared by their source, its version and their offset.
        options = replace(options, server_copy=bool(known and known.copied), strict=False)
        job = shard.ShardWrite(work, stamp, spec.crcs.get(work.file, ()), Lease(ledger, "", ""), options)
        with suppress(_Differs):
            comparing = _Comparing(stored)
            expected = shard.attempt(job, Meter(0), None, lambda sink, _: sink.commit(), lambda _: comparing)
    if expected and known and expected.copied == known.copied:
        return expected if expected.xxh3 == known.xxh3 else None
    return expected if expected and not expected.copied and checksums.matches(stored, expected) else None
