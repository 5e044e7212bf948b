"""Nodes for the `data` column of a Parquet file that another tool wrote.

A column is decoded forward only, and tools put a whole model in one row group. So the pages of a large column
are found on first use, and each becomes a blob of its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from weakref import WeakKeyDictionary

from ckptio._formats.tabular.chunking import Row
from ckptio._formats.tabular.parquet_footer import Chunk
from ckptio._model.blobs import Arguments, Blob, Source
from ckptio._model.limits import Limits
from ckptio._model.nodes import Deferred, Node, Stored
from ckptio._model.sizes import KIB, MIB
from ckptio._stream.codecs.parquet.cursor import Cursor, damaged
from ckptio._stream.codecs.parquet.pages import Column, Run, independent_runs
from ckptio._stream.codecs.tabular import parquet_blob

_LARGE_COLUMN = 16 * MIB
# Finding a page costs a request, which for smaller pages takes longer than reading them.
_LARGE_ROW = MIB

# Each walked column, by its offset and length.
_walked: WeakKeyDictionary[Source, dict[tuple[int, int], list[Run]]] = WeakKeyDictionary()


def row_nodes(source: Source, chunk: Chunk, rows: list[Row], limits: Limits) -> list[Stored | Deferred]:
    """A flat node for each row of a row group."""
    lengths = [row.nbytes for row in rows]
    if max(lengths) >> 31:
        raise damaged("a row's count calls for more bytes than a Parquet value can have")
    if chunk.length > max(_LARGE_COLUMN, _LARGE_ROW * len(rows)):
        column = (
            chunk.offset,
            chunk.length,
            chunk.column.codec,
            chunk.column.defined,
            ",".join(map(str, lengths)),
        )
        return [
            Deferred(row.dtype, (row.length,), "parquet", source, (index, *column))
            for index, row in enumerate(rows)
        ]
    places = _places(source, chunk.column, [Run(chunk.offset, chunk.length, len(rows))], lengths, limits)
    return [Stored(row.dtype, (row.length,), *place) for row, place in zip(rows, places)]


def locate(nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
    columns: defaultdict[Arguments, list[Deferred]] = defaultdict(list)
    for node in nodes:
        columns[node.args[1:]].append(node)
    located: dict[Deferred, Node] = {}
    for (offset, length, codec, defined, text), members in columns.items():
        source, lengths = members[0].source, list(map(int, str(text).split(",")))
        runs = _runs(source, int(offset), int(length), limits)
        if sum(run.entries for run in runs) != len(lengths):
            raise damaged("a column's length differs from its row group's")
        places = list(_places(source, Column(str(codec), 0, int(defined)), runs, lengths, limits))
        located |= {node: Stored(node.dtype, node.shape, *places[int(node.args[0])]) for node in members}
    return [located[node] for node in nodes]


def _runs(source: Source, offset: int, length: int, limits: Limits) -> list[Run]:
    walked = _walked.setdefault(source, {})
    if (offset, length) not in walked:
        walked[offset, length] = independent_runs(
            Cursor.over(source, offset, length, 16 * KIB), offset, limits
        )
    return walked[offset, length]


def _places(
    source: Source, column: Column, runs: list[Run], lengths: list[int], limits: Limits
) -> Iterator[tuple[Blob, int]]:
    """Each row's blob, and where its bytes start in that."""
    remaining = iter(lengths)
    for run in runs:
        sizes = list(islice(remaining, run.entries))
        blob, start = parquet_blob(source, run, column, sizes, limits), 0
        for size in sizes:
            yield blob, start
            start += size
