"""Lets pyarrow read our bytes, and turns its failures into ckptio's errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import RawIOBase
from typing import Any

from ckptio._core.errors import FormatError, LimitError, UnsupportedError, printable
from ckptio._core.range_file import RangeFile
from ckptio._core.sizes import MIB


def damaged(subject: str, cause: object) -> FormatError:
    return FormatError(f"the {subject} is damaged: {cause}. Download or write the file again")


@contextmanager
def pyarrow_errors(subject: str) -> Iterator[None]:
    """Raise pyarrow's failures as ours. What a Python file raises, as a `StorageError`, passes through."""
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, MemoryError) as error:
        cause = printable(str(error).strip()[:300].rstrip("."))
        if isinstance(error, MemoryError):
            raise LimitError(f"the {subject} asks for more memory than there is ({cause})") from None
        if isinstance(error, NotImplementedError):
            raise UnsupportedError(f"pyarrow cannot read this {subject} ({cause})") from None
        raise damaged(subject, cause) from None


def seekable_file(read: Callable[[int, int], bytes], size: int) -> Any:
    """A pyarrow file of `size` bytes, which `read` gives by offset and length."""
    import pyarrow as pa

    return pa.PythonFile(RangeFile(read, size), "r")


class PieceFile(RawIOBase):
    """A file that reads on through some pieces of bytes, and takes each only when it is needed."""

    def __init__(self, pieces: Iterator[bytes | memoryview]) -> None:
        self._pieces, self._held = filter(len, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)
        while room and (held := self._held or memoryview(next(self._pieces, b""))):
            count = min(len(room), len(held))
            room[:count] = held[:count]
            room, self._held = room[count:], held[count:]
        return len(buffer) - len(room)


def decompress_stream(codec: str, pieces: Iterator[Any], step: int = MIB) -> Iterator[bytes]:
    import pyarrow as pa

    with pyarrow_errors(f"{codec} data"):
        stream = pa.CompressedInputStream(pa.PythonFile(PieceFile(pieces), "r"), codec)
        while piece := stream.read(step):
            yield piece
