"""A temporary copy of bytes that come only in order: an unpacked stream, or a download with no ranges."""

import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import IO

from ckptio._core.errors import StorageError
from ckptio._core.log import log
from ckptio._core.process import process_lock
from ckptio._core.sizes import MIB
from ckptio._core.workers import check_cancelled
from ckptio._storage.buffers import first
from ckptio._storage.local import position_lock, read_exactly

_STEP = 4 * MIB


class TemporaryCopy:
    """One thread appends to it, and any may read. The file on disk goes when this object does."""

    def __init__(self, url: str) -> None:
        self._url, self.size = url, 0
        self._file: IO[bytes] | None = None

    def append(self, data: bytes | memoryview) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            with position_lock(self._file.fileno()):
                self._file.seek(self.size)
                left = memoryview(data)
                while left:
                    left = left[self._file.write(left) :]
        except OSError as error:
            raise StorageError(
                f"cannot keep a temporary copy of {self._url} ({error}): set TMPDIR to a folder with room"
            ) from None
        self.size += len(data)

    def read_into(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        if not (self._file and read_exactly(self._file.fileno(), offset, first(buffers, length), length)):
            raise StorageError(f"cannot read {self._url}: it is cut short")


class Spool:
    """Gives any range of a stream, which it reads once, and only as far as it is wanted."""

    def __init__(self, open_stream: Callable[[], IO[bytes]], url: str) -> None:
        log.info("unpacking %s to a temporary file", url)
        self._open_stream, self._url, self._lock = open_stream, url, process_lock()
        self._copy, self._process = TemporaryCopy(url), os.getpid()
        self._stream: IO[bytes] | None = None

    def _reaching(self, end: int) -> TemporaryCopy:
        while (copy := self._copy).size < end:
            check_cancelled()
            with self._lock():  # one step at a time, so that a reader leaves as soon as its bytes are there
                if (
                    self._process != os.getpid()
                ):  # A forked child may read its parent's copy, but not add to it.
                    self._copy, self._stream, self._process = TemporaryCopy(self._url), None, os.getpid()
                if self._copy.size < end and not self._unpack(min(_STEP, end - self._copy.size)):
                    return self._copy
        return copy

    def _unpack(self, count: int) -> bool:
        # A stream that raises is in an unknown state, so it is put back only after a whole step.
        stream, self._stream = self._stream, None
        if stream is None:
            stream = self._open_stream()
            if self._copy.size:
                stream.seek(self._copy.size)
        self._copy.append(data := stream.read(count))
        self._stream = stream
        return bool(data)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        length = sum(map(len, buffers))
        self._reaching(offset + length).read_into(offset, buffers, length)

    def read(self, offset: int, length: int) -> bytes:
        """These bytes, or as many of them as the stream has."""
        if data := bytearray(max(0, min(length, self._reaching(offset + length).size - offset))):
            self.read_into(offset, [memoryview(data)])
        return bytes(data)
