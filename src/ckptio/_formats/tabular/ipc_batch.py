"""Where the buffers of an Arrow batch's columns are, from the batch's header."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptio._formats.tabular.flatbuffer import Table, damaged
from ckptio._formats.tabular.ipc_footer import VIEWS, Block, Field

DICTIONARY_BATCH, RECORD_BATCH = 2, 3
_CODECS = ("lz4", "zstd")


class Buffer(NamedTuple):
    """A range of the file. With a codec, it starts with its size once decompressed, in eight bytes."""

    offset: int
    length: int
    codec: str


class Array(NamedTuple):
    field: Field
    length: int
    nulls: int
    buffers: list[Buffer]
    children: "list[Array]"


def message_header(data: bytes, kind: int) -> Table:
    # Before Arrow 0.15 there was no marker before the length.
    message = Table(memoryview(data)[8 if data.startswith(b"\xff" * 4) else 4 :])
    if message.number(1, "B") != kind:
        raise damaged("the footer points at something other than a batch")
    return message.table(2)


def _next(items: Iterator[tuple[Any, ...]]) -> tuple[Any, ...]:
    item = next(items, None)
    if item is None:
        raise damaged("a batch has fewer columns than the schema")
    return item


def batch_arrays(batch: Table, block: Block, fields: list[Field]) -> list[Array]:
    """One array for each field, all of one length."""
    nodes, ranges, view_buffers = batch.structs(1, "QQ"), batch.structs(2, "QQ"), batch.structs(4, "Q")
    codec = ""
    if compression := batch.optional(3):
        if compression.number(0, "B") >= len(_CODECS):
            raise damaged("a batch has an unknown codec")
        codec = _CODECS[compression.number(0, "B")]

    def buffer() -> Buffer:
        offset, length = _next(ranges)
        if offset + length > block.body_bytes or (codec and 0 < length < 8):
            raise damaged("a buffer does not fit its batch")
        return Buffer(block.offset + block.header_bytes + offset, length, codec if length else "")

    def array(field: Field) -> Array:
        length, nulls = _next(nodes)
        count = field.buffers + (_next(view_buffers)[0] if field.type in VIEWS else 0)
        return Array(field, length, nulls, [buffer() for _ in range(count)], list(map(array, field.children)))

    arrays, rows = list(map(array, fields)), batch.number(0, "Q")
    if any(each.length != rows for each in arrays):
        raise damaged("the columns of a batch differ in length")
    return arrays
