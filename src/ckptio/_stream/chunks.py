"""The chunk view: as `Chunk` objects, and as Arrow record batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
import pyarrow as pa

from ckptio._core.dtypes import DType, Shape
from ckptio._core.nodes import Node
from ckptio._ops.units import Array
from ckptio._stream import arrays
from ckptio._stream.schema import CHUNK_SCHEMA
from ckptio._stream.windows import Part


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a tensor, as `Checkpoint.chunks` yields it and `ckptio.write` takes it.

    Args:
        name, dtype, shape: Those of the whole tensor.
        offset, count: Which of its elements these are, in row-major order.
        data: Their little-endian bytes.

    >>> chunk = next(ckptio.open("model").chunks())
    >>> chunk.name, chunk.offset, chunk.count
    ('embed.weight', 0, 12)
    """

    name: str
    dtype: DType
    shape: Shape
    offset: int
    count: int
    data: pa.Buffer = field(repr=False)

    def _own_shape(self) -> Shape:
        """The shape of this piece: whole rows if it has those, and otherwise flat."""
        row = prod(self.shape[1:])
        if self.count == prod(self.shape):
            return self.shape
        cuts_blocks = len(self.shape) > 1 and self.shape[-1] % self.dtype.block
        if self.offset % row or self.count % row or cuts_blocks:
            return (self.count,)
        return (self.count // row, *self.shape[1:])

    def to_numpy(self, *, raw: bool = False) -> Array:
        """A view of the data: (rows, *shape[1:]), or flat for a piece of one row. With `raw`, of its bits.

        >>> next(ckptio.open("model").chunks()).to_numpy().shape
        (4, 3)
        """
        if not raw:
            arrays.check_numpy(self.name, self.dtype)
        view = arrays.as_bits if raw else arrays.as_values
        return view(memoryview(self.data), self.dtype, self._own_shape())

    def to_arrow(self, *, raw: bool = False) -> pa.Tensor:
        """`to_numpy` as a `pyarrow.Tensor`. With `raw`, the bits as unsigned integers.

        >>> next(ckptio.open("model").chunks()).to_arrow().shape
        (4, 3)
        """
        if not raw:
            arrays.check_arrow(self.name, self.dtype)
        return arrays.as_arrow(self.to_numpy(raw=raw))


def as_chunks(parts: list[Part], buffer: memoryview) -> Iterator[Chunk]:
    data = pa.py_buffer(buffer)
    for part in parts:
        node = part.node
        block = node.dtype.block
        count = (part.stop - part.start) * block
        yield Chunk(part.name, node.dtype, node.shape, part.start * block, count, data[part.at : part.end])


def values_schema(dtype: DType) -> pa.Schema:
    column = pa.field("values", pa.large_list(pa.from_numpy_dtype(np.dtype(str(dtype)))))
    return CHUNK_SCHEMA.set(CHUNK_SCHEMA.get_field_index("data"), column)


def described(parts: Sequence[Part], stored: Mapping[str, Node]) -> list[pa.Array]:
    """Every column but the last. `stored` has the tensors as they were before any cast to values."""
    columns = [
        [part.name for part in parts],
        [stored[part.name].dtype for part in parts],
        [part.node.shape for part in parts],
        [part.start * part.node.dtype.block for part in parts],
        [(part.stop - part.start) * part.node.dtype.block for part in parts],
    ]
    return [pa.array(column, each.type) for column, each in zip(columns, CHUNK_SCHEMA)]


def last_column(parts: list[Part], buffer: memoryview, kind: pa.DataType) -> pa.Array:
    """The bytes or the numbers of `parts`, which lie back to back."""
    first = parts[0].at
    data = pa.py_buffer(buffer[first : parts[-1].end])
    ends = np.array([first, *(part.end for part in parts)], np.int64) - first
    if pa.types.is_large_binary(kind):
        return pa.Array.from_buffers(kind, len(parts), [None, pa.py_buffer(ends), data])
    ends //= kind.value_type.byte_width
    return pa.LargeListArray.from_arrays(ends, pa.Array.from_buffers(kind.value_type, ends[-1], [None, data]))


def as_batch(
    parts: list[Part], buffer: memoryview, schema: pa.Schema, stored: Mapping[str, Node]
) -> pa.RecordBatch:
    columns = [*described(parts, stored), last_column(parts, buffer, schema[-1].type)]
    return pa.record_batch(columns, schema=schema)
