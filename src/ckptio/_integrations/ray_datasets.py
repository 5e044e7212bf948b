"""`Checkpoint.to_ray`: a source for Ray Data, whose workers do the reading; and a dataset's way back."""

import copy
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ckptio._core.sizes import MIB
from ckptio._integrations.chunk_table import ChunkTable
from ckptio._integrations.libraries import library
from ckptio._stream.windows import pack, together

ray_data = library("ray.data", "to_ray", "'ray[data]'")

_TASK_BYTES, _TASK_MEMORY = 32 * MIB, 512 * MIB


def _by_task(chunks: ChunkTable) -> list[ChunkTable]:
    """Runs of neighbouring rows. Those that would each take a pass over the same bytes stay together."""
    nodes = chunks.by_label()
    groups = together(pack(nodes.items(), 1, whole=True), nodes, _TASK_BYTES, _TASK_MEMORY // 4)
    ends = accumulate(sum(len(window.parts) for window in group) for group in groups)
    return [chunks.take(range(start, end)) for start, end in pairwise([0, *ends])]


def _blocks(chunks: ChunkTable, columns: list[str]) -> Iterator[pa.Table]:
    is_read = len(chunks) and chunks.payload in columns
    tables = chunks.read(_TASK_BYTES, _TASK_MEMORY) if is_read else [chunks.described]
    return (
        table.select(columns) if len(table) else chunks.schema.empty_table().select(columns)
        for table in tables
    )


class _CheckpointDatasource(ray_data.Datasource):  # type: ignore[misc, name-defined]
    def __init__(self, chunks: ChunkTable) -> None:
        super().__init__()
        self._chunks = chunks
        self._projection_map: dict[str, str] | None = None

    def get_name(self) -> str:
        return "Checkpoint"

    def supports_projection_pushdown(self) -> bool:
        return True

    def supports_predicate_pushdown(self) -> bool:
        return True

    def apply_predicate(self, predicate_expr: Any) -> Any:
        """Ray drops its own filter unless it gets this very source back, as it does for one on the data."""
        numbered = self._chunks.described.append_column("row", pa.array(range(len(self._chunks)), pa.int64()))
        with suppress(pa.ArrowException, ValueError, TypeError):
            rows = numbered.filter(predicate_expr.to_pyarrow())["row"].to_pylist()
            narrowed = copy.copy(self)
            narrowed._chunks = self._chunks.take(sorted(rows))
            return narrowed
        return self

    @property
    def _columns(self) -> list[str]:
        return list(self.get_projection_map() or self._chunks.schema.names)

    def _size(self, chunks: ChunkTable) -> int:
        data = sum(node.nbytes for node in chunks.nodes) if chunks.payload in self._columns else 0
        return int(chunks.described.nbytes) + data

    def estimate_inmemory_data_size(self) -> int:
        return self._size(self._chunks)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: object = None
    ) -> list[Any]:
        columns, tasks = self._columns, []
        schema = self._chunks.schema.empty_table().select(columns).schema
        for own in (self._chunks.payload in columns and _by_task(self._chunks)) or [self._chunks]:
            own = own.take(range(len(own))[:per_task_row_limit])
            about = ray_data.block.BlockMetadata(
                num_rows=len(own), size_bytes=self._size(own), input_files=None, exec_stats=None
            )
            tasks.append(ray_data.ReadTask(partial(_blocks, own, columns), about, schema=schema))
        return tasks


def dataset(chunks: ChunkTable) -> Any:
    # Left to itself, Ray cuts the blocks into hundreds, and then no longer fuses the read with a map.
    blocks = max(1, len(_by_task(chunks)))
    made = ray_data.read_datasource(_CheckpointDatasource(chunks), override_num_blocks=blocks)
    made.context.execution_options.preserve_order = True
    return made


def _as_lists(column: pa.ChunkedArray) -> Any:
    """A map in Ray's numpy format turns lists into tensors. Those of unequal lengths are structs."""
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    plain = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    return pc.struct_field(plain, "data") if pa.types.is_struct(plain.type) else plain


def batches_in_order(source: Any) -> Generator[pa.Table, None, None]:
    """A dataset's blocks. Without the option, they come as their tasks end."""
    options = source.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        for block in source.iter_batches(batch_format="pyarrow", batch_size=None):
            yield pa.table(list(map(_as_lists, block.columns)), names=block.column_names)
    finally:
        options.preserve_order = before
