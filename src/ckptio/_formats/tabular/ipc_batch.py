"""Where the buffers of an Arrow batch are, from the batch's header.

pyarrow reads a column only whole, and does not say where it lies. Knowing that lets us prefetch for pyarrow,
check sizes before it decompresses, and read any range of `data` in bounded memory.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from ckptio._core.prefetch import Prefetched
from ckptio._formats.tabular.columns import VIEWS, storage_type
from ckptio._formats.tabular.flatbuffer import Table, damaged
from ckptio._formats.tabular.ipc_footer import BatchBlock

_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_CODECS = {0: "lz4", 1: "zstd"}


class Buffer(NamedTuple):
    """A range of the file. With a codec, it starts with its size once decompressed, in eight bytes."""

    offset: int
    length: int
    codec: str


class Column(NamedTuple):
    type: Any
    length: int
    nulls: int
    buffers: list[Buffer]


class IpcBatch:
    """A batch of rows, or a part of a dictionary."""

    def __init__(self, file: Prefetched, block: BatchBlock, *, dictionary: bool = False) -> None:
        data = memoryview(file.read(block.offset, block.header_bytes))
        # Before Arrow 0.15 there was no marker before the length.
        message = Table(data[8 if data[:4] == b"\xff" * 4 else 4 :])
        if message.number(1, "B") != (_DICTIONARY_BATCH if dictionary else _RECORD_BATCH):
            raise damaged("the footer points at something other than a batch")
        header = message.table(2)
        self.dictionary_id = header.number(0, "q") if dictionary else None
        self._header = header.table(1) if dictionary else header
        self.rows = self._header.number(0, "Q")
        compression = self._header.optional(3)
        codec = _CODECS.get(compression.number(0, "B")) if compression else ""
        if codec is None:
            raise damaged("a batch has an unknown codec")
        self.buffers = []
        for offset, length in self._header.structs(2, "QQ"):
            if offset + length > block.body_bytes or (codec and 0 < length < 8):
                raise damaged("a buffer does not fit its batch")
            start = block.offset + block.header_bytes + offset
            self.buffers.append(Buffer(start, length, codec if length else ""))

    def columns(self, types: Sequence[Any]) -> list[Column]:
        """A column for each of the schema's types, with its children's buffers after its own."""
        nodes, view_counts = self._header.structs(1, "QQ"), self._header.structs(4, "Q")
        buffers = iter(self.buffers)

        def column(kind: Any) -> Column:
            kind = storage_type(kind)
            count = _buffer_count(kind) + (_take(view_counts, 1)[0][0] if kind in VIEWS else 0)
            [(length, nulls)], held = _take(nodes, 1), _take(buffers, count)
            for index in range(kind.num_fields):
                held += column(kind.field(index).type).buffers
            return Column(kind, length, nulls, held)

        columns = list(map(column, types))
        if next(buffers, None) or any(each.length != self.rows for each in columns):
            raise damaged("the columns of a batch do not match its length or the schema")
        return columns


def _buffer_count(kind: Any) -> int:
    """The buffers that a file has for a type. pyarrow counts a bitmap of nulls, which three types lack."""
    lacks_bitmap = pa.types.is_null(kind) or pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind)
    return int(kind.num_buffers - lacks_bitmap)


def _take(items: Iterator[Any], count: int) -> list[Any]:
    taken = list(islice(items, min(count, 2**31)))
    if len(taken) < count:
        raise damaged("a batch has fewer columns than the schema")
    return taken
