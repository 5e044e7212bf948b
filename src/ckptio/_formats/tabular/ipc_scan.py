"""Lists an Arrow file that another tool wrote. pyarrow reads five columns, and `data` is only located."""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import pyarrow as pa

from ckptio._core.blobs import Blob, Encoded
from ckptio._core.errors import error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.prefetch import Prefetched
from ckptio._formats.tabular import columns
from ckptio._formats.tabular.assembly import Assembly
from ckptio._formats.tabular.flatbuffer import damaged
from ckptio._formats.tabular.ipc_batch import Buffer, Column, IpcBatch
from ckptio._formats.tabular.ipc_footer import IpcFooter
from ckptio._stream.codecs.arrow_io import decompress_stream, seekable_file
from ckptio._stream.codecs.parquet import wrong_length

_INLINE_BYTES = 12
_NOT_COMPRESSED = -1

# A blob, and the offset and length of a value in it.
_Place = tuple[Blob, int, int]


def scan(file: Prefetched, footer: IpcFooter, limits: Limits) -> dict[str, Node]:
    stream = seekable_file(file.read, file.source.size)
    schema = pa.ipc.open_file(stream).schema
    columns.check_schema(schema)
    describing, data = sorted(map(schema.get_field_index, columns.DESCRIBING)), schema.get_field_index("data")

    headers = [(block.offset, block.header_bytes) for block in footer.batches + footer.dictionaries]
    columns.check_listing_size(sum(length for _, length in headers), limits)
    file.fetch(headers)
    types = schema.types
    batches = [IpcBatch(file, block).columns(types) for block in footer.batches]
    dictionaries = [IpcBatch(file, block, dictionary=True) for block in footer.dictionaries]
    limits.check("max_file_tensors", sum(batch[data].length for batch in batches), "the number of rows")
    limits.check("max_file_tensors", sum(part.rows for part in dictionaries), "a dictionary's length")

    # pyarrow reads every dictionary, whichever columns it is asked for.
    whole = [buffer for part in dictionaries for buffer in part.buffers]
    whole += [buffer for batch in batches for index in describing for buffer in batch[index].buffers]
    whole += [batch[data].buffers[1] for batch in batches]
    columns.check_listing_size(sum(buffer.length for buffer in whole), limits)
    sizes = [(buffer.offset, 8) for batch in batches for buffer in batch[data].buffers[2:] if buffer.codec]
    file.fetch([(buffer.offset, buffer.length) for buffer in whole] + sizes)
    columns.check_listing_size(sum(_content(file, buffer)[2] for buffer in whole), limits)

    entries: list[_Place] = []
    if pa.types.is_dictionary(types[data]):
        wanted = footer.dictionary_id(data)
        for part in dictionaries:
            if part.dictionary_id == wanted:
                entries += _places(file, part.columns([types[data].value_type])[0], ())

    options = pa.ipc.IpcReadOptions(included_fields=describing, use_threads=False)
    reader, assembly = pa.ipc.open_file(stream, options=options), Assembly(limits)
    for number, batch in enumerate(batches):
        rows = columns.read_rows(reader.get_batch(number), assembly, limits)
        for row, (blob, offset, length) in zip(rows, _places(file, batch[data], entries)):
            if length != row.nbytes:
                with error_prefix(f"tensor {quote(row.name)}"):
                    raise wrong_length(length, row.nbytes)
            assembly.place(row, Stored(row.dtype, (row.length,), blob, offset))
    return assembly.finish()


def _content(file: Prefetched, buffer: Buffer) -> _Place:
    """Where the buffer's decompressed bytes are."""
    if not buffer.codec:
        return file.source, buffer.offset, buffer.length
    size = int.from_bytes(file.read(buffer.offset, 8), "little", signed=True)
    offset, length = buffer.offset + 8, buffer.length - 8
    if size == _NOT_COMPRESSED:
        return file.source, offset, length
    if size < 0:
        raise damaged("a buffer has a negative size")
    return Encoded(file.source, offset, length, size, "arrow", (buffer.codec,)), 0, size


def _within(place: _Place, start: int, length: int) -> _Place:
    blob, offset, size = place
    if not 0 <= start <= start + length <= size:
        raise damaged("a value lies outside its buffer")
    return blob, offset + start, length


def _load(file: Prefetched, content: _Place, length: int) -> bytes:
    """The first `length` bytes of a buffer that was prefetched."""
    blob, offset, _ = _within(content, 0, length)
    if not isinstance(blob, Encoded):
        return file.read(offset, length)
    stored = iter([file.read(blob.offset, blob.length)])
    data = next(decompress_stream(str(blob.args[0]), stored, length), b"")
    if len(data) < length:
        raise damaged("a buffer is shorter than it claims")
    return data


def _places(file: Prefetched, column: Column, dictionary: Sequence[_Place]) -> Iterator[_Place]:
    """Where each of a column's byte strings is."""
    if column.nulls:
        raise columns.null_in("data")
    if not column.length:
        return
    index, *contents = (_content(file, buffer) for buffer in column.buffers[1:])

    def integers(kind: Any, count: int) -> Any:
        data = pa.py_buffer(_load(file, index, count * kind.byte_width))
        return pa.Array.from_buffers(kind, count, [None, data]).to_pylist()

    if pa.types.is_dictionary(column.type):
        for number in integers(column.type.index_type, column.length):
            yield _item(dictionary, number)
    elif column.type in columns.VIEWS:
        views = struct.iter_unpack("<I4xII", _load(file, index, 16 * column.length))
        for row, (length, number, start) in enumerate(views):
            if length <= _INLINE_BYTES:
                yield _within(index, 16 * row + 4, length)
            else:
                yield _within(_item(contents, number), start, length)
    else:
        kind = pa.int64() if column.type in columns.LARGE_STRINGS else pa.int32()
        for start, stop in pairwise(integers(kind, column.length + 1)):
            yield _within(contents[0], start, stop - start)


def _item(places: Sequence[_Place], number: int) -> _Place:
    if not 0 <= number < len(places):
        raise damaged("a value lies outside its buffer")
    return places[number]
