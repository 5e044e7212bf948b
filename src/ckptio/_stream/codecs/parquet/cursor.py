"""Checked forward reads of bytes in memory or of a range of a file."""

from ckptio._model.blobs import Source
from ckptio._model.errors import FormatError


def damaged(cause: str) -> FormatError:
    return FormatError(f"the Parquet file is damaged: {cause}. Download or write it again")


class Cursor:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self._at = memoryview(data), 0
        self._source: Source | None = None
        self._end = self._unfetched = self._ahead = 0

    @classmethod
    def over(cls, source: Source, offset: int, length: int, ahead: int) -> "Cursor":
        """Each request also fetches the `ahead` bytes that follow."""
        cursor = cls(b"")
        cursor._source, cursor._end, cursor._unfetched, cursor._ahead = source, offset + length, length, ahead
        return cursor

    @property
    def left(self) -> int:
        return len(self._data) - self._at + self._unfetched

    def _check(self, count: int) -> None:
        if not 0 <= count <= self.left:
            raise damaged("a length runs past the end of its page, column or footer")

    def _hold(self, count: int) -> None:
        self._check(count)
        assert self._source is not None
        from pyarrow import allocate_buffer

        held = self._data[self._at :]
        more = min(count - len(held) + self._ahead, self._unfetched)
        data = memoryview(allocate_buffer(len(held) + more)).cast("B")
        data[: len(held)] = held
        self._source.read_into(self._end - self._unfetched, [data[len(held) :]])
        self._data, self._at = data, 0
        self._unfetched -= more

    def skip(self, count: int) -> None:
        self._check(count)
        held = min(count, len(self._data) - self._at)
        self._at += held
        self._unfetched -= count - held

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self._data) - self._at:
            self._hold(count)
        self._at += count
        return self._data[self._at - count : self._at]

    def byte(self) -> int:
        if self._at == len(self._data):
            self._hold(1)
        self._at += 1
        return self._data[self._at - 1]

    def unsigned(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def varint(self) -> int:
        value = shift = 0
        while (byte := self.byte()) > 127:
            value |= (byte & 127) << shift
            shift += 7
            if shift > 63:
                raise damaged("an integer has over 64 bits")
        return value | byte << shift

    def zigzag(self) -> int:
        value = self.varint()
        return (value >> 1) ^ -(value & 1)
