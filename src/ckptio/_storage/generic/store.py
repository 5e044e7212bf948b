"""Any fsspec filesystem, through its own calls, under our retries and our checks of length and version."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from glob import has_magic
from itertools import count
from typing import Any, TypeVar

from ckptio._addresses.chains import Chain
from ckptio._addresses.parts import KINDS
from ckptio._addresses.redact import redact, shown
from ckptio._core.errors import (
    AccessDeniedError,
    Error,
    NotFoundError,
    StorageError,
    UnsupportedError,
    warn,
)
from ckptio._core.limits import Limits
from ckptio._core.process import process_lock
from ckptio._core.workers import uncancellable
from ckptio._storage.buffers import scatter
from ckptio._storage.generic import quirks
from ckptio._storage.generic.instances import Instances, innermost, is_in_memory, protocols_of, turn_at
from ckptio._storage.generic.versions import Details, describe, has_pin, listed, pin_of
from ckptio._storage.retry import (
    MAX_BAD_REPLIES,
    BadReplyError,
    Retry,
    RetryableError,
    causes,
    is_passing,
    status_of,
)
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
    UploadLostError,
)

R = TypeVar("R")


def _translated(failure: str, error: Exception) -> Exception:
    """Our error for one of a filesystem's. It is a `RetryableError` if another attempt may help."""
    # fsspec's HTTP filesystem reports every failure as a missing file, with the real one as its cause.
    real = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status, cause = status_of(real), redact(real) or type(real).__name__
    # gcsfs and pyarrow give a 403 as a plain OSError, known only by its words.
    if (
        isinstance(real, PermissionError)
        or status in (401, 403)
        or re.search("^Forbidden|ACCESS_DENIED", cause)
    ):
        return AccessDeniedError(f"{failure}: access denied ({cause})")
    if any(is_passing(each) or quirks.is_broken(each) for each in causes(real)):
        return RetryableError(cause)
    lasting = StorageError(f"{failure}: {cause}")
    if isinstance(real, TypeError):
        return lasting
    if isinstance(error, FileNotFoundError | NotADirectoryError) and status in (0, 404):
        return NotFoundError(f"{failure}: not found ({cause})")
    return BadReplyError(lasting) if isinstance(error, OSError) and not status else lasting


