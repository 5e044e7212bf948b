"""Decoders for `Encoded` blobs. Each yields the decoded bytes in order, in pieces of bounded size."""

import zlib
from collections.abc import Callable, Iterator

from ckptio._core.blobs import Encoded
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.sizes import MIB
from ckptio._stream.codecs.arrow_io import decompress_stream
from ckptio._stream.codecs.parquet import decode_column

REVISIONS: dict[str, int] = {}
"""The revision of each decoder whose output has been corrected. All others have 1."""


def encoded_pieces(blob: Encoded) -> Iterator[bytes]:
    """The blob's range of the file, undecoded."""
    step = 4 * MIB if blob.source.remote else MIB
    for start in range(0, blob.length, step):
        yield blob.source.read(blob.offset + start, min(step, blob.length - start))


def inflate(blob: Encoded) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        for data in encoded_pieces(blob):
            while not inflater.eof and (piece := inflater.decompress(data, MIB)):
                yield piece
                data = inflater.unconsumed_tail
    except zlib.error as error:
        raise FormatError(f"the deflated data at byte {blob.offset:,} is damaged ({error})") from None


def _varints(blob: Encoded) -> Iterator[bytes]:
    from ckptio._stream.codecs.varints import decode_varints  # It imports numpy, which listing does not need.

    return decode_varints(encoded_pieces(blob), blob.args, blob.size)


_DECODERS: dict[str, Callable[[Encoded], Iterator[bytes | memoryview]]] = {
    "deflate": inflate,
    "zstd": lambda blob: decompress_stream("zstd", encoded_pieces(blob), min(MIB, blob.size)),
    "varint": _varints,
    "arrow": lambda blob: decompress_stream(str(blob.args[0]), encoded_pieces(blob)),
    "parquet": decode_column,
}


def decode(blob: Encoded) -> Iterator[memoryview]:
    """Exactly the `blob.size` bytes that the blob declares, or an error."""
    if blob.codec not in _DECODERS:
        raise UnsupportedError(f"there is no decoder named {quote(blob.codec)}: upgrade ckptio")
    left = blob.size
    with error_prefix(blob.source.url):
        pieces = _DECODERS[blob.codec](blob)
        while left:
            piece = next(pieces, None)
            if piece is None:
                raise FormatError(f"the {blob.codec} data at byte {blob.offset:,} ends {left:,} bytes early")
            if len(piece):
                view = memoryview(piece).cast("B")[:left]
                left -= len(view)
                yield view
