"""Walking a protobuf message in a file, without fetching the long values that the caller passes over.

The protobuf library parses a whole message in memory, and does not say where a value lies.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError
from ckptio._core.limits import Limits
from ckptio._core.prefetch import Prefetched
from ckptio._formats.base import cut_short
from ckptio._formats.tally import Tally

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_LONGEST_VARINT = 10


class Field(NamedTuple):
    """A field whose value is the bytes from `start` to `stop`."""

    number: int
    wire_type: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def damaged(position: int) -> FormatError:
    return FormatError(f"the protobuf is damaged near byte {position:,}. Download or copy the file again")


class Walker:
    """Reads fields through one window of the file, so it makes the fewest requests when it moves forward."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self._read, self._size = Prefetched(source).read_on, source.size
        self._items = Tally(limits, "max_array_items", "the number of fields in the protobuf")
        self._taken = Tally(limits, "max_header_bytes", "the size of the names and values in the header")

    def _varint(self, start: int, stop: int) -> tuple[int, int]:
        """The number at `start`, and where it ends."""
        value = 0
        for index, byte in enumerate(self._read(start, min(_LONGEST_VARINT, stop - start))):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, start + index + 1
        raise damaged(start)

    def fields(self, message: Field | None = None) -> Iterator[Field]:
        """The fields of a nested message, or of the whole file."""
        at, stop = (0, self._size) if message is None else (message.start, message.stop)
        if message is not None and message.wire_type != BYTES:
            raise damaged(at)
        while at < stop:
            self._items.add()
            tag, start = self._varint(at, stop)
            number, wire_type = divmod(tag, 8)
            if wire_type == VARINT:
                _, at = self._varint(start, stop)
            elif wire_type == BYTES:
                length, start = self._varint(start, stop)
                at = start + length
            elif wire_type in _FIXED_SIZES:
                at = start + _FIXED_SIZES[wire_type]
            else:
                raise damaged(start)
            if at > stop or not number:
                raise cut_short(at, stop) if message is None and number else damaged(start)
            yield Field(number, wire_type, start, at)

    def content(self, field: Field) -> bytes:
        self._taken.add(field.length)
        return self._read(field.start, field.length)

    def text(self, field: Field) -> str:
        return self.content(field).decode(errors="backslashreplace")

    def integers(self, field: Field) -> Iterator[int]:
        """The signed 64-bit values of a field, packed or not."""
        at = field.start
        while at < field.stop:
            self._items.add()
            value, at = self._varint(at, field.stop)
            yield value - (1 << 64) if value >> 63 else value

    def integer(self, field: Field) -> int:
        if field.wire_type != VARINT:
            raise damaged(field.start)
        return next(self.integers(field))
