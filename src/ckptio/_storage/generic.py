"""Any fsspec filesystem, through its own calls, with a length and a version check on every read."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from glob import has_magic
from typing import Any

from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from ckptio._model.errors import AccessDeniedError, Error, NotFoundError, StorageError
from ckptio._model.limits import Limits
from ckptio._storage.endpoints import endpoint_name
from ckptio._storage.local import LocalStore
from ckptio._storage.redact import redact
from ckptio._storage.store import (
    HEAD_BYTES,
    Conflict,
    Expected,
    File,
    Info,
    Listing,
    Location,
    Sink,
    Store,
    scatter,
)

_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "CRC",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)
_ONE_CONNECTION = {"ftp", "sftp", "ssh", "smb"}


@contextmanager
def explained(action: str, url: str) -> Iterator[None]:
    """Turn whatever a filesystem raises into our errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        # fsspec's HTTP filesystem reports every failure as a missing file.
        status = getattr(error, "status", None) or getattr(error.__cause__, "status", None)
        cause = redact(error.__cause__ if status and error.__cause__ else error) or type(error).__name__
        if isinstance(error, PermissionError) or status in (401, 403):
            raise AccessDeniedError(f"cannot {action} {url}: access denied ({cause})") from None
        if isinstance(error, FileNotFoundError | NotADirectoryError) and status in (None, 404):
            raise NotFoundError(f"cannot {action} {url}: not found ({cause})") from None
        raise StorageError(f"cannot {action} {url}: {cause}") from None


def _info(details: dict[str, Any]) -> Info:
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    # Some filesystems give a time as a number in one call and as a datetime in another.
    return Info(
        details.get("size") or 0, str(version.timestamp() if hasattr(version, "timestamp") else version)
    )


class GenericFile(File):
    store: "GenericStore"

    def _read_head(self) -> bytes:
        self._pin = self._pin or self.store.stat(self.path)
        return self.read(0, min(HEAD_BYTES, self.size))

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        try:
            with self.store.turn, explained("read", self.url):
                data = self.store.fs.cat_file(self.path, start=offset, end=offset + length)
            self.store.count(1, len(data))
            if self.store.stat(self.path) != self.pin:
                raise self.changed()
        except NotFoundError:
            raise self.changed("was deleted") from None
        if len(data) != length:
            raise StorageError(f"cannot read {self.url}: asked for {length:,} bytes and got {len(data):,}")
        scatter(data, buffers)


class GenericSink(Sink):
    """Written under a temporary name, since closing an fsspec file publishes it even after an error."""

    def __init__(self, store: "GenericStore", path: str) -> None:
        self._store, self._path, self._partial = store, path, store.partial_path(path)
        self._url = store.url(path)
        with store.turn, explained("write", self._url):
            with suppress(FileExistsError):
                store.fs.makedirs(store.split(path)[0], exist_ok=True)
            self._file = store.fs.open(self._partial, "wb")

    def write(self, data: bytes | memoryview) -> None:
        with self._store.turn, explained("write", self._url):
            self._file.write(data)

    def commit(self, expected: Expected | None = None) -> Info:
        fs = self._store.fs
        with self._store.turn, explained("write", self._url):
            self._file.close()
        # fsspec has no conditional move, so this leaves a moment for another writer.
        if expected and expected.info != Location(self._store, self._path).stat():
            raise Conflict
        with self._store.turn, explained("write", self._url):
            if has_magic(self._partial) or has_magic(self._path):  # mv would read these as patterns
                fs.cp_file(self._partial, self._path)
                fs.rm_file(self._partial)
            else:
                fs.mv(self._partial, self._path)
        return self._store.stat(self._path)

    def abort(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(Error):
            self._store.delete(self._partial)


class GenericStore(Store):
    def __init__(self, fs: Any, root: tuple[str, str] | None, limits: Limits) -> None:
        """`root` is the path that a URL led to, and that URL; without one the files are not portable."""
        super().__init__(limits)
        self.fs, self._root = fs, root
        self.portable = root is not None and redact(root[1]) == root[1]
        protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        self.portable &= "memory" not in protocols
        # These share one file or one connection between calls.
        serial = isinstance(fs, AbstractArchiveFileSystem | CachingFileSystem) or protocols & _ONE_CONNECTION
        self.turn: AbstractContextManager[Any] = threading.RLock() if serial else nullcontext()

    def url(self, path: str) -> str:
        if self._root and "::" in self._root[1]:
            # In a chain, the path belongs to the first link that has one.
            root, chain = self._root[0].lstrip("/"), self._root[1].split("::")
            at = next((i for i, link in enumerate(chain) if "://" in link), 0)
            chain[at] = chain[at].rstrip("/").removesuffix(root) + path.lstrip("/")
            return redact("::".join(chain))
        return redact(self.fs.unstrip_protocol(path))

    def identities(self, path: str) -> set[str]:
        """Those of the file behind any caches, so that a source is known however it is reached."""
        fs, inner = self.fs, path
        while isinstance(fs, CachingFileSystem | DirFileSystem):
            fs, inner = fs.fs, fs._join(inner) if isinstance(fs, DirFileSystem) else inner
        if isinstance(fs, LocalFileSystem):
            return LocalStore(self.limits).identities(fs._strip_protocol(inner))
        if "s3" in fs.protocol and hasattr(fs, "s3"):
            return {f"{endpoint_name(fs.s3.meta.endpoint_url)} s3://{fs._strip_protocol(inner)}"}
        return {redact(fs.unstrip_protocol(inner))}

    def new_file(self, path: str, pin: Info | None) -> File:
        return GenericFile(self, path, pin)

    def stat(self, path: str) -> Info:
        with self.turn, explained("read", self.url(path)):
            self.fs.invalidate_cache(path)
            details = self.fs.info(path)
        if details.get("type") == "directory":
            raise NotFoundError(f"cannot read {self.url(path)}: it is a folder")
        if details.get("size") is None:
            raise StorageError(f"cannot read {self.url(path)}: its filesystem does not give its size")
        return _info(details)

    def list(self, path: str) -> Listing:
        listing = Listing()
        with suppress(NotFoundError), self.turn, explained("list", self.url(path)):
            self.fs.invalidate_cache(path)
            self.count(1)
            for details in self.fs.ls(path, detail=True):
                if details["name"].strip("/") != path.strip("/"):
                    name = self.split(details["name"].rstrip("/"))[1]
                    if details["type"] == "directory":
                        listing.folders.append(name)
                    else:
                        listing.files[name] = _info(details)
        return listing

    def check_writable(self, path: str) -> None:
        pass

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        return GenericSink(self, path)

    def delete(self, path: str) -> None:
        with suppress(NotFoundError), self.turn, explained("delete", self.url(path)):
            self.fs.rm_file(path)
