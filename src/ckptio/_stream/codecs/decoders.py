"""Decoders for `Encoded` blobs. Each yields the decoded bytes in order, in pieces of bounded size."""

import zlib
from collections.abc import Callable, Iterator
from importlib import import_module

from ckptio._model.blobs import Encoded
from ckptio._model.errors import FormatError, UnsupportedError, concerning, quote
from ckptio._model.sizes import MIB

Decoder = Callable[[Encoded], Iterator[bytes | memoryview]]

# Codec name -> the module of this package, and the function in it.
_DECODERS = {
    "deflate": ("decoders", "inflate"),
    "zstd": ("decoders", "unzstd"),
    "varint": ("varints", "varints"),
    "parquet": ("tabular", "parquet_column"),
    "arrow": ("tabular", "arrow_buffer"),
}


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


def unzstd(blob: Encoded) -> Iterator[bytes]:
    from ckptio._stream.codecs.compression import decompress_stream

    return decompress_stream("zstd", encoded_pieces(blob), min(MIB, blob.size))


def decode(blob: Encoded) -> Iterator[memoryview]:
    """Exactly the `blob.size` bytes that the blob declares, or an error."""
    if blob.codec not in _DECODERS:
        raise UnsupportedError(f"there is no decoder named {quote(blob.codec)}: upgrade ckptio")
    module, function = _DECODERS[blob.codec]
    decoder: Decoder = getattr(import_module(f"ckptio._stream.codecs.{module}"), function)
    left = blob.size
    with concerning(blob.source.url):
        pieces = decoder(blob)
        while left:
            piece = next(pieces, None)
            if piece is None:
                raise FormatError(f"the {blob.codec} data at byte {blob.offset:,} ends {left:,} bytes early")
            if len(piece):
                view = memoryview(piece).cast("B")[:left]
                left -= len(view)
                yield view
