"""Checked reads of FlatBuffers, in which Arrow writes its footer and batch headers."""

import struct
from collections.abc import Iterator
from typing import Any

from ckptio._core.errors import FormatError
from ckptio._stream.codecs import arrow_io


def damaged(cause: str) -> FormatError:
    return arrow_io.damaged("Arrow file", cause)


def _slice(data: memoryview, start: int, length: int) -> memoryview:
    if start < 0 or start + length > len(data):
        raise damaged("a header points outside itself")
    return data[start : start + length]


def _number(data: memoryview, position: int, code: str) -> int:
    number: int = struct.unpack("<" + code, _slice(data, position, struct.calcsize(code)))[0]
    return number


class Table:
    """The table that the offset at `pointer` leads to. Fields go by their index in the schema."""

    def __init__(self, data: memoryview, pointer: int = 0) -> None:
        self._data = data
        self._start = pointer + _number(data, pointer, "I")
        self._fields = self._start - _number(data, self._start, "i")

    def _position(self, index: int) -> int | None:
        entry = 4 + 2 * index
        if entry >= _number(self._data, self._fields, "H"):
            return None
        offset = _number(self._data, self._fields + entry, "H")
        return self._start + offset if offset else None

    def _vector(self, index: int, item_bytes: int) -> tuple[int, memoryview]:
        position = self._position(index)
        if position is None:
            return 0, self._data[:0]
        start = position + _number(self._data, position, "I") + 4
        return start, _slice(self._data, start, _number(self._data, start - 4, "I") * item_bytes)

    def number(self, index: int, code: str) -> int:
        position = self._position(index)
        return 0 if position is None else _number(self._data, position, code)

    def text(self, index: int) -> memoryview:
        return self._vector(index, 1)[1]

    def optional(self, index: int) -> "Table | None":
        position = self._position(index)
        return None if position is None else Table(self._data, position)

    def table(self, index: int) -> "Table":
        found = self.optional(index)
        if found is None:
            raise damaged("a header lacks a field")
        return found

    def tables(self, index: int) -> "Iterator[Table]":
        start, pointers = self._vector(index, 4)
        return (Table(self._data, start + offset) for offset in range(0, len(pointers), 4))

    def structs(self, index: int, codes: str) -> Iterator[tuple[Any, ...]]:
        layout = struct.Struct("<" + codes)
        return layout.iter_unpack(self._vector(index, layout.size)[1])