class FsspecFile(File):
    """Its filesystem cannot read a given version, so a look at the file after some reads confirms them."""

    store: "GenericStore"

    def __init__(self, store: Store, path: str, pin: FileVersion | None) -> None:
        super().__init__(store, path, pin)
        self._clock, self._confirmed, self._confirming = count(1), 0, process_lock()

    def _read_head(self) -> bytes:
        head = self.read(0, min(HEAD_BYTES, self.look_up().size))
        if head.startswith(b"\x1f\x8b") and self.path.endswith((".json", ".txt")):
            raise StorageError(
                f"cannot read {self.url}: it is stored with gzip encoding, which this filesystem does not "
                "undo. Store it uncompressed"
            )
        return head

    def look_up(self) -> FileVersion:
        self._pin = self._pin or pin_of(self.store.describe(self.path))
        return self._pin

    def _check(self, fs: Any) -> None:
        try:
            if not has_pin(describe(fs, self.path, self.store.stamped), self.pin):
                raise self.changed()
        except FileNotFoundError as error:
            if isinstance(_translated("", error), NotFoundError):
                raise self.store.gone(self) from None
            raise

    def _confirm(self, ended: int) -> None:
        """Raise unless the file has been seen unchanged since that tick of the clock."""
        with self._confirming():
            if self._confirmed < ended:
                began = next(self._clock)
                self.store.call("read", self.path, self._check)
                self._confirmed = began

    def _get(self, start: int, end: int, fs: Any) -> bytes:
        data: bytes = quirks.read_range(fs, self.path, start, end)
        self.store.count(nbytes=len(data))
        if len(data) != end - start:
            raise BadReplyError(f"asked for {end - start:,} bytes and got {len(data):,}")
        return data

    def read_unconfirmed(self, offset: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        self._check_range(offset, length := sum(map(len, buffers)))
        try:
            if length:
                scatter(
                    self.store.call("read", self.path, partial(self._get, offset, offset + length)), buffers
                )
        except NotFoundError:
            raise self.store.gone(self) from None
        except StorageError:
            # Not every filesystem says in its error that the file is gone, or is now too short.
            with suppress(RetryableError):
                self.store.attempt("read", self.path, self._check)
            raise
        return partial(self._confirm, next(self._clock))

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        self.read_unconfirmed(offset, buffers)()

    def sibling(self, name: str) -> File:
        if quirks.version_in(self.store.fs, self.path):
            raise UnsupportedError(
                "it is one version of a file, which does not say which versions of the other files go with it"
            )
        return super().sibling(name)


class GenericSink(Sink):
    """Writes under a temporary name, since closing an fsspec file publishes it even after an error."""

    def __init__(self, store: "GenericStore", path: str, staged: Staged | None = None) -> None:
        self._store, self._path = store, path
        self._partial = store.staged_path(path, staged.name) if staged else store.partial_path(path)
        self._size = staged.size if staged else 0
        self._file: Any = None if staged else store.call("write", path, self._open)

    def _open(self, fs: Any) -> Any:
        # An object store has no folders, and asking for one would create the bucket or leave a marker.
        if protocols_of(innermost(fs, "")[0]).isdisjoint(KINDS):
            with suppress(FileExistsError):
                fs.makedirs(self._store.split(self._path)[0], exist_ok=True)
        return fs.open(self._partial, "wb")

    def _send(self, step: Callable[[], object]) -> None:
        try:
            self._store.attempt("write", self._path, lambda _: step())
        except RetryableError as error:  # Nothing says how much of it the file has taken.
            cause = (
                error.cause
                if isinstance(error.cause, Error)
                else f"cannot write {self._store.url(self._path)}: {error}"
            )
            raise UploadLostError(str(cause)) from None

    def write(self, data: bytes | memoryview) -> None:
        self._send(partial(self._file.write, data))
        self._size += len(data)

    def stage(self) -> Staged:
        if self._file is not None:
            self._send(self._file.close)
            self._file = None
        return Staged(self._size, self._store.split(self._partial)[1])

    def _move(self, fs: Any) -> Any:
        if has_magic(self._partial) or has_magic(self._path):  # fsspec's own mv would read these as patterns
            with suppress(NotImplementedError):
                fs.cp_file(self._partial, self._path)
                return fs.rm_file(self._partial)
        return fs.mv(self._partial, self._path)

    def commit(self, expected: Expected | None = None) -> FileVersion:
        store = self._store
        self.stage()
        # Not every filesystem's `mv` says that a file is missing, nor every `close` that it is short.
        if (size := store.describe(self._partial)["size"]) != self._size:
            raise UploadLostError(
                f"cannot write {store.url(self._path)}: {size:,} of {self._size:,} bytes arrived"
            )
        # fsspec has no conditional move, so this leaves a moment for another writer.
        if expected and expected.info != Location(store, self._path).stat():
            raise Conflict
        # The reply to a move may be lost, and the next try then finds nothing to move.
        old = expected.info if expected else Location(store, self._path).stat()
        try:
            store.call("write", self._path, self._move)
        except StorageError:
            new = Location(store, self._path).stat()
            if new is None or new == old or new.size != self._size or Location(store, self._partial).stat():
                raise
        return pin_of(store.describe(self._path))

    def abort(self) -> None:
        with suppress(Exception):
            self._file.close()
        with suppress(Error), uncancellable():
            self._store.delete(self._partial, cleanup=True)


class GenericStore(Store):
    file_class = FsspecFile
    writable = True

    def __init__(self, fs: Any, root: str, limits: Limits) -> None:
        """`root` is the URL that led to the filesystem; where it is empty, the files are not portable."""
        super().__init__(limits)
        self._instances, self._chain = Instances(fs), Chain.parse(root)
        self.portable = bool(root) and shown(root) == root and "memory" not in protocols_of(fs)
        self._has_answered = False
        # Kept, so that unpickling a file needs no filesystem and thus no connection.
        self._urls: dict[str, str] = {}
        self.stamped: dict[str, tuple[object, Details]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"stamped": {}}

    @property
    def fs(self) -> Any:
        """The filesystem that this process may use."""
        return self._instances()

    @property
    def turn(self) -> AbstractContextManager[Any]:
        return turn_at(self.fs)

    def attempt(self, action: str, path: str, function: Callable[[Any], R]) -> R:
        """Call `function` with the filesystem, once, and turn whatever it raises into our errors."""
        with self.turn:
            try:
                result = function(self.fs)
            except (Error, RetryableError):
                raise
            except Exception as error:
                ours = _translated(f"cannot {action} {self.url(path)}", error)
                if type(ours) is RetryableError:
                    # A host that has never answered is more likely mistyped than briefly down.
                    is_down = any(isinstance(each, ConnectionRefusedError) for each in causes(error))
                    ours.tries = MAX_BAD_REPLIES * (is_down and not self._has_answered)
                    quirks.reconnect(self.fs)
                raise ours from None
        self._has_answered = True
        return result

    def call(self, action: str, path: str, function: Callable[[Any], R], *, cleanup: bool = False) -> R:
        """`attempt` it until it succeeds. Each attempt counts as a request."""

        def counted() -> R:
            self.count(1)
            return self.attempt(action, path, function)

        return Retry(self, action, self.url(path), cleanup=cleanup).run(counted)

    def close(self) -> None:
        super().close()
        if opener := getattr(self._instances.original, "opener", None):
            opener.close()

    def use_cache(self, setting: object) -> None:
        if setting:
            warn("cache= does not apply to what is read through fsspec, which has simplecache:: for that")

    def url(self, path: str) -> str:
        if path not in self._urls:
            chain = self._chain
            if not chain.link:
                url = quirks.url_of(self.fs, path)
            elif not (url := chain.with_host(path) or ""):
                url = self.fs.unstrip_protocol(path) if chain.is_plain else chain.with_path(path)
            # Where the root has no secret, what looks like one is part of a file's name.
            self._urls[path] = url if self.portable else shown(url)
        return self._urls[path]

    def split(self, path: str) -> tuple[str, str]:
        return super().split(path.removesuffix(quirks.version_in(self.fs, path)) if "?" in path else path)

    def gone(self, file: File) -> Error:
        if is_in_memory(self.fs) and not self._instances.at_home:
            return StorageError(
                f"cannot read {file.url}: it is in the memory of another process. Put it on a disk or in "
                "an object store, or start the workers by fork after writing it"
            )
        return file.changed("was deleted")

    def describe(self, path: str) -> Details:
        details = self.call("read", path, partial(describe, path=path, stamped=self.stamped))
        if details.get("type") == "directory":
            raise NotFoundError(f"cannot read {self.url(path)}: it is a folder")
        if details.get("size") is None:
            raise StorageError(f"cannot read {self.url(path)}: its filesystem does not give its size")
        return details

    def list(self, path: str) -> Listing | None:
        if not quirks.can_list(self.fs):
            return None
        listing = Listing()
        with suppress(NotFoundError):
            for details in (
                ()
                if quirks.version_in(self.fs, path)
                else self.call("list", path, partial(listed, path=path))
            ):
                if details["name"].strip("/") != path.strip("/"):
                    name = self.split(details["name"].rstrip("/"))[1]
                    if details["type"] == "directory":
                        listing.folders.append(name)
                    else:
                        listing.files[name] = pin_of(details)
        return listing

    def identities(self, path: str) -> set[str]:
        return quirks.identities(self.fs, path)

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        return GenericSink(self, path)

    def resume(self, path: str, staged: Staged, *, fsync: bool) -> Sink:
        return GenericSink(self, path, staged)

    def delete(self, path: str, *, cleanup: bool = False) -> None:
        try:
            self.call("delete", path, lambda fs: fs.rm_file(path), cleanup=cleanup)
        except StorageError as error:
            # FTP has one answer for a missing file and for a forbidden one.
            if cleanup or (not isinstance(error, NotFoundError) and Location(self, path).stat()):
                raise
