"""Reads in any order from a stream that only goes forward, through a temporary file."""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from ckptio._core.errors import StorageError
from ckptio._core.log import log
from ckptio._core.process import PerProcess, process_lock
from ckptio._core.sizes import MIB
from ckptio._storage.store import scatter
from ckptio._storage.workers import check_cancelled

STEP = 4 * MIB


class _Unpacked:
    """The first `length` bytes of the stream. Only the process that made it may extend it."""

    def __init__(self, open_stream: Callable[[], IO[bytes]], url: str) -> None:
        self._open_stream, self._url = open_stream, url
        self._stream: IO[bytes] | None = None
        self._lock = threading.Lock()
        self.length = 0
        log.info("unpacking %s to a temporary file", url)
        with self._on_disk():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot unpack {self._url} to a temporary file ({error}): set TMPDIR to a folder with room"
            ) from None

    def extend(self, end: int) -> None:
        while self.length < end:
            check_cancelled()
            with self._lock:  # one step at a time, so that a reader leaves as soon as its bytes are there
                if self.length < end and not self._append(min(STEP, end - self.length)):
                    return

    def _append(self, count: int) -> bool:
        # A stream that raises is in an unknown state, so it is put back only after a whole step.
        stream, self._stream = self._stream, None
        if stream is None:
            stream = self._open_stream()
            if self.length:
                stream.seek(self.length)
        left = data = memoryview(stream.read(count))
        with self._on_disk():
            self._file.seek(self.length)
            while left:
                left = left[self._file.write(left) :]
        self._stream = stream
        self.length += len(data)
        return bool(data)

    def read_into(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        """A mapping needs no file position, which threads and forked children would have to share."""
        skip = offset % mmap.ALLOCATIONGRANULARITY
        with (
            mmap.mmap(
                self._file.fileno(), skip + length, access=mmap.ACCESS_READ, offset=offset - skip
            ) as part,
            memoryview(part) as view,
        ):
            scatter(view[skip:], buffers)


class Spool:
    """The stream is read once, and only as far as it is wanted."""

    def __init__(self, open_stream: Callable[[], IO[bytes]], url: str) -> None:
        # A forked child finds its parent's copy here, and makes its own only to read beyond that.
        copies: list[_Unpacked] = []

        def new_copy() -> _Unpacked:
            copies.append(_Unpacked(open_stream, url))
            return copies[-1]

        self._copies, self._own, self._lock = copies, PerProcess(new_copy), process_lock()

    def _reach(self, end: int) -> _Unpacked:
        if copy := next((each for each in self._copies if each.length >= end), None):
            return copy
        with self._lock():
            copy = self._own()
        copy.extend(end)
        return copy

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """The number of bytes read, which is less than was asked for only at the end of the stream."""
        end = offset + sum(map(len, buffers))
        copy = self._reach(end)
        left = length = max(0, min(end, copy.length) - offset)
        fitting = []
        for buffer in buffers:
            fitting.append(buffer[:left])
            left -= len(fitting[-1])
        if length:
            copy.read_into(offset, fitting, length)
        return length
