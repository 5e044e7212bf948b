"""Reads in any order from a stream that only goes forward, through a temporary file."""

import threading
from collections.abc import Callable, Sequence
from typing import IO

from ckptio._core.log import log
from ckptio._core.process import PerProcess, process_lock
from ckptio._core.sizes import MIB
from ckptio._storage.temporary import TemporaryCopy
from ckptio._storage.workers import check_cancelled

STEP = 4 * MIB


class _Unpacked(TemporaryCopy):
    """The first `size` bytes of the stream. Only the process that made it may extend it."""

    def __init__(self, open_stream: Callable[[], IO[bytes]], url: str) -> None:
        log.info("unpacking %s to a temporary file", url)
        super().__init__(url)
        self._open_stream, self._lock = open_stream, threading.Lock()
        self._stream: IO[bytes] | None = None

    def extend(self, end: int) -> None:
        while self.size < end:
            check_cancelled()
            with self._lock:  # one step at a time, so that a reader leaves as soon as its bytes are there
                if self.size < end and not self._unpack(min(STEP, end - self.size)):
                    return

    def _unpack(self, count: int) -> bool:
        # A stream that raises is in an unknown state, so it is put back only after a whole step.
        stream, self._stream = self._stream, None
        if stream is None:
            stream = self._open_stream()
            if self.size:
                stream.seek(self.size)
        self.append(data := memoryview(stream.read(count)))
        self._stream = stream
        return bool(data)


class Spool:
    """Gives any range of a stream, which it reads once, and only as far as it is wanted."""

    def __init__(self, open_stream: Callable[[], IO[bytes]], url: str) -> None:
        # A forked child finds its parent's copy here, and makes its own only to read beyond that.
        copies: list[_Unpacked] = []

        def new_copy() -> _Unpacked:
            copies.append(_Unpacked(open_stream, url))
            return copies[-1]

        self._copies, self._own, self._lock = copies, PerProcess(new_copy), process_lock()

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Fill `buffers`, and return how many bytes that took: fewer only at the end of the stream."""
        end = offset + sum(map(len, buffers))
        if not (copy := next((each for each in self._copies if each.size >= end), None)):
            with self._lock():
                copy = self._own()
            copy.extend(end)
        if length := max(0, min(end, copy.size) - offset):
            copy.read_into(offset, buffers, length)
        return length
