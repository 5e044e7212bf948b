"""The local disk."""

import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO

from ckptio._core.errors import AccessDeniedError, NotFoundError, StorageError
from ckptio._core.process import PerProcess
from ckptio._core.sizes import MIB
from ckptio._core.workers import check_cancelled
from ckptio._storage.buffers import after, first
from ckptio._storage.store import (
    HEAD_BYTES,
    Conflict,
    Expected,
    File,
    FileVersion,
    Listing,
    Sink,
    Staged,
    Store,
)

_MOST_BUFFERS = 1024  # IOV_MAX
# A call cannot be cancelled, so even a slow disk must end it soon.
_STEP_BYTES = 8 * MIB
_WRITEBACK_BYTES = 32 * MIB
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE

_seek_locks = PerProcess(dict[int, threading.Lock])


def with_slashes(path: str) -> str:
    """The path with `/` as its separator, the only one that the rest of ckptio knows."""
    return path.replace(os.sep, "/")


def _error(action: str, path: str, error: OSError | ValueError) -> StorageError:
    if not isinstance(error, OSError):
        return StorageError(f"cannot {action} {path!r}: {error}")
    missing = action == "read" and isinstance(
        error, FileNotFoundError | NotADirectoryError | IsADirectoryError
    )
    kind = (
        NotFoundError
        if missing
        else AccessDeniedError
        if isinstance(error, PermissionError)
        else StorageError
    )
    broken = missing and os.path.islink(path) and not os.path.exists(path)
    cause = f"it is a broken link, to {os.readlink(path)}" if broken else error.strerror or error
    return kind(f"cannot {action} {path}: {cause}")


@contextmanager
def _explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise _error(action, path, error) from None


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _info(status: os.stat_result) -> FileVersion:
    return FileVersion(status.st_size, str(status.st_mtime_ns), status.st_mtime)


def _next_step(buffers: Sequence[memoryview], length: int) -> Sequence[memoryview]:
    """What one call should fill of these `length` bytes."""
    return buffers if length <= _STEP_BYTES else first(buffers, _STEP_BYTES)


def position_lock(descriptor: int) -> threading.Lock:
    """The lock for using the descriptor's one position. Windows reads only there, so threads take turns."""
    return _seek_locks().setdefault(descriptor, threading.Lock())


def _read_at(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, buffers, offset)
    count = 0
    with position_lock(descriptor), open(descriptor, "rb", buffering=0, closefd=False) as file:
        file.seek(offset)
        for buffer in buffers:
            count += (filled := file.readinto(buffer))
            if filled < len(buffer):
                break
    return count


def read_exactly(descriptor: int, offset: int, buffers: Sequence[memoryview], length: int) -> bool:
    """Fill `buffers` from `offset`; False if the file ends first. Threads may share the descriptor."""
    while count := _read_at(descriptor, _next_step(buffers[:_MOST_BUFFERS], length), offset):
        if count == length:
            return True
        check_cancelled()
        offset, length, buffers = offset + count, length - count, after(buffers, count)
    return False


def _read_ranges(descriptor: int, starts: Sequence[int], stops: Sequence[int], buffer: memoryview) -> bool:
    read, at = getattr(os, "preadv", _read_at), 0
    for start, stop in zip(starts, stops):
        part = [buffer[at : (at := at + stop - start)]]
        if read(descriptor, part, start) < stop - start and not read_exactly(
            descriptor, start, part, stop - start
        ):
            return False
    return True


