"""Lists an Arrow file that another tool wrote, reading all of its six columns but the bytes in `data`."""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ckptio._formats.tabular.assembly import COLUMNS, Assembly, null_in
from ckptio._formats.tabular.flatbuffer import damaged
from ckptio._formats.tabular.ipc_batch import (
    DICTIONARY_BATCH,
    RECORD_BATCH,
    Array,
    Buffer,
    batch_arrays,
    message_header,
)
from ckptio._formats.tabular.ipc_footer import LIST_OFFSETS, STRING_OFFSETS, VIEWS, IpcFooter
from ckptio._model.blobs import Blob, Encoded, Source
from ckptio._model.errors import concerning, quote
from ckptio._model.limits import Limits
from ckptio._model.nodes import Node, Stored
from ckptio._stream.codecs.compression import decompress
from ckptio._stream.codecs.tabular import wrong_length

_INLINE_BYTES = 12
_NOT_COMPRESSED = -1


class _Span(NamedTuple):
    """Where a string is in a buffer's decompressed bytes."""

    buffer: Buffer
    start: int
    length: int


def scan(source: Source, footer: IpcFooter, limits: Limits) -> dict[str, Node]:
    buffers = _Buffers(source, limits)
    batches, dictionaries = _arrays(footer, buffers, limits)
    buffers.fetch([pair for batch in batches for pair in batch.items()] + dictionaries)
    entries: dict[str, list[_Span]] = {name: [] for name in COLUMNS}
    for name, array in dictionaries:
        entries[name] += _spans(array, buffers, ())

    assembly = Assembly(limits)
    for batch in batches:
        names, dtypes, data = (
            _spans(batch[name], buffers, entries[name]) for name in ("name", "dtype", "data")
        )
        offsets, counts = _integers(batch["offset"], buffers), _integers(batch["count"], buffers)
        shapes = _shapes(batch["shape"], buffers)
        for name_at, dtype_at, shape, offset, count, span in zip(
            names, dtypes, shapes, offsets, counts, data
        ):
            row = assembly.row(buffers.text(name_at), buffers.text(dtype_at), shape, offset, count)
            if span.length != row.nbytes:
                with concerning(f"tensor {quote(row.name)}"):
                    raise wrong_length(span.length, row.nbytes)
            assembly.place(row, Stored(row.dtype, (row.length,), *buffers.locate(span)))
    return assembly.finish()


def _arrays(
    footer: IpcFooter, buffers: "_Buffers", limits: Limits
) -> tuple[list[dict[str, Array]], list[tuple[str, Array]]]:
    """Our columns in each batch that has rows, and in order the parts of their dictionaries."""
    headers = buffers.read([block[:2] for block in footer.batches + footer.dictionaries])
    batches, dictionaries, started = [], [], set()
    for block, header in zip(footer.batches, headers):
        arrays = batch_arrays(message_header(header, RECORD_BATCH), block, footer.fields)
        if arrays[0].length:
            batches.append({name: arrays[index] for name, index in footer.columns.items()})
    for block, header in zip(footer.dictionaries, headers[len(footer.batches) :]):
        part = message_header(header, DICTIONARY_BATCH)
        for name, index in footer.columns.items():
            if (encoding := footer.fields[index].dictionary) and encoding[0] == part.number(0, "q"):
                if name in started and not part.number(2, "B"):
                    raise damaged("it replaces a dictionary, which only a stream may do")
                started.add(name)
                dictionaries.append((name, batch_arrays(part.table(1), block, [encoding[1]])[0]))
    limits.check("max_file_tensors", sum(batch["name"].length for batch in batches), "the number of rows")
    limits.check("max_file_tensors", sum(array.length for _, array in dictionaries), "a dictionary's length")
    return batches, [(name, array) for name, array in dictionaries if array.length]


