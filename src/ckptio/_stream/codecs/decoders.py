"""Decoders for `Encoded` blobs. Each yields the decoded bytes in order, in pieces of bounded size."""

from collections.abc import Callable, Iterator
from typing import Any

from ckptio._core.blobs import Encoded
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.sizes import KIB, MIB
from ckptio._core.workers import check_cancelled
from ckptio._stream.codecs.arrow_io import damaged, decompress_stream
from ckptio._stream.codecs.deflate import inflate
from ckptio._stream.codecs.parquet import decode_column

Pieces = Iterator[Any]

_ZSTD_STEP = 256 * KIB  # Many decoders may be under way at once, each with its last piece.

# What a chunk's decoder holds between two reads. For zstd, most is its window and pyarrow's buffer.
_FOOTPRINTS = {"zstd": 3 * MIB, "zlib": MIB, "gzip": MIB, "hdf5": MIB}
_LEAST_FOOTPRINT = 64 * KIB

REVISIONS: dict[str, int] = {}
"""The revision of each decoder whose output has been corrected. All others have 1."""


def _varints(blob: Encoded, pieces: Pieces) -> Iterator[bytes]:
    from ckptio._stream.codecs.varints import decode_varints  # It imports numpy, which listing does not need.

    return decode_varints(pieces, blob.args, blob.size)


def _hdf5(blob: Encoded, pieces: Pieces) -> Iterator[bytes | memoryview]:
    from ckptio._stream.codecs.hdf5 import undo_filters

    return undo_filters(blob, pieces)


_DECODERS: dict[str, Callable[[Encoded, Pieces], Iterator[bytes | memoryview]]] = {
    **dict.fromkeys(("deflate", "zlib", "gzip"), lambda blob, pieces: inflate(blob, blob.codec, pieces)),
    "zstd": lambda blob, pieces: decompress_stream(
        "zstd", pieces, min(_ZSTD_STEP, _stream_size(blob) or blob.size)
    ),
    "hdf5": _hdf5,
    "varint": _varints,
    "arrow": lambda blob, pieces: decompress_stream(str(blob.args[0]), pieces),
    "parquet": decode_column,
}


def footprint(blob: Encoded) -> int:
    """About the memory of a decoder that is in the middle of a chunk of an array; 0 for other blobs."""
    if (usual := _FOOTPRINTS.get(blob.codec)) is None:
        return 0
    whole = blob.size if "shuffle" in blob.args else 0
    return whole + min(usual, _LEAST_FOOTPRINT + blob.length + 2 * blob.size)


def _stream_size(blob: Encoded) -> int | None:
    """How many bytes the whole stream must give, where its format says so.

    A chunk of an array has that as its first argument. The blob may be shorter: it ends with the last value
    that lies inside the array, so that a read of all those values reaches its end.
    """
    if blob.codec not in ("zlib", "gzip", "zstd", "hdf5") or not blob.args:
        return blob.size if blob.codec in ("zlib", "gzip") else None
    if type(size := blob.args[0]) is not int or size < blob.size:
        raise _damaged(blob, "it is shorter than the part that is used")
    return size


def _carried(blob: Encoded) -> Pieces | None:
    """A short chunk may lie in a compressed index, where no range reaches it. Its blob has it in hex."""
    if blob.length or len(blob.args) != 2 or blob.codec not in ("zlib", "gzip", "zstd"):
        return None
    try:
        return iter([bytes.fromhex(str(blob.args[1]))])
    except ValueError:
        raise _damaged(blob, "it is not hexadecimal") from None


def _damaged(blob: Encoded, cause: str) -> FormatError:
    return damaged(f"{blob.codec} data at byte {blob.offset:,}", cause)


def _check_rest(blob: Encoded, pieces: Pieces, seen: int, size: int) -> None:
    """Run a decoder to its end, which is where it compares its checksum."""
    while seen <= size and (piece := next(pieces, None)) is not None:
        check_cancelled()
        seen += len(piece)
    if seen != size:
        raise _damaged(blob, f"it holds {'more' if seen > size else 'fewer'} than its {size:,} bytes")


def decode(blob: Encoded, encoded: Pieces) -> Iterator[memoryview]:
    """Exactly the `blob.size` bytes that the blob declares, or an error. `encoded` gives its range.

    The last piece of a chunk is given only once the chunk's length and checksum have been found right.
    """
    if blob.codec not in _DECODERS:
        raise UnsupportedError(f"there is no decoder named {quote(blob.codec)}: upgrade ckptio")
    left = blob.size
    with error_prefix(blob.source.url):
        whole, pieces = _stream_size(blob), _DECODERS[blob.codec](blob, _carried(blob) or encoded)
        while left:
            piece = next(pieces, None)
            if piece is None:
                raise FormatError(f"the {blob.codec} data at byte {blob.offset:,} ends {left:,} bytes early")
            if len(piece):
                view = memoryview(piece).cast("B")
                if whole is not None and len(view) >= left:
                    _check_rest(blob, pieces, blob.size - left + len(view), whole)
                view = view[:left]
                left -= len(view)
                yield view
