"""A temporary copy of a file whose server ignores ranges."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ckptio._core.errors import StorageError, warn
from ckptio._storage.local import read_exactly
from ckptio._storage.store import HEAD_BYTES


class Download:
    """The file on disk goes when this object does."""

    def __init__(self, url: str) -> None:
        self._url, self.size = url, 0
        with self._disk_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot keep a temporary copy of {self._url}: {error.strerror}. Set TMPDIR"
            ) from None

    def append(self, data: memoryview) -> None:
        if self.size <= HEAD_BYTES < self.size + len(data):
            warn(f"the server of {self._url} ignores ranges: downloading it once to a temporary file")
        with self._disk_errors():
            self.size += self._file.write(data)
            self._file.flush()

    def read_into(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        if not read_exactly(self._file.fileno(), offset, buffers, length):
            raise StorageError(f"the temporary copy of {self._url} was cut short")
