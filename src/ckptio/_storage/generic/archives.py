"""Members of zip and tar archives, read once in whatever order their ranges are asked for.

fsspec lists the members, but its own reads start again from a member's first byte for each range.
"""

import io
import struct
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem

from ckptio._core.errors import FormatError
from ckptio._core.limits import Limits
from ckptio._core.process import PerProcess, process_lock
from ckptio._storage.generic.spool import STEP, Spool
from ckptio._storage.generic.store import FsspecFile, FsspecStore, translate_errors
from ckptio._storage.store import HEAD_BYTES, File, FileVersion

# Reads as much as there is from an offset, and says how much that was.
_Read = Callable[[int, Sequence[memoryview]], int]

# A member's local header: its signature, and the lengths of the name and extra field before the data.
_ZIP_HEADER = struct.Struct("<4s22xHH")
_ZIP_ENCRYPTED = 1


class _RangeFile(io.RawIOBase):
    """A file object over positioned reads, for the libraries that want one."""

    def __init__(self, read: _Read, size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = self._read(self._position, [memoryview(buffer)[: max(0, self._size - self._position)]])
        self._position += count
        return count


def _read_file(file: File, offset: int, buffers: Sequence[memoryview]) -> int:
    if length := sum(map(len, buffers)):
        file.read_into(offset, buffers)
    return length


def _stream(file: File, buffer_size: int) -> IO[bytes]:
    return io.BufferedReader(_RangeFile(partial(_read_file, file), file.size), buffer_size)


def _shifted(read: _Read, start: int) -> _Read:
    return lambda offset, buffers: read(start + offset, buffers)


class _Zip:
    def __init__(self, archive: File) -> None:
        self._archive = archive

    def filesystem(self) -> Any:
        return ZipFileSystem(_stream(self._archive, HEAD_BYTES))

    def reader(self, member: "ArchivedFile") -> _Read | None:
        store, path = member.store, member.path
        details = store.describe(path)
        if details["compress_type"] != zipfile.ZIP_STORED or details["flag_bits"] & _ZIP_ENCRYPTED:
            return Spool(lambda: store.fs.open(path, "rb"), member.url).read_into
        at = details["header_offset"]
        signature, *lengths = _ZIP_HEADER.unpack(self._archive.read(at, _ZIP_HEADER.size))
        if signature != b"PK\x03\x04" or details["compress_size"] != details["size"]:
            raise FormatError(f"cannot read {member.url}: the archive is damaged")
        return _shifted(partial(_read_file, self._archive), at + _ZIP_HEADER.size + sum(lengths))


class _Tar:
    def __init__(self, archive: File, compression: str | None) -> None:
        self._archive, self._compression = archive, compression
        self._read: _Read = partial(_read_file, archive)
        if compression:
            # Listing a tar takes a pass over all of it, so that pass keeps what it unpacks.
            self._read = Spool(lambda: compr[compression](_stream(archive, STEP)), archive.url).read_into

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tar, (self._archive, self._compression)

    def filesystem(self) -> Any:
        # The unpacked size is unknown, and tarfile does not ask for it.
        size = 1 << 62 if self._compression else self._archive.size
        return TarFileSystem(io.BufferedReader(_RangeFile(self._read, size), HEAD_BYTES))

    def reader(self, member: "ArchivedFile") -> _Read | None:
        """What reads the member; None for links and sparse files, whose bytes only tarfile can find."""
        with suppress(KeyError):
            entry = member.store.fs.tar.getmember(member.path)
            if entry.isreg() and not entry.issparse():
                return _shifted(self._read, entry.offset_data)
        return None


class ArchivedFile(FsspecFile):
    """A member. Its pin is checked once, against the index, and each read checks the archive's pin."""

    store: "ArchiveStore"

    def __init__(self, store: "ArchiveStore", path: str, pin: FileVersion | None) -> None:
        super().__init__(store, path, pin)
        self._read: _Read | None = None
        self._lock = process_lock()

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        with translate_errors("read", self.url):
            with self._lock():
                if self._read is None:
                    self._check_version()
                    self._read = self.store.format.reader(self)
                read = self._read
            if read is None:
                return super()._fill(offset, buffers, length)
            if read(offset, buffers) != length:
                raise FormatError(f"cannot read {self.url}: the archive is cut short")
        return self.store.count(1, length)

    def release(self) -> None:
        super().release()
        self._read = None


class ArchiveStore(FsspecStore):
    file_class = ArchivedFile

    def __init__(
        self, protocol: str, archive: File, compression: str | None, root: str, limits: Limits
    ) -> None:
        """`compression` is that of a tar; None means what its name suggests."""
        super().__init__(root, limits)
        self._archive = archive
        self._new_format: Callable[[], _Zip | _Tar] = (
            partial(_Zip, archive)
            if protocol == "zip"
            else partial(_Tar, archive, get_compression(archive.path, compression or "infer"))
        )
        self._index_lock = process_lock()
        self._start()

    def _start(self) -> None:
        self.format = self._new_format()
        self._index = PerProcess(self.format.filesystem)

    @property
    def fs(self) -> Any:
        with self._index_lock(), translate_errors("read", self._archive.url):
            return self._index()

    def close(self) -> None:
        super().close()
        self._archive.store.close()
        self._start()  # dropping the old index frees the temporary file of a compressed tar
