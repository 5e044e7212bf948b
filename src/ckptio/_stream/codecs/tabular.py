"""Decoders for the `data` column of Parquet and Arrow files that other tools wrote."""

from collections.abc import Iterator, Sequence

from ckptio._model.blobs import Encoded, Source
from ckptio._model.errors import FormatError
from ckptio._model.limits import Limits
from ckptio._model.sizes import KIB, MIB
from ckptio._stream.codecs.compression import decompress_stream
from ckptio._stream.codecs.decoders import encoded_pieces
from ckptio._stream.codecs.parquet.cursor import Cursor
from ckptio._stream.codecs.parquet.pages import Column, PageHeader, Run, read_column


def wrong_length(found: int | None, expected: int) -> FormatError:
    return FormatError(
        f"a row's data {'is null' if found is None else f'has {found:,} bytes'}, but its dtype and count "
        f"call for {expected:,} bytes. Correct the query or program that wrote the file"
    )


def arrow_buffer(blob: Encoded) -> Iterator[bytes]:
    """A compressed buffer of an Arrow batch. Its one argument is the codec."""
    return decompress_stream(str(blob.args[0]), encoded_pieces(blob))


def parquet_blob(source: Source, run: Run, column: Column, lengths: Sequence[int], limits: Limits) -> Encoded:
    """A blob for `parquet_column`. The lengths go in one string, which keeps its hash."""
    bounds = limits.max_expanded_tensor_bytes, limits.max_expansion, limits.max_file_tensors
    arguments = column.codec, column.defined, ",".join(map(str, lengths)), *bounds
    return Encoded(source, run.offset, run.length, sum(lengths), "parquet", arguments)


def parquet_column(blob: Encoded) -> Iterator[bytes | memoryview]:
    """The byte strings in a run of pages, each checked against the length that it should have."""
    codec, defined, lengths, *bounds = blob.args
    page_bytes, ratio, rows = map(int, bounds)
    limits = Limits(max_expanded_tensor_bytes=page_bytes, max_file_tensors=rows)

    def admit(page: PageHeader) -> None:
        if page.size > ratio * page.stored_size:
            limits.check("max_expanded_tensor_bytes", page.size, "the size of a decompressed Parquet page")

    cursor = Cursor.over(blob.source, blob.offset, blob.length, 4 * MIB if blob.source.remote else 64 * KIB)
    sizes = list(map(int, str(lengths).split(",")))
    entries = read_column(cursor, Column(str(codec), 0, int(defined)), len(sizes), limits, admit)
    for expected, (_, _, value) in zip(sizes, entries):
        if value is None or len(value) != expected:
            raise wrong_length(None if value is None else len(value), expected)
        yield value
