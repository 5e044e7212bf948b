"""Writing a conversion whose data comes from the caller, as an Arrow stream of chunks."""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ckptio._convert import safety
from ckptio._convert.origins import inputs_in
from ckptio._convert.planner import lay_out
from ckptio._convert.run import run_here
from ckptio._convert.target import target_of
from ckptio._core.blobs import Memory
from ckptio._core.dtypes import DType, as_dtype, unit_dtype
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.limits import DEFAULT_LIMITS, Limits
from ckptio._core.nodes import Map, Node, Ref, Stored
from ckptio._core.notes import Note, in_order
from ckptio._core.options import Options
from ckptio._core.progress import Progress
from ckptio._edits.dequantize import dense
from ckptio._formats.base import Entry, Metadata, Piece, checked_size
from ckptio._formats.registry import writer_for
from ckptio._ops import kernels
from ckptio._ops.table import can_cast
from ckptio._ops.units import Array
from ckptio._records.report import Report
from ckptio._repo.metadata import without_hashes
from ckptio._repo.model import Model
from ckptio._storage.urls import Url
from ckptio._stream.budget import WINDOW_BYTES, Writing
from ckptio._stream.chunks import Chunk
from ckptio._stream.schema import CHUNK_SCHEMA
from ckptio._stream.spoiled import Effects


def _entries(catalog: Any) -> Iterator[tuple[Any, ...]]:
    table = pa.table(catalog)
    if missing := sorted({"name", "dtype", "shape"}.difference(table.column_names)):
        raise PlanError(f"the catalog lacks the columns {quote_list(missing)}")
    if any(table[column].null_count for column in ("name", "dtype", "shape")):
        raise PlanError("the catalog has nulls in its names, dtypes or shapes")
    return zip(*(table[column].to_pylist() for column in ("name", "dtype", "shape")))


def _placeholders(entries: Iterable[tuple[Any, ...]], limits: Limits) -> dict[str, Node]:
    """Nodes that only describe, and of which no two are tied."""
    nothing = Memory(b"", portable=False)
    nodes: dict[str, Node] = {}
    for name, dtype, shape in entries:
        if name in nodes:
            raise PlanError(f"the catalog lists {quote(name)} twice")
        nodes[name] = node = Stored(as_dtype(dtype), tuple(shape), nothing, len(nodes))
        checked_size(name, node.dtype, node.shape, limits)
    return nodes


def _numbers(column: pa.Array) -> Iterator[Array]:
    """Each row of the `values` column, in a type that numpy has."""
    kind = column.type
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)):
        raise PlanError(f"a batch's values are {kind}, and must be lists of numbers")
    for row in column:
        values = row.values.cast(pa.float64()) if pa.types.is_decimal(kind.value_type) else row.values
        if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
            raise PlanError(f"a batch's values are {kind}, and must be lists of numbers")
        if values.null_count:
            raise PlanError("a batch has nulls among its values, which a tensor cannot hold")
        yield values.to_numpy()


