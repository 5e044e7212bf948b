"""Decodes the `data` column of a Parquet file that another tool wrote.

A blob is a run of whole pages, which in a stored plan may start in the middle of a column. pyarrow reads only
what a footer describes, so it is given a footer in which those pages are the file's one column.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckptio._core.blobs import Arguments, Encoded
from ckptio._core.errors import FormatError, UnsupportedError
from ckptio._core.sizes import MIB
from ckptio._stream.codecs.arrow_io import PieceFile, pyarrow_errors, seekable_file

# A blob's name for each codec, and Parquet's number for it.
_CODEC_NUMBERS = {"": 0, "snappy": 1, "gzip": 2, "brotli": 4, "zstd": 6, "lz4_raw": 7}
_BYTE_ARRAY = 6
# Types in Thrift's compact protocol.
_I32, _I64, _BINARY, _LIST, _STRUCT = 5, 6, 8, 9, 12


def wrong_length(found: int | None, expected: int) -> FormatError:
    return FormatError(
        f"a row's data {'is null' if found is None else f'has {found:,} bytes'}, but its dtype and count "
        f"call for {expected:,} bytes. Correct the query or program that wrote the file"
    )


def column_arguments(codec_number: int, nullable: int, lengths: Sequence[int]) -> Arguments:
    """The arguments of a blob for `decode_column`."""
    codec = next((name for name, number in _CODEC_NUMBERS.items() if number == codec_number), None)
    if codec is None:
        raise UnsupportedError(
            "ckptio does not read this Parquet codec. Rewrite the file with zstd or snappy"
        )
    return codec, nullable, ",".join(map(str, lengths))


def _reader(blob: Encoded, pieces: Iterator[bytes]) -> Callable[[int, int], Any]:
    """A function that reads the blob's file. pyarrow reads the pages in order, which `pieces` then serves."""
    file, position = PieceFile(pieces), blob.offset

    def read(offset: int, length: int) -> Any:
        nonlocal position
        if offset != position:
            return blob.source.read(offset, length)
        position += file.readinto(data := bytearray(length))
        return data

    return read


def decode_column(blob: Encoded, pieces: Iterator[bytes]) -> Iterator[memoryview]:
    """The byte strings in the blob's pages, each checked against the length that it should have."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    codec, nullable, text = blob.args
    lengths = list(map(int, str(text).split(",")))
    if blob.size > blob.source.limits.max_expansion * blob.length:
        what = "the decompressed size of a Parquet column, which may be a single page,"
        blob.source.limits.check("max_expanded_tensor_bytes", blob.size, what)
    expected = iter(lengths)
    with pyarrow_errors("Parquet file"):
        footer = _footer(blob, _CODEC_NUMBERS[str(codec)], int(nullable), len(lengths))
        file = pq.ParquetFile(
            seekable_file(_reader(blob, pieces), blob.offset + blob.length),
            metadata=pq.read_metadata(pa.BufferReader(footer)),
            buffer_size=MIB,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        batch_rows = min(max(MIB // max(*lengths, 1), 1), 256)
        for batch in file.iter_batches(batch_rows, use_threads=False):
            for value, length in zip(batch.column(0), expected):
                data = value.as_buffer()
                if data is None or len(data) != length:
                    raise wrong_length(None if data is None else len(data), length)
                yield memoryview(data)


def _footer(blob: Encoded, codec: int, nullable: int, rows: int) -> bytes:
    """A file that is only a footer for the blob's pages. Its structs and fields are parquet.thrift's."""
    name = _BINARY, b"\4data"
    column = {
        1: _integer(_I32, _BYTE_ARRAY),
        2: _list(_integer(_I32, 0)),  # The encodings, which each page states for itself.
        3: _list(name),
        4: _integer(_I32, codec),
        5: _integer(_I64, rows),
        6: _integer(_I64, blob.size),
        7: _integer(_I64, blob.length),
        9: _integer(_I64, blob.offset),
    }
    chunk = _struct({2: _integer(_I64, 0), 3: _struct(column)})
    group = _struct({1: _list(chunk), 2: _integer(_I64, blob.size), 3: _integer(_I64, rows)})
    root = _struct({4: name, 5: _integer(_I32, 1)})
    leaf = _struct({1: _integer(_I32, _BYTE_ARRAY), 3: _integer(_I32, nullable), 4: name})
    _, data = _struct({1: _integer(_I32, 1), 2: _list(root, leaf), 3: _integer(_I64, rows), 4: _list(group)})
    return b"PAR1" + data + len(data).to_bytes(4, "little") + b"PAR1"


_Typed = tuple[int, bytes]


def _integer(kind: int, value: int) -> _Typed:
    """Encode a number that is not negative. Thrift doubles it, and stores it seven bits to a byte."""
    data, rest = bytearray(), 2 * value
    while rest > 127:
        data.append(rest & 127 | 128)
        rest >>= 7
    return kind, bytes([*data, rest])


def _list(*items: _Typed) -> _Typed:
    return _LIST, bytes([len(items) << 4 | items[0][0]]) + b"".join(data for _, data in items)


def _struct(fields: dict[int, _Typed]) -> _Typed:
    encoded, previous = b"", 0
    for number, (kind, data) in fields.items():
        encoded += bytes([(number - previous) << 4 | kind]) + data
        previous = number
    return _STRUCT, encoded + b"\0"
