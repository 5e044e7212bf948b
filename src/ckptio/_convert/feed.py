"""Writing a conversion whose data comes from the caller, as an Arrow stream of chunks."""

import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from ckptio._convert import safety
from ckptio._convert.planner import lay_out
from ckptio._convert.run import run_here
from ckptio._convert.target import target_of
from ckptio._core.blobs import Memory
from ckptio._core.dtypes import as_dtype
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.options import Options
from ckptio._core.progress import Progress
from ckptio._formats.base import Entry, Piece, checked_size
from ckptio._records.report import Report
from ckptio._repo.model import Model
from ckptio._storage.urls import Url
from ckptio._stream.budget import WINDOW_BYTES, Writing
from ckptio._stream.chunks import Chunk
from ckptio._stream.schema import CHUNK_SCHEMA


def _placeholders(catalog: Any, limits: Limits) -> dict[str, Node]:
    """Nodes that only describe, and of which no two are tied."""
    table = pa.table(catalog)
    if missing := sorted({"name", "dtype", "shape"}.difference(table.column_names)):
        raise PlanError(f"the catalog lacks the columns {quote_list(missing)}")
    if any(table[column].null_count for column in ("name", "dtype", "shape")):
        raise PlanError("the catalog has nulls in its names, dtypes or shapes")
    nothing = Memory(b"", portable=False)
    nodes: dict[str, Node] = {}
    for name, dtype, shape in zip(*(table[column].to_pylist() for column in ("name", "dtype", "shape"))):
        if name in nodes:
            raise PlanError(f"the catalog lists {quote(name)} twice")
        nodes[name] = node = Stored(as_dtype(dtype), tuple(shape), nothing, len(nodes))
        checked_size(name, node.dtype, node.shape, limits)
    return nodes


def _rows(batches: Any) -> Iterator[tuple[Any, ...]]:
    if hasattr(batches, "__arrow_c_stream__") and not isinstance(batches, pa.RecordBatchReader):
        batches = pa.RecordBatchReader.from_stream(batches)
    for item in batches:
        if isinstance(item, Chunk):
            yield item.name, item.dtype, item.shape, item.offset, item.count, memoryview(item.data)
            continue
        for batch in [item] if isinstance(item, pa.RecordBatch) else pa.table(item).to_batches():
            if missing := sorted(set(CHUNK_SCHEMA.names).difference(batch.schema.names)):
                raise PlanError(
                    f"the batches are not in the chunk view: they lack the columns {quote_list(missing)}"
                )
            if any(batch[column].null_count for column in CHUNK_SCHEMA.names):
                raise PlanError("a batch has nulls, which the chunk view does not allow")
            try:
                *columns, data = (batch[field.name].cast(field.type) for field in CHUNK_SCHEMA)
            except pa.ArrowException as error:
                raise PlanError(
                    f"a batch's columns do not have the types of the chunk view: {error}"
                ) from None
            described = (column.to_pylist() for column in columns)
            yield from zip(*described, (memoryview(value.as_buffer()) for value in data))


def _copies(entry: Entry, start: int, total: int, read: Callable[[int], bytes]) -> Iterator[Piece]:
    """`total` elements from `start` on, a window at a time."""
    dtype = entry.node.dtype
    step = WINDOW_BYTES // dtype.unit_bytes * dtype.block
    for done in range(0, max(total, 1), step):
        count = min(step, total - done)
        yield Piece(entry, start + done, count, memoryview(read(dtype.nbytes((count,)))))


class _Feed:
    """Checks each chunk against the catalog, and hands it to the shard that wants it."""

    def __init__(self, batches: Any, nodes: Mapping[str, Node], memory: int) -> None:
        self._rows, self._memory = _rows(batches), memory
        self._expected = iter(nodes.items())
        self._left = len(nodes)

    def _next_tensor(self) -> Iterator[Piece]:
        name, node = next(self._expected)
        entry, done = Entry(name, node), 0
        for got, dtype, shape, offset, count, data in self._rows:
            if (got, offset) != (name, done):
                raise PlanError(
                    f"expected the chunk of {quote(name)} at offset {done:,}, and got that of {quote(got)} "
                    f"at {offset:,}: chunks must come once each, in the order of the catalog"
                )
            if (dtype, tuple(shape)) != (node.dtype, node.shape):
                raise PlanError(
                    f"a chunk of {quote(name)} is {dtype} {shape}, "
                    f"and the catalog says {node.dtype} {list(node.shape)}"
                )
            done += count
            if done > node.count or count % node.dtype.block or len(data) != node.dtype.nbytes((count,)):
                raise PlanError(
                    f"a chunk of {quote(name)} has {len(data):,} bytes and count {count:,}, which do not fit"
                )
            # An upload holds on to its pieces, and the caller may refill its buffer meanwhile.
            yield from _copies(entry, offset, count, pa.BufferReader(data).read)
            if done == node.count:
                break
        else:
            raise PlanError(f"the batches end before the chunk of {quote(name)} at offset {done:,}")
        self._left -= 1
        if not self._left and (extra := next(self._rows, None)):
            raise PlanError(f"a chunk of {quote(extra[0])} follows the catalog's last tensor")

    def supply(self, arriving: Sequence[Entry], wanted: Sequence[Entry]) -> Generator[Piece, None, None]:
        """A file may put a few tensors later than they arrive, to keep the others aligned; those wait."""
        arrivals, waiting = iter(arriving), {}
        with tempfile.SpooledTemporaryFile(self._memory) as spool:
            for entry in wanted:
                while entry.name not in waiting and (early := next(arrivals)).name != entry.name:
                    waiting[early.name] = spool.seek(0, 2)
                    for piece in self._next_tensor():
                        spool.write(piece.data)
                if entry.name not in waiting:
                    yield from self._next_tensor()
                    continue
                spool.seek(waiting[entry.name])
                yield from _copies(entry, 0, entry.node.count, spool.read)


def write(
    batches: Any, dest: Url, catalog: Any, source: Model, options: Options, progress: Progress
) -> Report:
    """Plan from the catalog and `source`'s metadata. The data comes from batches, which may read it."""
    limits, target = options.limits or Limits(), target_of(dest, options)
    model = Model(_placeholders(catalog, limits), limits, [], metadata=source.metadata)
    protected = safety.source_locations(list(source.stored.values()))
    options = replace(options, server_copy=False)
    planned = lay_out(model, target, options, protected=protected, keeps_order=True)
    budget = Writing.of(options.memory, remote=target.folder.store.remote)
    feed = _Feed(batches, model.stored, budget.reordering)
    return run_here(planned, progress, lambda task: partial(feed.supply, task.entries))
