"""A temporary copy of bytes that come only in order: an unpacked stream, or a download with no ranges."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ckptio._core.errors import StorageError
from ckptio._storage.buffers import first
from ckptio._storage.local import position_lock, read_exactly


class TemporaryCopy:
    """One thread appends to it, and any may read. The file on disk goes when this object does."""

    def __init__(self, url: str) -> None:
        self._url, self.size = url, 0
        with self._disk_errors():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot keep a temporary copy of {self._url} ({error}): set TMPDIR to a folder with room"
            ) from None

    def append(self, data: memoryview) -> None:
        with self._disk_errors(), position_lock(self._file.fileno()):
            self._file.seek(self.size)
            left = data
            while left:
                left = left[self._file.write(left) :]
        self.size += len(data)

    def read_into(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        if not read_exactly(self._file.fileno(), offset, first(buffers, length), length):
            raise StorageError(f"the temporary copy of {self._url} was cut short")
