"""The values of one column of one row group, a page at a time."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from msgspec import Struct, field

from ckptio._model.limits import Limits
from ckptio._stream.codecs.compression import decompress
from ckptio._stream.codecs.parquet import encodings
from ckptio._stream.codecs.parquet.cursor import Cursor, damaged
from ckptio._stream.codecs.parquet.thrift import Count, read_struct


class Column(NamedTuple):
    codec: str
    """Empty if the pages are not compressed."""
    width: int
    """Bytes in an integer, or 0 for byte strings."""
    defined: int
    """The definition level of a value that is present."""
    listed: int = 0
    """For a list, the definition level from which it has an item."""


class _DataHeader(Struct):
    count: Count = field(name="1")
    encoding: int = field(name="2")
    definition_encoding: int = field(name="3")
    repetition_encoding: int = field(name="4")


class _DataHeaderV2(Struct):
    count: Count = field(name="1")
    encoding: int = field(name="4")
    definition_bytes: Count = field(name="5")
    repetition_bytes: Count = field(name="6")
    compressed: bool = field(name="7", default=True)


class _DictionaryHeader(Struct):
    count: Count = field(name="1")


class PageHeader(Struct):
    size: Count = field(name="2")
    stored_size: Count = field(name="3")
    crc32: int | None = field(name="4", default=None)
    data: _DataHeader | None = field(name="5", default=None)
    dictionary: _DictionaryHeader | None = field(name="7", default=None)
    data_v2: _DataHeaderV2 | None = field(name="8", default=None)


class Run(NamedTuple):
    """Pages that can be decoded without the ones before them."""

    offset: int
    length: int
    entries: int


Admit = Callable[[PageHeader], None]
"""Sees each page's header before the page is read, and raises if it is too large."""


def _next_page(
    cursor: Cursor, limits: Limits
) -> tuple[PageHeader, _DictionaryHeader | _DataHeader | _DataHeaderV2]:
    page = read_struct(cursor, PageHeader, limits)
    header = page.dictionary or page.data or page.data_v2
    if header is None:
        raise damaged("a page holds neither values nor a dictionary")
    return page, header


def independent_runs(cursor: Cursor, offset: int, limits: Limits) -> list[Run]:
    """The column at `offset` cut into as many runs as it can be, from its page headers alone."""
    runs: list[Run] = []
    end, entries = offset + cursor.left, 0
    while cursor.left:
        start = end - cursor.left
        page, header = _next_page(cursor, limits)
        cursor.skip(page.stored_size)
        if isinstance(header, _DictionaryHeader) or not header.count:
            continue
        entries += header.count
        limits.check("max_file_tensors", entries, "the number of rows")
        if header.encoding in (encodings.PLAIN_DICTIONARY, encodings.RLE_DICTIONARY):
            runs = [Run(offset, end - cursor.left - offset, entries)]
        else:
            runs.append(Run(start, end - cursor.left - start, header.count))
    return runs


def read_column(
    cursor: Cursor, column: Column, rows: int, limits: Limits, admit: Admit
) -> Iterator[tuple[int, int, Any]]:
    """The repetition level, definition level and value of each entry. An absent value is None."""
    dictionary: Sequence[Any] = ()
    while cursor.left:
        page, header = _next_page(cursor, limits)
        if header is page.dictionary:
            limits.check("max_file_tensors", header.count, "a dictionary's length")
        elif header.count > rows and not column.listed:
            raise damaged("a page has more values than its row group has rows")
        admit(page)
        stored = cursor.take(page.stored_size)
        if page.crc32 is not None and zlib.crc32(stored) != page.crc32 % 2**32:
            raise damaged("a page fails its checksum")
        if isinstance(header, _DictionaryHeader):
            body = _body(column.codec, stored, page.size)
            dictionary = list(encodings.values(body, encodings.PLAIN, column.width, header.count, ()))
        else:
            yield from _entries(column, header, stored, page.size, dictionary)


def _body(codec: str, stored: memoryview, size: int) -> Cursor:
    return Cursor(decompress(codec, stored, size) if codec else stored)


def _entries(
    column: Column,
    header: _DataHeader | _DataHeaderV2,
    stored: memoryview,
    size: int,
    dictionary: Sequence[Any],
) -> Iterator[tuple[int, int, Any]]:
    if isinstance(header, _DataHeader):
        body = _body(column.codec, stored, size)
        repetitions = _prefixed_levels(body, header.repetition_encoding) if column.listed else b""
        definitions = _prefixed_levels(body, header.definition_encoding) if column.defined else b""
    else:
        # In version 2 the levels come first, and are never compressed.
        page = Cursor(stored)
        repetitions, definitions = page.take(header.repetition_bytes), page.take(header.definition_bytes)
        size -= len(repetitions) + len(definitions)
        body = _body(column.codec if header.compressed else "", page.take(page.left), size)
    values = encodings.values(body, header.encoding, column.width, header.count, dictionary)
    for repetition, definition in zip(
        _levels(repetitions, min(column.listed, 1), header.count),
        _levels(definitions, column.defined, header.count),
    ):
        yield repetition, definition, next(values, None) if definition == column.defined else None


def _prefixed_levels(body: Cursor, encoding: int) -> memoryview:
    if encoding != encodings.RLE:
        raise encodings.unknown_encoding(encoding)
    return body.take(body.unsigned(4))


def _levels(data: bytes | memoryview, highest: int, count: int) -> Iterator[int]:
    return encodings.hybrid(Cursor(data), highest.bit_length(), count) if highest else repeat(0, count)
