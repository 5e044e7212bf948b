"""pyarrow's decompressors, made to give exactly the declared bytes or a ckptio error."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import RawIOBase
from typing import Any

from ckptio._model.errors import FormatError
from ckptio._model.sizes import MIB
from ckptio._stream.codecs.parquet.cursor import Cursor

# The codecs that cannot stream, and the most bytes that one of their bytes can stand for.
_BLOCK_RATIOS = {"snappy": 32, "lz4_raw": 256}


def _damaged(codec: str, cause: object) -> FormatError:
    return FormatError(f"the {codec} data is damaged ({cause}). Download or write the file again")


@contextmanager
def _translated(codec: str) -> Iterator[None]:
    """pyarrow hands back unchanged what a Python file raises, so a `StorageError` passes through."""
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise _damaged(codec, error) from None


def decompress(codec: str, data: memoryview, size: int) -> memoryview:
    """The `size` bytes in `data`. The caller has bounded `size`."""
    import pyarrow as pa

    if size <= 0:
        return memoryview(b"")
    with _translated(codec):
        if codec not in _BLOCK_RATIOS:
            result = pa.CompressedInputStream(pa.BufferReader(data), codec).read_buffer(size)
        elif size <= _BLOCK_RATIOS[codec] * len(data) and _fills(codec, data, size):
            result = pa.decompress(data, size, codec)
        else:
            result = b""
    if len(result) != size:
        raise _damaged(codec, f"it does not hold the {size:,} bytes that it should")
    return memoryview(result).cast("B")


def _fills(codec: str, data: memoryview, size: int) -> bool:
    """Given too much room, pyarrow returns uninitialised memory after the real bytes, with no error."""
    import pyarrow as pa

    if codec == "snappy":
        return Cursor(data).varint() == size
    # An LZ4 block does not state its size.
    with suppress(OSError):
        pa.decompress(data, size - 1, codec)
        return False
    return True


class _PieceFile(RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._held = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        held = self._held or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(held))
        buffer[:count], self._held = held[:count], held[count:]
        return count


def decompress_stream(codec: str, pieces: Iterator[bytes], step: int = MIB) -> Iterator[bytes]:
    import pyarrow as pa

    with _translated(codec):
        stream = pa.CompressedInputStream(pa.PythonFile(_PieceFile(pieces), "r"), codec)
        while piece := stream.read(step):
            yield piece
