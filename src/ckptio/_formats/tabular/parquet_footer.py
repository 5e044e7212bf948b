"""Finds the chunk schema's columns in a Parquet footer."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, field

from ckptio._formats.tabular.assembly import COLUMNS, require_columns, wrong_column
from ckptio._formats.tabular.footer import OUR_KEYS, Tail
from ckptio._model.errors import UnsupportedError
from ckptio._model.limits import Limits
from ckptio._stream.codecs.parquet.cursor import Cursor, damaged
from ckptio._stream.codecs.parquet.pages import Column
from ckptio._stream.codecs.parquet.thrift import Count, read_struct

_CODECS = {0: "", 1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
# Physical type -> `Column.width`.
_WIDTHS: dict[int | None, int] = {1: 4, 2: 8, 6: 0}
_REQUIRED, _REPEATED = 0, 2


class _SchemaElement(Struct):
    name: bytes = field(name="4")
    type: int | None = field(name="1", default=None)
    repetition: int = field(name="3", default=_REQUIRED)
    children: Count = field(name="5", default=0)
    decimal_scale: int = field(name="7", default=0)


class _ColumnMetaData(Struct):
    codec: int = field(name="4")
    length: Count = field(name="7")
    data_offset: Count = field(name="9")
    dictionary_offset: int = field(name="11", default=0)


class _ColumnChunk(Struct):
    file: bytes = field(name="1", default=b"")
    metadata: _ColumnMetaData | None = field(name="3", default=None)


class _RowGroup(Struct):
    columns: list[_ColumnChunk] = field(name="1")
    rows: Count = field(name="3")


class _KeyValue(Struct):
    key: bytes = field(name="1")
    value: bytes = field(name="2", default=b"")


class FileMetaData(Struct):
    schema: list[_SchemaElement] = field(name="2")
    rows: Count = field(name="3")
    groups: list[_RowGroup] = field(name="4")
    keys: list[_KeyValue] = field(name="5", default_factory=list)


class Chunk(NamedTuple):
    """One column of one row group."""

    column: Column
    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class Group(NamedTuple):
    rows: int
    chunks: dict[str, Chunk]


class _Leaf(NamedTuple):
    element: _SchemaElement
    defined: int
    lists: tuple[int, ...]
    """The definition level of each repeated field above it."""


class ParquetFooter:
    def __init__(self, tail: Tail, limits: Limits) -> None:
        parsed = read_struct(Cursor(tail.footer), FileMetaData, limits)
        if parsed.rows != sum(group.rows for group in parsed.groups):
            raise damaged("its row groups do not add up to its row count")
        self.keys = {each.key: each.value for each in parsed.keys if each.key in OUR_KEYS}
        columns = _columns(parsed.schema, limits)
        self.groups = [
            Group(group.rows, {name: _chunk(group, *found, tail.body_end) for name, found in columns.items()})
            for group in parsed.groups
            if group.rows
        ]


def _next_element(elements: Iterator[_SchemaElement]) -> _SchemaElement:
    element = next(elements, None)
    if element is None:
        raise damaged("its schema ends early")
    return element


def _leaves(top: _SchemaElement, elements: Iterator[_SchemaElement], limits: Limits) -> Iterator[_Leaf]:
    """The leaves of one column, which takes its descendants from the flattened schema."""
    parents: list[tuple[_Leaf, Iterator[int]]] = []
    above, element = _Leaf(top, 0, ()), top
    while True:
        defined = above.defined + (element.repetition != _REQUIRED)
        node = _Leaf(element, defined, above.lists + (defined,) * (element.repetition == _REPEATED))
        if element.children:
            parents.append((node, iter(range(element.children))))
            limits.check("max_depth", len(parents), "the nesting of the schema")
        else:
            yield node
        while parents and next(parents[-1][1], None) is None:
            parents.pop()
        if not parents:
            return
        above, element = parents[-1][0], _next_element(elements)


def _columns(schema: list[_SchemaElement], limits: Limits) -> dict[str, tuple[int, Column]]:
    """For each of our columns, its index among the file's leaves and how its values are stored."""
    elements, index = iter(schema), 0
    found: dict[str, list[tuple[int, _Leaf]]] = {}
    for _ in range(_next_element(elements).children):
        top = _next_element(elements)
        for leaf in _leaves(top, elements, limits):
            if (name := top.name.decode(errors="replace")) in COLUMNS:
                found.setdefault(name, []).append((index, leaf))
            index += 1
    require_columns(found)
    columns = {}
    for name, [(index, leaf), *others] in found.items():
        width = _WIDTHS.get(leaf.element.type)
        if (
            others
            or width is None
            or leaf.element.decimal_scale
            or bool(width) != COLUMNS[name].endswith("integers")
            or len(leaf.lists) != (name == "shape")
        ):
            raise wrong_column(name)
        columns[name] = index, Column("", width, leaf.defined, *leaf.lists)
    return columns


def _chunk(group: _RowGroup, index: int, column: Column, body_end: int) -> Chunk:
    if index >= len(group.columns):
        raise damaged("a row group lacks a column")
    metadata = group.columns[index].metadata
    if metadata is None or group.columns[index].file:
        raise UnsupportedError("a column is encrypted or lies in another file. Rewrite it as one plain file")
    if metadata.codec not in _CODECS:
        raise UnsupportedError(
            f"a column has Parquet codec {metadata.codec}, which ckptio does not read. "
            "Rewrite the file with zstd or snappy"
        )
    start = metadata.data_offset
    if 0 < metadata.dictionary_offset < start:
        start = metadata.dictionary_offset
    if start + metadata.length > body_end:
        raise damaged("a column lies outside the file")
    return Chunk(column._replace(codec=_CODECS[metadata.codec]), start, metadata.length)
