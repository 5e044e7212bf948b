"""Zstandard, through Arrow's codec."""

import io
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ckptio._model.blobs import Encoded
from ckptio._model.errors import FormatError
from ckptio._model.sizes import KIB, MIB


class _Range(io.RawIOBase):
    """A blob's undecoded bytes, as the file that Arrow wants."""

    def __init__(self, blob: Encoded) -> None:
        self._source, self._at, self._stop = blob.source, blob.offset, blob.offset + blob.length
        self._step, self._held = max(256 * KIB, min(blob.size, 4 * MIB)), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._held and self._at < self._stop:
            self._held = memoryview(self._source.read(self._at, min(self._step, self._stop - self._at)))
            self._at += len(self._held)
        given, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(given)] = given
        return len(given)


def decompress(blob: Encoded) -> Iterator[bytes]:
    try:
        with pa.CompressedInputStream(_Range(blob), "zstd") as stream:
            while piece := stream.read(min(MIB, blob.size)):
                yield piece
    except (OSError, pa.ArrowException) as error:
        raise FormatError(f"the zstd data at byte {blob.offset:,} is damaged ({error})") from None


def decompress_front(blob: Encoded) -> bytes:
    """The first `blob.size` bytes, up to 1 MiB, or all that there are."""
    return next(decompress(blob), b"")
