"""How our own files cut tensors into rows and group them. Readers rely on it, so it is versioned."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

from msgspec import Struct

from ckptio._core.batching import batched
from ckptio._core.dtypes import DType, Shape
from ckptio._core.sizes import MIB, round_up

GROUP_BYTES = 8 * MIB
GROUP_ROWS = 4096


class ChunkRow(Struct, frozen=True, gc=False):
    """`length` elements of a tensor, from `offset` on, in `nbytes` bytes."""

    name: str
    dtype: DType
    shape: Shape
    offset: int
    length: int
    nbytes: int


class Framing(NamedTuple):
    """Where a group has its rows' data: last, each after `prefix` bytes, then padded to `alignment`."""

    prefix: int
    alignment: int

    def starts(self, rows: list[ChunkRow], end: int) -> list[int]:
        """Where each row's data starts, in a group that ends at `end`."""
        position = end - round_up(sum(self.prefix + row.nbytes for row in rows), self.alignment)
        starts = []
        for row in rows:
            starts.append(position + self.prefix)
            position += self.prefix + row.nbytes
        return starts


def _rows(name: str, dtype: DType, shape: Shape) -> Iterator[ChunkRow]:
    total, line = prod(shape), prod(shape[1:])
    step = GROUP_BYTES // dtype.unit_bytes * dtype.block
    if 0 < line <= step and line % dtype.block == 0:
        step -= step % line
    for offset in range(0, total or 1, step):
        length = min(step, total - offset)
        yield ChunkRow(name, dtype, shape, offset, length, length // dtype.block * dtype.unit_bytes)


def groups(tensors: Iterable[tuple[str, DType, Shape]]) -> Iterator[list[ChunkRow]]:
    """The rows of each row group or batch."""
    return batched((row for tensor in tensors for row in _rows(*tensor)), GROUP_BYTES, GROUP_ROWS)