def _rows_of(batch: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    """Each ends in the bytes of the column `data`, or in the array of `values`."""
    present, described = batch.schema.names, [field for field in CHUNK_SCHEMA if field.name != "data"]
    if "data" in present and "values" in present:
        raise PlanError(
            "the batches have both 'data' and 'values': leave out the one that is not to be written"
        )
    names = [*(field.name for field in described), "values" if "values" in present else "data"]
    if missing := sorted(set(names).difference(present)):
        raise PlanError(f"the batches are not in the chunk view: they lack the columns {quote_list(missing)}")
    if any(batch[column].null_count for column in names):
        raise PlanError("a batch has nulls, which the chunk view does not allow")
    try:
        columns = [batch[field.name].cast(field.type).to_pylist() for field in described]
        if "values" in present:
            return zip(*columns, _numbers(batch["values"]))
        data = batch["data"].cast(CHUNK_SCHEMA.field("data").type)
    except pa.ArrowException as error:
        raise PlanError(f"a batch's columns do not have the types of the chunk view: {error}") from None
    return zip(*columns, (memoryview(value.as_buffer()) for value in data))


def _rows(batches: Any) -> Iterator[tuple[Any, ...]]:
    if hasattr(batches, "__arrow_c_stream__") and not isinstance(batches, pa.RecordBatchReader):
        batches = pa.RecordBatchReader.from_stream(batches)
    for item in batches:
        if isinstance(item, Chunk):
            yield item.name, item.dtype, item.shape, item.offset, item.count, memoryview(item.data)
            continue
        for batch in [item] if isinstance(item, pa.RecordBatch) else pa.table(item).to_batches():
            yield from _rows_of(batch)


def _encoded(name: str, values: Array, dtype: DType, effects: Effects) -> memoryview:
    """The bytes of these values as `dtype`. Floats are rounded as in a cast, and integers must be exact."""
    source = as_dtype(values.dtype)
    if not can_cast(source, dtype):
        raise PlanError(
            f"tensor {quote(name)} is {dtype}, which cannot be written from values: give its data"
        )
    units, out = values.view(unit_dtype(source)), np.empty(len(values), unit_dtype(dtype))
    step = Map(dtype, values.shape, "cast", (Ref(source, values.shape, 0),))
    with np.errstate(all="ignore"):
        effect = kernels.cast(step, out, units)
    if dtype.kind in ("float", "complex"):
        effects.add(name, step, effect)
        return out.view(np.uint8).data
    # Beyond its mantissa, a float has lost some of the integer that it was made from.
    is_rounded = source.kind == "float" and (abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any()
    if is_rounded or not np.array_equal(out.view(str(dtype)), values):
        raise PlanError(
            f"tensor {quote(name)} is {dtype}, and its {source} values are not exactly such numbers: compute "
            "only on the rows whose dtype is a float, or ask for values='float64'"
        )
    return out.view(np.uint8).data


def _copies(entry: Entry, start: int, total: int, read: Callable[[int], bytes]) -> Iterator[Piece]:
    """`total` elements from `start` on, a window at a time."""
    dtype = entry.node.dtype
    step = WINDOW_BYTES // dtype.unit_bytes * dtype.block
    for done in range(0, max(total, 1), step):
        count = min(step, total - done)
        yield Piece(entry, start + done, count, memoryview(read(dtype.nbytes((count,)))))


class _Feed:
    """Checks each chunk against the catalog, and hands it to the shard that wants it."""

    def __init__(self, batches: Any, nodes: Mapping[str, Node], memory: int, options: Options) -> None:
        self._rows, self._memory, self._options = _rows(batches), memory, options
        self.notes: list[Note] = []
        """The doubts that the values gave, and that were allowed."""
        self._expected = iter(nodes.items())
        self._left = len(nodes)

    def _next_tensor(self) -> Iterator[Piece]:
        name, node = next(self._expected)
        entry, done, effects = Entry(name, node), 0, Effects()
        for got, dtype, shape, offset, count, data in self._rows:
            if (got, offset) != (name, done):
                raise PlanError(
                    f"expected the chunk of {quote(name)} at offset {done:,}, and got that of {quote(got)} "
                    f"at {offset:,}: chunks must come once each, in the order of the catalog (`ckpt.table()`)"
                )
            # Beside numbers, the dtype tells only what they were read from.
            if tuple(shape) != node.shape or (isinstance(data, memoryview) and dtype != node.dtype):
                raise PlanError(
                    f"a chunk of {quote(name)} is {dtype} {shape}, "
                    f"and the catalog says {node.dtype} {list(node.shape)}"
                )
            data = data if isinstance(data, memoryview) else _encoded(name, data, node.dtype, effects)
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
        self._options.refuse_doubts(doubts := list(effects.spoiled().notes()))
        self.notes += doubts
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


def _described(model: Model, format: str, metadata: Metadata | None) -> Model:
    """The dense model, or the stored one if the user asked for that, with metadata that is true of it."""
    model = dense(model)
    own = without_hashes(model.metadata, model.metadata)
    if any(type(node) is Map for node in model.stored.values()):
        own = writer_for(format).describe(own, list(model.stored.values()))
    return replace(model, metadata=own if metadata is None else metadata)


def write(
    batches: Any, dest: Url, catalog: Any, metadata: Metadata | None, options: Options, progress: Progress
) -> Report:
    """Plan from the catalog, a model or a table. The data comes from the batches, which may read it."""
    target = target_of(dest, options)
    if isinstance(catalog, Model):
        model = _described(replace(catalog, limits=options.limits or catalog.limits), target.format, metadata)
        fed = _placeholders(((name, n.dtype, n.shape) for name, n in model.stored.items()), model.limits)
    else:
        fed = _placeholders(_entries(catalog), limits := options.limits or DEFAULT_LIMITS)
        model = Model(fed, limits, [], metadata=Metadata() if metadata is None else metadata)
    protected = safety.source_locations(list(model.stored.values()))
    spared = () if target.is_file else inputs_in(target.folder, model.inputs)
    options = replace(options, server_copy=False)
    planned = lay_out(model, target, options, protected=protected, spared=spared, fed=fed)
    budget = Writing.of(options.memory, remote=target.folder.store.remote)
    feed = _Feed(batches, fed, budget.reordering, options)
    report = run_here(planned, progress, lambda task: partial(feed.supply, task.entries))
    return replace(report, notes=in_order([*report.notes, *feed.notes]))
