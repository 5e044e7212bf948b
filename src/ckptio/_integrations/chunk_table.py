"""A model's chunks as a table made from headers. An engine picks rows of it, and only those are read."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ckptio._core.dtypes import as_dtype, in_numpy
from ckptio._core.errors import ArgumentError
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._ops import casting, layout
from ckptio._repo.model import Model
from ckptio._repo.prepare import prepare, stores_of
from ckptio._stream.chunks import described, last_column, values_schema
from ckptio._stream.schema import CHUNK_SCHEMA
from ckptio._stream.windows import Part, pack


def in_chunk_view(model: Model, values: Any) -> tuple[Model, pa.Schema]:
    """What the last column holds, and the schema: the tensors' bytes, or their numbers as `values`."""
    if values is None:
        return model, CHUNK_SCHEMA
    dtype = as_dtype(values)
    if not in_numpy(dtype) or dtype.kind not in ("int", "uint", "float"):
        raise ArgumentError(f"Arrow has no list of {dtype}: use values='float32'")
    plain = {name: casting.dequantized(name, node, dtype) for name, node in model.stored.items()}
    numbers = {name: casting.cast(name, node, dtype) for name, node in plain.items()}
    return model.with_tensors(numbers), values_schema(dtype)


def _own_node(part: Part) -> Node:
    pieces = list(layout.flat_pieces(part.node, part.start, part.stop)) or [part.node]
    return layout.concat([layout.reshape(p, (p.count,)) for p in pieces], 0) if pieces[1:] else pieces[0]


@dataclass(frozen=True)
class ChunkTable:
    """It holds nothing of the chunks that were left out, so a few rows of it pickle small."""

    described: pa.Table
    """Every column but the last, which would have to be read."""
    nodes: Sequence[Node]
    """What each row has in that last one."""
    schema: pa.Schema
    limits: Limits

    @classmethod
    def of(cls, model: Model, values: Any, size: int) -> "ChunkTable":
        model = model.decoded()
        source, schema = in_chunk_view(model, values)
        # A few bytes can describe a tensor with more chunks than any table could hold.
        most = model.limits.max_expanded_tensor_bytes
        prepare({name: node for name, node in source.stored.items() if node.nbytes > most}, model.limits)
        parts = [part for window in pack(source.stored.items(), max(size, 1)) for part in window.parts]
        table = pa.table(described(parts, model.stored), names=schema.names[:-1])
        return cls(table, list(map(_own_node, parts)), schema, model.limits)

    @property
    def payload(self) -> str:
        """The name of the column that has to be read."""
        return str(self.schema.names[-1])

    def __len__(self) -> int:
        return len(self.nodes)

    def take(self, rows: Sequence[int]) -> "ChunkTable":
        described = self.described.take(pa.array(rows, pa.int64()))
        return replace(self, described=described, nodes=[self.nodes[row] for row in rows])

    def by_label(self) -> dict[str, Node]:
        """Each row as a tensor of its own, with the name that an error would show."""
        names, offsets = (self.described[column].to_pylist() for column in ("name", "offset"))
        return {f"{name}[{offset}:]": node for name, offset, node in zip(names, offsets, self.nodes)}

    def read(self, size: int, memory: int) -> Iterator[pa.Table]:
        """The rows with all their columns, about `size` bytes at a time."""
        nodes, done = self.by_label(), 0
        size = max([size, *(node.nbytes for node in self.nodes)])
        # A stream cuts a tensor that has more than a quarter of its memory, and a row must stay whole.
        filled = Model(nodes, self.limits, stores_of(list(self.nodes))).stream(max(memory, 4 * size), size, 1)
        with closing(filled):
            for parts, buffer in filled:
                column = last_column(parts, buffer, self.schema[-1].type)
                yield self.described.slice(done, len(parts)).append_column(self.schema[-1], column)
                done += len(parts)
