"""Uploading a file to an object store, in parts that go in parallel."""

import hashlib
import os
import zlib
from abc import abstractmethod
from base64 import b64encode
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import accumulate
from typing import Any, Generic, TypeVar

from ckptio._core.errors import AccessDeniedError, Error, NotFoundError
from ckptio._core.log import log
from ckptio._core.sizes import KIB, MIB, round_up
from ckptio._core.workers import CONNECTIONS, Workers, gather, uncancellable
from ckptio._storage.objects import ObjectStore, ResumableSink
from ckptio._storage.store import MOST_PARTS, Conflict, Expected, FileVersion, Staged

P = TypeVar("P")

_CROWDED_PART = 64 * MIB
# Pieces below this size are cheaper to join than to send one by one.
_SMALL_BYTES = 32 * KIB


def part_size(size: int) -> int:
    # The margin is for files whose size is only an estimate.
    return max(8 * MIB, round_up(size // (MOST_PARTS - 1000) + 1, MIB))


class Body:
    """Pieces of memory, which read like one file without being joined."""

    def __init__(self, pieces: Sequence[memoryview | bytearray]) -> None:
        self.pieces = [memoryview(piece) for piece in pieces]
        self._starts = [0, *accumulate(map(len, pieces))]
        self.size, self._at = self._starts[-1], 0

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes | memoryview:
        stop, found = self.size if size < 0 else min(self.size, self._at + size), []
        while self._at < stop:
            index = bisect_right(self._starts, self._at) - 1
            found.append(self.pieces[index][self._at - self._starts[index] : stop - self._starts[index]])
            self._at += len(found[-1])
        return found[0] if len(found) == 1 else b"".join(found)

    def crc32(self) -> int:
        value = 0
        for piece in self.pieces:
            value = zlib.crc32(piece, value)
        return value

    def content_md5(self) -> str:
        """The value for a Content-MD5 header."""
        digest = hashlib.md5(usedforsecurity=False)
        for piece in self.pieces:
            digest.update(piece)
        return b64encode(digest.digest()).decode()


class Upload(ResumableSink, Generic[P]):
    """Sends a file in parts, or in one request if it is small. `P` names a part, as plain data."""

    def __init__(self, store: ObjectStore, path: str, size: int, memory: int) -> None:
        self._store, self._path, self._memory = store, path, memory
        # A file that fits can also wait in the memory that it was read into.
        fewer_parts = min(size, _CROWDED_PART) if store.shares_worker and size <= 2 * memory else 0
        self._usual_part = self._part = max(part_size(size), fewer_parts)
        self._pending: list[memoryview | bytearray] = []
        self._pending_bytes = self._size = 0
        self._parts: list[Future[P]] = []
        self._sent: list[P] = []
        self._id = ""
        """What the store calls the upload, if it names it."""
        self._in_flight: deque[Future[P]] = deque()
        self._workers = Workers(CONNECTIONS)
        self._writer = os.urandom(12).hex()
        """It goes into the metadata of what we write, so that we can tell our object from any other."""

    @abstractmethod
    def _put(self, body: Body, expected: Expected | None) -> str:
        """Write the whole file, and return its version."""

    def _start(self) -> None:
        """Prepare the store, once, before the first part."""

    @abstractmethod
    def _send_part(self, number: int, body: Body) -> P:
        """Upload one part, on any of many threads. The numbers start at 1."""

    def _gathered(self, parts: list[P]) -> list[P]:
        """Do all that can be done before the commit, and give the parts that it is to name."""
        return parts

    @abstractmethod
    def _complete(self, parts: list[P], expected: Expected | None) -> str:
        """Make the file from its parts, and return its version."""

    def _discard(self) -> None:
        """Remove the parts, if there are any and the store has a way to."""

    def _create(self, path: str, expected: Expected | None, send: Callable[[], str]) -> str:
        """Have `send` make the object at `path`, which is the file or a piece of it. Returns its version."""
        try:
            return send()
        except (Conflict, NotFoundError) as error:
            try:
                stored = self._store.describe(path)
            except NotFoundError:
                stored = None
            except AccessDeniedError:
                raise error from None
            # If a reply is lost, the next try fails on what the first has done.
            if stored and stored.writer == self._writer:
                log.info("a reply in the upload of %s was lost, but it arrived", self._store.url(self._path))
                return stored.info.version
            if expected and expected.info != (stored and stored.info):
                raise Conflict from None
            raise

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        self._size += len(view)
        while view:
            if self._pending_bytes == self._part:
                self._send_pending()
            piece = view[: self._part - self._pending_bytes]
            if len(piece) >= _SMALL_BYTES:
                self._pending.append(piece)
            elif self._pending and isinstance(last := self._pending[-1], bytearray):
                last += piece
            else:
                self._pending.append(bytearray(piece))
            self._pending_bytes += len(piece)
            view = view[len(piece) :]

    def _submit(self, function: Callable[..., P], *args: Any) -> Future[P]:
        if not self._parts:
            self._start()
        self._parts.append(self._workers.submit(function, len(self._parts) + 1, *args))
        return self._parts[-1]

    def _send_and_free(self, number: int, body: Body) -> P:
        try:
            return self._send_part(number, body)
        finally:
            body.pieces.clear()  # a client's requests may linger in cycles, and must not hold the data

    def _send_pending(self) -> None:
        if self._pending:
            self._in_flight.append(self._submit(self._send_and_free, Body(self._pending)))
            self._pending, self._pending_bytes = [], 0
            while len(self._in_flight) > max(1, min(CONNECTIONS, self._memory // self._part - 1)):
                self._in_flight.popleft().result()

    def stage(self) -> Staged:
        """Send the data as parts, even if there is only one: an unfinished upload is seen by nobody."""
        self._send_pending()
        if self._parts and not self._sent:
            self._sent = self._gathered(gather(self._parts))
            self._workers.close()
        return Staged(self._size, self._id, self._writer, self._sent)

    def resume(self, staged: Staged) -> None:
        self._size, self._id, self._writer = staged.size, staged.name, staged.writer
        self._sent = list(staged.parts)

    def commit(self, expected: Expected | None = None) -> FileVersion:
        if not (self._parts or self._sent):
            version = self._put(body := Body(self._pending), expected)
            body.pieces.clear()
            return FileVersion(self._size, version)
        self.stage()
        return FileVersion(self._size, self._complete(self._sent, expected))

    def abort(self) -> None:
        self._workers.close()
        with suppress(Error), uncancellable():
            self._discard()
