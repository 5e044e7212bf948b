"""Decoders for `Encoded` blobs. Each yields the decoded bytes in order, in pieces of bounded size."""

from collections.abc import Callable, Iterator
from typing import Any

from ckptio._core.blobs import Encoded
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.sizes import MIB
from ckptio._stream.codecs.arrow_io import decompress_stream
from ckptio._stream.codecs.parquet import decode_column

Pieces = Iterator[Any]

REVISIONS: dict[str, int] = {}
"""The revision of each decoder whose output has been corrected. All others have 1."""


def _inflate(blob: Encoded, pieces: Pieces) -> Iterator[bytes]:
    from zlib_ng import zlib_ng as zlib

    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for data in pieces:
            while not inflater.eof and (piece := inflater.decompress(data, MIB)):
                yield piece
                data = inflater.unconsumed_tail
    except zlib.error as error:  # type: ignore[misc]
        raise FormatError(f"the deflated data at byte {blob.offset:,} is damaged ({error})") from None


def _varints(blob: Encoded, pieces: Pieces) -> Iterator[bytes]:
    from ckptio._stream.codecs.varints import decode_varints  # It imports numpy, which listing does not need.

    return decode_varints(pieces, blob.args, blob.size)


_DECODERS: dict[str, Callable[[Encoded, Pieces], Iterator[bytes | memoryview]]] = {
    "deflate": _inflate,
    "zstd": lambda blob, pieces: decompress_stream("zstd", pieces, min(MIB, blob.size)),
    "varint": _varints,
    "arrow": lambda blob, pieces: decompress_stream(str(blob.args[0]), pieces),
    "parquet": decode_column,
}


def decode(blob: Encoded, encoded: Pieces) -> Iterator[memoryview]:
    """Exactly the `blob.size` bytes that the blob declares, or an error. `encoded` gives its range."""
    if blob.codec not in _DECODERS:
        raise UnsupportedError(f"there is no decoder named {quote(blob.codec)}: upgrade ckptio")
    left = blob.size
    with error_prefix(blob.source.url):
        pieces = _DECODERS[blob.codec](blob, encoded)
        while left:
            piece = next(pieces, None)
            if piece is None:
                raise FormatError(f"the {blob.codec} data at byte {blob.offset:,} ends {left:,} bytes early")
            if len(piece):
                view = memoryview(piece).cast("B")[:left]
                left -= len(view)
                yield view
