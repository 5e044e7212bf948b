"""Zstandard, through Arrow's codec."""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ckptio._kernels.decoders import encoded_pieces
from ckptio._model.blobs import Encoded
from ckptio._model.errors import FormatError
from ckptio._model.sizes import MIB


class _Range(io.RawIOBase):
    """A blob's undecoded bytes, as the file that Arrow wants."""

    def __init__(self, blob: Encoded) -> None:
        self._pieces, self._held = encoded_pieces(blob), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(next(self._pieces, b""))
        given, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(given)] = given
        return len(given)


def _pieces(file: Any, size: int) -> Iterator[bytes]:
    try:
        with pa.CompressedInputStream(file, "zstd") as stream:
            while piece := stream.read(size):
                yield piece
    except (OSError, pa.ArrowException) as error:
        raise FormatError(f"the zstd data is damaged ({error})") from None


def decompress(blob: Encoded) -> Iterator[bytes]:
    return _pieces(_Range(blob), min(MIB, blob.size))


def decompress_front(data: bytes, most: int) -> bytes:
    """Up to `most` bytes, from the start of a stream."""
    return next(_pieces(pa.BufferReader(data), most), b"")
