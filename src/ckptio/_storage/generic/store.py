"""Any fsspec filesystem, through its own calls, with a length and a version check on every read."""

import io
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from glob import has_magic
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from ckptio._core.errors import AccessDeniedError, Error, NotFoundError, SourceChangedError, StorageError
from ckptio._core.limits import Limits
from ckptio._storage.addresses import Address
from ckptio._storage.buffers import scatter
from ckptio._storage.chains import Chain, links_of
from ckptio._storage.cloud import azure_address
from ckptio._storage.endpoints import endpoint_name
from ckptio._storage.generic.instances import Instances, innermost, protocols_of, turn_at
from ckptio._storage.generic.versions import Details, describe, forget_listings, has_pin, pin_of
from ckptio._storage.local import LocalStore
from ckptio._storage.redact import redact, shown
from ckptio._storage.store import (
    HEAD_BYTES,
    Conflict,
    Expected,
    File,
    FileVersion,
    Listing,
    Location,
    Sink,
    Staged,
    Store,
)

# Those of FTP, SSH and SMB, which one URL may spell out and another leave out.
_USUAL_PORTS = (None, 21, 22, 445)


@contextmanager
def translate_errors(action: str, url: str) -> Iterator[None]:
    """Turn whatever a filesystem raises into our errors."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        # fsspec's HTTP filesystem reports every failure as a missing file.
        status = getattr(error, "status", None) or getattr(error.__cause__, "status", None)
        cause = redact(error.__cause__ if status and error.__cause__ else error) or type(error).__name__
        # gcsfs gives a 403 as a plain OSError, known only by its first word.
        if isinstance(error, PermissionError) or status in (401, 403) or cause.startswith("Forbidden"):
            raise AccessDeniedError(f"cannot {action} {url}: access denied ({cause})") from None
        if isinstance(error, FileNotFoundError | NotADirectoryError) and status in (None, 404):
            raise NotFoundError(f"cannot {action} {url}: not found ({cause})") from None
        raise StorageError(f"cannot {action} {url}: {cause}") from None


def _azure_endpoint(fs: Any) -> str:
    """Where an adlfs filesystem connects; empty for any other."""
    return Address.parse(getattr(getattr(fs, "service_client", None), "url", "")).shown


def check_account(url: str, fs: Any) -> None:
    """Refuse adlfs if it has put a connection string before the account that the address names."""
    link, inner = links_of(url)[-1], innermost(fs, "")[0]
    if Address.parse(link).kind == "az" and (endpoint := _azure_endpoint(inner)):
        settings = {"connection_string": inner.connection_string, "account_host": endpoint}
        account = azure_address.account_named_in(settings | {"account_name": inner.account_name})
        azure_address.AzureAddress.parse(link).check(account, endpoint, "the filesystem's connection")


class FsspecFile(File):
    store: "FsspecStore"

    def _read_head(self) -> bytes:
        self._pin = self._pin or pin_of(self.store.describe(self.path))
        return self.read(0, min(HEAD_BYTES, self.size))

    def _check_version(self) -> None:
        try:
            details = self.store.describe(self.path)
        except NotFoundError:
            raise self.store.gone(self) from None
        if not has_pin(details, self.pin):
            raise self.changed()

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        try:
            with self.store.turn, translate_errors("read", self.url):
                data = self.store.fs.cat_file(self.path, start=offset, end=offset + length)
        except NotFoundError:
            raise self.store.gone(self) from None
        except StorageError:
            # Not every filesystem says in its error that the file is gone, or is now too short.
            try:
                self._check_version()
            except SourceChangedError:
                raise
            except StorageError:
                pass
            raise
        self.store.count(1, len(data))
        self._check_version()
        if len(data) != length:
            raise StorageError(f"cannot read {self.url}: asked for {length:,} bytes and got {len(data):,}")
        scatter(data, buffers)


class FsspecStore(Store):
    """The reading half of a store, for whichever filesystem `fs` gives."""

    def __init__(self, root: str, limits: Limits) -> None:
        """`root` is the URL that led to the filesystem; where it is empty, the files are not portable."""
        super().__init__(limits)
        self._chain = Chain.parse(root)
        self.portable = bool(root) and shown(root) == root
        # Kept, so that unpickling a file needs no filesystem and thus no connection.
        self._urls: dict[str, str] = {}
        self._stamped: dict[str, tuple[object, Details]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stamped": {}}

    @property
    @abstractmethod
    def fs(self) -> Any:
        """The filesystem that this process may use."""

    @property
    def turn(self) -> AbstractContextManager[Any]:
        return turn_at(self.fs)

    def url(self, path: str) -> str:
        if path not in self._urls:
            chain = self._chain
            url = chain.with_host(path) or (
                self.fs.unstrip_protocol(path) if chain.is_plain else chain.with_path(path)
            )
            # Where the root has no secret, what looks like one is part of a file's name.
            self._urls[path] = url if self.portable else shown(url)
        return self._urls[path]

    def gone(self, file: File) -> Error:
        return file.changed("was deleted")

    def describe(self, path: str) -> Details:
        with self.turn, translate_errors("read", self.url(path)):
            details = describe(self.fs, path, self._stamped)
        if details.get("type") == "directory":
            raise NotFoundError(f"cannot read {self.url(path)}: it is a folder")
        if details.get("size") is None:
            raise StorageError(f"cannot read {self.url(path)}: its filesystem does not give its size")
        return details

    def list(self, path: str) -> Listing:
        listing = Listing()
        with suppress(NotFoundError), self.turn, translate_errors("list", self.url(path)):
            forget_listings(self.fs, path)
            self.count(1)
            for details in self.fs.ls(path, detail=True):
                if details["name"].strip("/") != path.strip("/"):
                    name = self.split(details["name"].rstrip("/"))[1]
                    if details["type"] == "directory":
                        listing.folders.append(name)
                    else:
                        listing.files[name] = pin_of(details)
        return listing


class GenericSink(Sink):
    """Writes under a temporary name, since closing an fsspec file publishes it even after an error."""

    def __init__(self, store: "GenericStore", path: str, staged: Staged | None = None) -> None:
        self._store, self._path, self._url = store, path, store.url(path)
        self._partial = store.staged_path(path, staged.name) if staged else store.partial_path(path)
        self._file: Any = io.BytesIO()
        self._size = staged.size if staged else 0
        if staged:
            store.describe(self._partial)  # Not every filesystem's `mv` says that a file is missing.
            return
        with store.turn, translate_errors("write", self._url):
            with suppress(FileExistsError):
                store.fs.makedirs(store.split(path)[0], exist_ok=True)
            self._file = store.fs.open(self._partial, "wb")

    def write(self, data: bytes | memoryview) -> None:
        with self._store.turn, translate_errors("write", self._url):
            self._file.write(data)
        self._size += len(data)

    def stage(self) -> Staged:
        with self._store.turn, translate_errors("write", self._url):
            self._file.close()
        return Staged(self._size, self._store.split(self._partial)[1])

    def commit(self, expected: Expected | None = None) -> FileVersion:
        fs = self._store.fs
        self.stage()
        # fsspec has no conditional move, so this leaves a moment for another writer.
        if expected and expected.info != Location(self._store, self._path).stat():
            raise Conflict
        with self._store.turn, translate_errors("write", self._url):
            if has_magic(self._partial) or has_magic(self._path):  # mv would read these as patterns
                fs.cp_file(self._partial, self._path)
                fs.rm_file(self._partial)
            else:
                fs.mv(self._partial, self._path)
        return pin_of(self._store.describe(self._path))

    def abort(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(Error):
            self._store.delete(self._partial)


class GenericStore(FsspecStore):
    file_class = FsspecFile
    writable = True

    def __init__(self, fs: Any, root: str, limits: Limits) -> None:
        super().__init__(root, limits)
        self._instances = Instances(fs)
        self.portable &= "memory" not in protocols_of(fs)

    @property
    def fs(self) -> Any:
        return self._instances()

    def gone(self, file: File) -> Error:
        if "memory" in protocols_of(innermost(self.fs, "")[0]) and not self._instances.at_home:
            return StorageError(
                f"cannot read {file.url}: it is in the memory of another process. Put it on a disk or in "
                "an object store, or start the workers by fork after writing it"
            )
        return super().gone(file)

    def identities(self, path: str) -> set[str]:
        """The names of the file behind any caches, so that a source is known however it is reached."""
        fs, inner = innermost(self.fs, path)
        if isinstance(fs, LocalFileSystem):
            return LocalStore(self.limits).identities(os.path.abspath(inner))
        if "s3" in fs.protocol and hasattr(fs, "s3"):
            return {f"{endpoint_name(fs.s3.meta.endpoint_url)} s3://{inner}"}
        if "gcs" in protocols_of(fs) and hasattr(fs, "base"):
            return {f"{endpoint_name(fs.base)} gs://{inner}"}
        if endpoint := _azure_endpoint(fs):
            return {azure_address.identity(endpoint, inner)}
        url = shown(fs.unstrip_protocol(inner))
        if not isinstance(host := getattr(fs, "host", None), str):
            return {url}
        port = fs.storage_options.get("port")
        return {f"{endpoint_name(f'//{host}' if port in _USUAL_PORTS else f'//{host}:{port}')} {url}"}

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        return GenericSink(self, path)

    def resume(self, path: str, staged: Staged, *, fsync: bool) -> Sink:
        return GenericSink(self, path, staged)

    def delete(self, path: str) -> None:
        with suppress(NotFoundError), self.turn, translate_errors("delete", self.url(path)):
            self.fs.rm_file(path)
