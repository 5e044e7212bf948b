"""Checked forward reads of bytes in memory or of a range of a file."""

from collections.abc import Callable

from ckptio._model.blobs import Source
from ckptio._model.errors import FormatError
from ckptio._model.sizes import MIB


def damaged(cause: str) -> FormatError:
    return FormatError(f"the Parquet file is damaged: {cause}. Download or write it again")


class Cursor:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self._at = memoryview(data), 0
        self._unfetched = 0
        self._fetch: Callable[[int], bytes] = bytes

    @classmethod
    def over(cls, source: Source, offset: int, length: int) -> "Cursor":
        cursor = cls(b"")
        cursor._unfetched = length
        cursor._fetch = lambda count: source.read(offset + length - cursor._unfetched, count)
        return cursor

    @property
    def left(self) -> int:
        return len(self._data) - self._at + self._unfetched

    def _hold(self, count: int) -> None:
        if not 0 <= count <= self.left:
            raise damaged("a length runs past the end of its page, column or footer")
        held = self._data[self._at :]
        more = min(count - len(held) + 4 * MIB, self._unfetched)
        self._data, self._at = memoryview(bytes(held) + self._fetch(more)), 0
        self._unfetched -= more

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
