"""Thrift's compact protocol, in which Parquet writes its footer."""

from typing import Annotated, Any, TypeVar

import msgspec

from ckptio._core.limits import Limits
from ckptio._formats.tally import Tally
from ckptio._stream.codecs.arrow_io import damaged

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
# Parquet's own structures nest half as deep.
_MAX_DEPTH = 16


def read_struct(data: memoryview, kind: type[T], limits: Limits) -> T:
    """Parse a struct as a `kind`, whose fields are renamed to their Thrift ids."""
    try:
        return msgspec.convert(_ThriftReader(data, limits).struct(0), kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise damaged("Parquet file", f"its {kind.__name__} is not valid ({error})") from None


class _ThriftReader:
    def __init__(self, data: memoryview, limits: Limits) -> None:
        self._data, self._position = data, 0
        self._items = Tally(limits, "max_array_items", "the number of items in a Parquet header")

    def _take(self, length: int) -> memoryview:
        start, self._position = self._position, self._position + length
        if self._position > len(self._data):
            raise damaged("Parquet file", "a length runs past the end of the footer")
        return self._data[start : self._position]

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._take(1)[0]
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise damaged("Parquet file", "an integer has over 64 bits")

    def _zigzag(self) -> int:
        value = self._varint()
        return (value >> 1) ^ -(value & 1)

    def struct(self, depth: int) -> dict[str, Any]:
        number = 0
        fields: dict[str, Any] = {}
        while head := self._take(1)[0]:
            number = number + (head >> 4) if head >> 4 else self._zigzag()
            kind = head & 15
            if _I16 <= kind <= _I64:
                fields[str(number)] = self._zigzag()
            else:
                fields[str(number)] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind, depth)
            self._items.add()
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if _I16 <= kind <= _I64:
            return self._zigzag()
        if kind == _BINARY:
            return bytes(self._take(self._varint()))
        if _TRUE <= kind <= _BYTE:
            return self._take(1)[0]
        if kind == _DOUBLE:
            return bytes(self._take(8))
        if depth > _MAX_DEPTH:
            raise damaged("Parquet file", "a header is nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth + 1)
        if kind in (_LIST, _SET):
            head = self._take(1)[0]
            self._items.add(count := head >> 4 if head >> 4 < 15 else self._varint())
            return [self._value(head & 15, depth + 1) for _ in range(count)]
        if kind == _MAP:
            self._items.add(count := 2 * self._varint())
            kinds = divmod(self._take(1)[0], 16) if count else ()
            return [self._value(kinds[index % 2], depth + 1) for index in range(count)]
        raise damaged("Parquet file", f"a header has a field of unknown type {kind}")