class LocalFile(File):
    """A file that each read opens anew: a replaced one is noticed, and many shards hold no descriptors."""

    _seen: tuple[int, int, int] | None = None

    def _check(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if (now := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._seen:
            return
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"cannot read {self.url}: it is a pipe or a device, and ckptio needs a file")
        self._pin = self._pin or _info(status)
        if self._seen not in (None, now) or _info(status) != self._pin:
            raise self.changed("was cut short" if status.st_size < self.size else "was replaced or changed")
        self._seen = now

    def _read(self, read: Callable[..., bool], *args: Any) -> None:
        """Open the file, `read` from its descriptor, and check that it was the pinned version."""
        try:
            # Opening a pipe must not wait for a writer, and Windows must not translate line ends.
            descriptor = os.open(self.path, getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
            try:
                whole = read(descriptor, *args)
                self._check(descriptor)
            finally:
                os.close(descriptor)
        except (OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and self._pin:
                raise self.changed("was deleted") from None
            is_folder = os.path.isdir(self.path)  # Windows denies access to one.
            raise _error(
                "read", self.url, IsADirectoryError("it is a folder") if is_folder else error
            ) from None
        if not whole:
            raise self.changed("was cut short")

    def _read_head(self) -> bytes:
        self._read(lambda descriptor: True)
        return self.read(0, min(HEAD_BYTES, self.size))

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        self._read(read_exactly, offset, buffers, length)
        self.store.count(1, length)

    def read_ranges(self, starts: Sequence[int], stops: Sequence[int], buffer: memoryview) -> None:
        self.store.check_open()
        self._check_range(starts[0], stops[-1] - starts[0])
        self._read(_read_ranges, starts, stops, buffer)
        self.store.count(len(starts), len(buffer))


def _reserve(descriptor: int, size: int) -> None:
    """Ask for a file's blocks at once, which spares a third of the work of writing it. It is only a hint.

    `os.posix_fallocate` would give a half-written file its full length, and on some disks write it twice.
    """
    if sys.platform != "linux" or size < MIB:
        return
    import ctypes

    ctypes.CDLL(None).fallocate(descriptor, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


class LocalSink(Sink):
    def __init__(self, path: str, partial: str, size: int, fsync: bool, *, is_staged: bool = False) -> None:
        self._path, self._partial, self._size, self._fsync = path, partial, size, fsync
        self._written, self._flushing = size * is_staged, 0
        self._file: BinaryIO = io.BytesIO()
        self._is_staged = is_staged
        if not is_staged:
            with _explained("write", path):
                os.makedirs(os.path.dirname(partial), exist_ok=True)
                self._file = open(partial, "xb")  # noqa: SIM115
            _reserve(self._file.fileno(), size)

    def write(self, data: bytes | memoryview) -> None:
        with _explained("write", self._path):
            self._written += self._file.write(data)
            if self._fsync and self._written - self._flushing >= _WRITEBACK_BYTES:
                # Let the disk work while we do, so that the last fsync has little left.
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(self._file.fileno(), self._flushing, 0, os.POSIX_FADV_DONTNEED)
                self._flushing = self._written

    def stage(self) -> Staged:
        if not self._is_staged:
            with _explained("write", self._path):
                self._file.flush()
                if self._written < self._size:
                    self._file.truncate()  # gives back the blocks that were not needed
                if self._fsync:
                    os.fsync(self._file.fileno())
                self._file.close()
            self._is_staged = True
        name = os.path.relpath(self._partial, os.path.dirname(self._path))
        return Staged(self._written, with_slashes(name))

    def commit(self, expected: Expected | None = None) -> FileVersion:
        folder = os.path.dirname(self._path)
        self.stage()
        with _explained("write", self._path):
            if not os.path.exists(self._partial):
                raise NotFoundError(f"cannot write {self._path}: its unfinished file has been deleted")
            os.makedirs(folder, exist_ok=True)
            with _locked(folder):
                if os.path.isdir(self._path):
                    _remove_empty(self._path)
                found = _info(os.stat(self._path)) if os.path.exists(self._path) else None
                if expected and expected.info != found:
                    raise Conflict
                _rename(self._partial, self._path)
                info = _info(os.stat(self._path))
            if self._fsync:
                # Some network filesystems cannot sync a folder; their renames are already durable.
                with suppress(OSError), _closing(os.open(folder, os.O_RDONLY)) as descriptor:
                    os.fsync(descriptor)
            return info

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._partial)


def _rename(partial: str, path: str) -> None:
    try:
        os.replace(partial, path)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
            raise
        raise StorageError(
            f"cannot write {path}: its filesystem cannot rename files ({error.strerror}), which keeps a "
            "half-written one from being seen. If it is a mounted bucket, give the bucket's URL instead"
        ) from None


def _file_above(path: str) -> str | None:
    """The file that has the name of one of this path's folders."""
    above = os.path.dirname(path)
    while not os.path.lexists(above) and above != os.path.dirname(above):
        above = os.path.dirname(above)
    return above if os.path.isfile(above) else None


def _remove_empty(top: str) -> None:
    """Remove a folder that has no file in it at any depth, to make way for a file of its name."""
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Keep other writers out between a test and a rename. Windows and some network filesystems cannot."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = stack.enter_context(_closing(os.open(folder, os.O_RDONLY)))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not be enough, if a child was forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


class LocalStore(Store):
    file_class = LocalFile
    remote = False
    writable = True

    def url(self, path: str) -> str:
        return path

    def split(self, path: str) -> tuple[str, str]:
        """The folder and the name. On Windows, C:/ keeps its slash, as C: alone is the current folder."""
        return os.path.split(path)

    def identities(self, path: str) -> set[str]:
        folder, name = os.path.split(path)
        real = os.path.join(os.path.realpath(folder), name), os.path.realpath(path)
        found = set(map(with_slashes, real))
        # Bind mounts and disks that ignore case give one entry several paths. A hard link is another entry.
        with suppress(OSError, ValueError):
            parent, own = os.stat(folder), os.lstat(path)
            found.add(f"{parent.st_dev} {parent.st_ino} {own.st_ino} {name.casefold()}")
        return found

    def list(self, path: str) -> Listing:
        listing = Listing()
        with (
            _explained("list", path),
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(path) as entries,
        ):
            for entry in entries:
                try:
                    if not entry.is_dir():
                        listing.files[entry.name] = _info(entry.stat())
                    elif not entry.is_symlink() or not _leads_back(entry.path):
                        listing.folders.append(entry.name)
                except OSError as error:
                    # A broken link is listed, so that reading it names it. A file deleted meanwhile is not.
                    if entry.is_symlink():
                        listing.files[entry.name] = FileVersion(0, "")
                    elif not isinstance(error, FileNotFoundError):
                        raise
        return listing

    def _names_in(self, folder: str) -> Iterable[str]:
        with _explained("list", folder), suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(folder)
        return ()

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        # Where an old file still has the name of this one's folder, it is written beside that file.
        return LocalSink(path, self.partial_path(_file_above(path) or path), size, fsync)

    def check_writable(self, path: str) -> None:
        if file := _file_above(path):
            raise StorageError(f"cannot write {path}: {file} is a file, and not a folder")

    def resume(self, path: str, staged: Staged, *, fsync: bool) -> Sink:
        return LocalSink(path, self.staged_path(path, staged.name), staged.size, fsync, is_staged=True)

    def delete(self, path: str) -> None:
        with _explained("delete", path), suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


def _leads_back(link: str) -> bool:
    """Whether a linked folder is one that the path to it has already passed through."""
    folder = link
    while folder != (folder := os.path.dirname(folder)):
        if os.path.samefile(folder, link):
            return True
    return False
