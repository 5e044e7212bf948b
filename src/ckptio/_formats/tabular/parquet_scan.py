"""Lists a Parquet file that another tool wrote, from the columns other than `data`."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ckptio._formats.tabular.assembly import COLUMNS, Assembly, null_in
from ckptio._formats.tabular.parquet_data import row_nodes
from ckptio._formats.tabular.parquet_footer import Group
from ckptio._model.blobs import Source
from ckptio._model.limits import Limits
from ckptio._model.nodes import Node
from ckptio._stream.codecs.parquet.cursor import Cursor, damaged
from ckptio._stream.codecs.parquet.pages import Column, PageHeader, read_column

_DESCRIBING = [name for name in COLUMNS if name != "data"]
_Entries = Iterator[tuple[int, int, Any]]


def scan(source: Source, groups: list[Group], limits: Limits) -> dict[str, Node]:
    limits.check("max_file_tensors", sum(group.rows for group in groups), "the number of rows")
    ranges = [group.chunks[name][1:] for group in groups for name in _DESCRIBING]
    what = "the size of the columns other than data"
    limits.check("max_header_bytes", sum(length for _, length in ranges), what)
    fetched, unpacked = iter(source.read_many(ranges)), 0

    def admit(page: PageHeader) -> None:
        nonlocal unpacked
        unpacked += page.size
        limits.check("max_header_bytes", unpacked, what)

    assembly = Assembly(limits)
    for group in groups:
        columns = []
        for name in _DESCRIBING:
            column = group.chunks[name].column
            entries = read_column(Cursor(next(fetched)), column, group.rows, limits, admit)
            columns.append(_shapes(entries, column, limits) if column.listed else _scalars(entries, name))
        rows = [assembly.row(*values) for values in islice(zip(*columns), group.rows)]
        if len(rows) < group.rows or any(next(values, None) is not None for values in columns):
            raise damaged("a column's length differs from its row group's")
        for row, node in zip(rows, row_nodes(source, group.chunks["data"], rows, limits)):
            assembly.place(row, node)
    return assembly.finish()


def _scalars(entries: _Entries, name: str) -> Iterator[Any]:
    for _, _, value in entries:
        if value is None:
            raise null_in(name)
        yield value


def _shapes(entries: _Entries, column: Column, limits: Limits) -> Iterator[list[int]]:
    shape: list[int] | None = None
    for repetition, definition, extent in entries:
        if not repetition or shape is None:
            if shape is not None:
                yield shape
            shape = []
            if definition == column.listed - 1:
                continue
        if extent is None:
            raise null_in("shape")
        shape.append(extent)
        limits.check("max_rank", len(shape), "the rank of a tensor")
    if shape is not None:
        yield shape
