"""Thrift's compact protocol, in which Parquet writes its footer and page headers."""

from typing import Annotated, Any, TypeVar

import msgspec

from ckptio._model.limits import Limits
from ckptio._stream.codecs.parquet.cursor import Cursor, damaged

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
# Parquet's own structures nest half as deep.
_MAX_DEPTH = 16


def read_struct(cursor: Cursor, kind: type[T], limits: Limits) -> T:
    """The next struct as a `kind`, whose fields are renamed to their Thrift ids."""
    try:
        return msgspec.convert(_Reader(cursor, limits).struct(0), kind, builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise damaged(f"its {kind.__name__} is not valid ({error})") from None


class _Reader:
    def __init__(self, cursor: Cursor, limits: Limits) -> None:
        self._cursor, self._limits, self._items = cursor, limits, 0

    def _count(self, items: int) -> int:
        self._items += items
        if self._items > self._limits.max_array_items:
            self._limits.check("max_array_items", self._items, "the number of items in a Parquet header")
        return items

    def struct(self, depth: int) -> dict[str, Any]:
        cursor, number = self._cursor, 0
        fields: dict[str, Any] = {}
        while head := cursor.byte():
            number = number + (head >> 4) if head >> 4 else cursor.zigzag()
            kind = head & 15
            if _I16 <= kind <= _I64:
                fields[str(number)] = cursor.zigzag()
            else:
                fields[str(number)] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind, depth)
            self._count(1)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        cursor = self._cursor
        if _I16 <= kind <= _I64:
            return cursor.zigzag()
        if kind == _BINARY:
            return bytes(cursor.take(cursor.varint()))
        if _TRUE <= kind <= _BYTE:
            return cursor.byte()
        if kind == _DOUBLE:
            return bytes(cursor.take(8))
        if depth > _MAX_DEPTH:
            raise damaged("a header is nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth + 1)
        if kind in (_LIST, _SET):
            head = cursor.byte()
            count = self._count(head >> 4 if head >> 4 < 15 else cursor.varint())
            return [self._value(head & 15, depth + 1) for _ in range(count)]
        if kind == _MAP:
            count = self._count(2 * cursor.varint())
            kinds = divmod(cursor.byte(), 16) if count else ()
            return [self._value(kinds[index % 2], depth + 1) for index in range(count)]
        raise damaged(f"a header has a field of unknown type {kind}")
