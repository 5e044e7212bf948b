"""`Checkpoint.to_polars`: a source for Polars, which reads only the chunks that a query keeps."""

from collections.abc import Iterator
from typing import Any

from ckptio._integrations.chunk_table import ChunkTable
from ckptio._integrations.libraries import library


def lazy_frame(chunks: ChunkTable, size: int, memory: int) -> Any:
    pl = library("polars", "to_polars", "polars")

    def conditions(predicate: Any) -> Iterator[Any]:
        """The operands of its outermost `&`s, so that one on the data does not hold back one on the names."""
        pending = [] if predicate is None else [predicate]
        while pending:
            operands = (each := pending.pop()).meta.pop()
            if len(operands) == 2 and each.meta.eq(operands[1] & operands[0]):
                pending += operands
            else:
                yield each

    def scan(columns: list[str] | None, predicate: Any, most_rows: int | None, _: object) -> Iterator[Any]:
        # Polars leaves the whole predicate to its source. A limit applies before it.
        frame, late = pl.from_arrow(chunks.described.slice(0, most_rows)).with_row_index("row"), []
        for condition in conditions(predicate):
            if chunks.payload in condition.meta.root_names():
                late.append(condition)
            else:
                frame = frame.filter(condition)
        columns = chunks.schema.names if columns is None else columns
        if len(frame) and (late or chunks.payload in columns):
            for table in chunks.take(frame["row"].to_list()).read(size, memory):
                yield pl.from_arrow(table, rechunk=False).filter(*late or [True]).select(columns)
        else:
            yield frame.select(columns) if len(frame) else empty.select(columns)

    empty = pl.from_arrow(chunks.schema.empty_table())
    return pl.io.plugins.register_io_source(scan, schema=empty.schema)


def frames_in_order(query: Any) -> Iterator[Any]:
    """A few rows at a time, since each is a whole chunk. The query starts when the first is asked for."""
    yield from query.collect_batches(chunk_size=4, maintain_order=True)