class _Buffers:
    """The buffers that listing needs, fetched together and held to one budget."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source, self._limits, self._spent = source, limits, 0
        self._contents: dict[Buffer, memoryview] = {}
        self._sizes: dict[Buffer, int] = {}
        self._blobs: dict[Buffer, Encoded] = {}

    def _spend(self, count: int) -> None:
        self._spent += count
        self._limits.check("max_header_bytes", self._spent, "the size of the columns other than data")

    def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        self._spend(sum(length for _, length in ranges))
        return self._source.read_many(ranges)

    def fetch(self, columns: list[tuple[str, Array]]) -> None:
        """Of the buffers that hold tensor data, only the size is needed."""
        whole: list[Buffer] = []
        sized: list[Buffer] = []
        for name, top in columns:
            for array in (top, *top.children[:1]):
                if array.nulls:
                    raise null_in(name)
                whole += array.buffers[1:2]
                (sized if name == "data" else whole).extend(array.buffers[2:])
        sized = [buffer for buffer in sized if buffer.codec]
        fetched = self.read([buffer[:2] for buffer in whole] + [(buffer.offset, 8) for buffer in sized])
        for buffer, data in zip(whole + sized, fetched):
            if buffer.codec:
                self._sizes[buffer] = int.from_bytes(data[:8], "little", signed=True)
        for buffer, data in zip(whole, fetched):
            content = memoryview(data)[8 if buffer.codec else 0 :]
            if (size := self._sizes.get(buffer, _NOT_COMPRESSED)) != _NOT_COMPRESSED:
                self._spend(max(size, 0))
                content = decompress(buffer.codec, content, size)
            self._contents[buffer] = content

    def numbers(self, buffer: Buffer, code: Any, count: int) -> memoryview:
        length = count * struct.calcsize(code)
        return self.text(_Span(buffer, 0, length)).cast(code)

    def text(self, span: _Span) -> memoryview:
        content = self._contents[span.buffer]
        _check_within(span.start, span.length, len(content))
        return content[span.start : span.start + span.length]

    def locate(self, span: _Span) -> tuple[Blob, int]:
        buffer, start, length = span
        skipped = 8 if buffer.codec else 0
        offset, stored = buffer.offset + skipped, buffer.length - skipped
        size = self._sizes.get(buffer, _NOT_COMPRESSED)
        _check_within(start, length, stored if size == _NOT_COMPRESSED else size)
        if size == _NOT_COMPRESSED:
            return self._source, offset + start
        if buffer not in self._blobs:
            self._blobs[buffer] = Encoded(self._source, offset, stored, size, "arrow", (buffer.codec,))
        return self._blobs[buffer], start


def _check_within(start: int, length: int, size: int) -> None:
    if not 0 <= start <= start + length <= size:
        raise damaged("a value lies outside its buffer")


def _integers(array: Array, buffers: _Buffers) -> memoryview:
    return buffers.numbers(array.buffers[1], array.field.code, array.length)


def _shapes(array: Array, buffers: _Buffers) -> Iterator[memoryview]:
    extents = _integers(array.children[0], buffers)
    offsets = buffers.numbers(array.buffers[1], LIST_OFFSETS[array.field.type], array.length + 1)
    for start, stop in pairwise(offsets):
        _check_within(start, stop - start, len(extents))
        yield extents[start:stop]


def _spans(array: Array, buffers: _Buffers, dictionary: Sequence[_Span]) -> Iterator[_Span]:
    index, kind = array.buffers[1], array.field.type
    if array.field.dictionary:
        for number in _integers(array, buffers):
            _check_within(number, 1, len(dictionary))
            yield dictionary[number]
    elif kind in VIEWS:
        views = struct.iter_unpack("<I4xII", buffers.numbers(index, "B", 16 * array.length))
        for row, (length, number, start) in enumerate(views):
            if length <= _INLINE_BYTES:
                yield _Span(index, 16 * row + 4, length)
            else:
                _check_within(2 + number, 1, len(array.buffers))
                yield _Span(array.buffers[2 + number], start, length)
    else:
        for start, stop in pairwise(buffers.numbers(index, STRING_OFFSETS[kind], array.length + 1)):
            yield _Span(array.buffers[2], start, stop - start)
