"""Walking a protobuf message in a file, without fetching the long values that the caller passes over.

The protobuf library parses a whole message in memory, and does not say where a value lies.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from ckptio._core.blobs import Encoded, Memory, Source
from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError
from ckptio._core.limits import Limits
from ckptio._core.nodes import Stored
from ckptio._core.prefetch import Prefetched
from ckptio._formats.base import cut_short
from ckptio._formats.tally import Tally

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
LONGEST_VARINT = 10


class Field(NamedTuple):
    """A field whose value is the bytes from `start` to `stop`."""

    number: int
    wire_type: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def damaged(position: int | None = None) -> FormatError:
    where = "" if position is None else f" near byte {position:,}"
    return FormatError(f"the protobuf is damaged{where}. Download or copy the file again")


def wrong_size(size: int, held: int) -> FormatError:
    return FormatError(f"its shape needs {size:,} bytes, but the model gives it {held:,}")


def varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at that place, and where it ends. It raises `IndexError` if it does not end."""
    if (byte := data[at]) < 0x80:
        return byte, at + 1
    value, shift = byte & 0x7F, 7
    while (byte := data[at := at + 1]) >= 0x80:
        value |= (byte & 0x7F) << shift
        if (shift := shift + 7) >= 7 * LONGEST_VARINT:
            raise IndexError
    return value | byte << shift, at + 1


def varints(data: bytes, at: int, count: int) -> tuple[list[int], int]:
    """That many numbers in a row, and where the last ends. It raises as `varint` does."""
    values = []
    for _ in range(count):
        value, at = varint(data, at)
        values.append(value)
    return values, at


def _field(data: bytes, at: int) -> tuple[int, int, int, int, int]:
    """A field's number and wire type, where its value starts and stops, and the value if it is a number."""
    tag, start = (data[at], at + 1) if data[at] < 0x80 else varint(data, at)
    wire_type = tag & 7
    if wire_type == VARINT:
        value, stop = varint(data, start)
    elif wire_type == BYTES:
        value, start = varint(data, start)
        stop = start + value
    else:
        stop = start + _FIXED_SIZES[wire_type]
        value = int.from_bytes(data[start:stop], "little")
    if tag < 8:
        raise IndexError
    return tag >> 3, wire_type, start, stop, value


def parse(message: bytes) -> tuple[dict[int, int], dict[int, list[bytes]]]:
    """The fields of a message that is at hand: the last of each number, unsigned, and all the others."""
    numbers: dict[int, int] = {}
    parts: dict[int, list[bytes]] = {}
    at, stop = 0, len(message)
    try:
        while at < stop:
            number, wire_type, start, at, value = _field(message, at)
            if wire_type == BYTES:
                parts.setdefault(number, []).append(message[start:at])
            else:
                numbers[number] = value
    except LookupError:
        raise damaged() from None
    if at > stop:
        raise damaged()
    return numbers, parts


class Walker:
    """Reads fields through one window of the file, so it makes the fewest requests when it moves forward."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self.read, self._source = Prefetched(source).read_on, source
        self._items = Tally(limits, "max_array_items", "the number of fields in the protobuf")
        self._taken = Tally(limits, "max_header_bytes", "the size of the names and values in the header")

    def fields(self, message: Field | None = None) -> Iterator[Field]:
        """The fields of a nested message, or of the whole file."""
        at, stop = (0, self._source.size) if message is None else (message.start, message.stop)
        if message is not None and message.wire_type != BYTES:
            raise damaged(at)
        while at < stop:
            self._items.add()
            try:
                number, wire_type, start, end, _ = _field(self.read(at, 2 * LONGEST_VARINT), 0)
            except LookupError:
                raise damaged(at) from None
            start, at = at + start, at + end
            if at > stop:
                raise cut_short(at, stop) if message is None else damaged(start)
            yield Field(number, wire_type, start, at)

    def within(self, message: Field, *numbers: int) -> Iterator[Field]:
        """Those of its fields that have one of these numbers."""
        return (each for each in self.fields(message) if each.number in numbers)

    def content(self, field: Field) -> bytes:
        self._taken.add(field.length)
        return self.read(field.start, field.length)

    def text(self, field: Field) -> str:
        return self.content(field).decode(errors="backslashreplace")

    def integers(self, field: Field) -> Iterator[int]:
        """The signed 64-bit values of a field, packed or not."""
        at = field.start
        while at < field.stop:
            self._items.add()
            try:
                value, length = varint(self.read(at, min(LONGEST_VARINT, field.stop - at)), 0)
            except IndexError:
                raise damaged(at) from None
            at += length
            yield value - (1 << 64) if value >> 63 else value

    def integer(self, field: Field) -> int:
        if field.wire_type != VARINT:
            raise damaged(field.start)
        return next(self.integers(field))

    def array(self, runs: Sequence[Field], dtype: DType, shape: Shape, *, is_varint: bool) -> Stored:
        """The tensor whose values are those of a repeated field, which stay in the file if they can."""
        size, held = prod(shape) // dtype.block * dtype.unit_bytes, sum(run.length for run in runs)
        is_varint = is_varint and size > 0
        # A varint takes at least a byte. Only decoding shows whether there are exactly enough.
        if held < size // dtype.unit_bytes if is_varint else held != size:
            raise wrong_size(size, held)
        if len(runs) == 1 and is_varint:
            blob = Encoded(self._source, runs[0].start, held, size, "varint", (dtype.unit_bytes,))
            return Stored(dtype, shape, blob, 0)
        if len(runs) == 1:
            return Stored(dtype, shape, self._source, runs[0].start)
        # Protobuf also allows each value a field of its own, although the usual writers pack them.
        data = b"".join(map(self.content, runs))
        if is_varint:
            from ckptio._stream.codecs.varints import decode_varints

            data = b"".join(decode_varints([data], (dtype.unit_bytes,), size))
        return Stored(dtype, shape, Memory(data), 0)
