"""Reading on through a header whose length is unknown until all of it has been parsed."""

import struct
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError
from ckptio._core.limits import Limits
from ckptio._core.prefetch import Prefetched
from ckptio._core.sizes import KIB

_LEAST_READ_AHEAD = 4 * KIB


class HeaderCursor:
    """A position in a file, which may go up to `stop`. It fetches more of the file as parsing needs it."""

    _setting, _subject = "max_header_bytes", "the size of the header"
    _byte_order = "<"
    # Each request multiplies the bytes at hand by this, so that a long header takes few requests.
    _growth = 4

    def __init__(self, source: Source, limits: Limits, position: int = 0, stop: int | None = None) -> None:
        self.position = position
        self._file, self._limits = Prefetched(source), limits
        self._stop = source.size if stop is None else stop
        self._data, self._data_start = self._file.window, 0
        self._header_start = position

    def start_header(self) -> None:
        """Begin another header here. The limit counts from here on, and earlier bytes may be dropped."""
        self._header_start = self.position

    def require(self, length: int, likely: int = 0) -> None:
        """Have the next `length` bytes at hand. If that takes a request, ask for at least `likely`."""
        start, end = self._header_start, self.position + length
        if end <= self._data_start + len(self._data):
            return
        if end > self._stop:
            raise FormatError(
                f"the file is cut short or damaged: its header needs at least {end:,} bytes "
                f"but ends at {self._stop:,}. Download or copy it again"
            )
        self._limits.check(self._setting, end - start, self._subject)
        held = max(0, self._data_start + len(self._data) - start)
        wanted = max(end + _LEAST_READ_AHEAD, self.position + likely, start + self._growth * held)
        self._file.slide(start, min(wanted, self._stop, start + getattr(self._limits, self._setting)))
        self._data, self._data_start = self._file.window, start

    def take(self, length: int) -> bytes:
        self.require(length)
        at = self.position - self._data_start
        self.position += length
        return self._data[at : at + length]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        layout = self._byte_order + codes
        length = struct.calcsize(layout)
        self.require(length)
        self.position += length
        return struct.unpack_from(layout, self._data, self.position - length - self._data_start)
