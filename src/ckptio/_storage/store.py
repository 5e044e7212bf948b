"""What every kind of storage provides: pinned files, listings and atomic sinks."""

import os
import posixpath
import re
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary, ref

from ckptio._addresses.chains import is_url
from ckptio._core import watch
from ckptio._core.blobs import Source
from ckptio._core.errors import (
    FormatError,
    NotFoundError,
    SourceChangedError,
    StorageError,
    UnsupportedError,
    quote,
)
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node
from ckptio._core.process import process_lock
from ckptio._core.ranges import merged
from ckptio._core.sizes import KIB, MIB
from ckptio._core.workers import CONNECTIONS, HEADER_THREADS, check_cancelled, parallel_map

HEAD_BYTES = 256 * KIB
# Twice as many as are parsed at once. Older ones are let go, or a thousand shards would keep 256 MiB.
_MOST_HEADS = 2 * HEADER_THREADS
PARTIAL_SUFFIX = ".ckptio-partial"
# S3's rules for multipart uploads.
MOST_PARTS, LEAST_PART = 10_000, 5 * MIB


class CopyRefused(Exception):
    """The store will not assemble this file from copies; it must be streamed."""


class NotUnpacked(UnsupportedError):
    """A compressed archive was to be read, in a store that `unpacks` none."""


class Conflict(Exception):
    """A commit found another file at its name than it expected. The sink can still commit."""


class UploadLostError(NotFoundError):
    """What a sink has sent is of no more use, and the file must be sent again from its start."""


@dataclass(frozen=True, slots=True)
class FileVersion:
    size: int
    version: str
    """Changes when the content does; empty if the store gives no such thing."""
    modified: float = field(default=0.0, compare=False)
    """When it was written, in seconds since 1970. Listings give it; 0 means that it is not known."""


class Expected(NamedTuple):
    """The condition of a commit: this version of the file is at its name, or with None, nothing is."""

    info: FileVersion | None


@dataclass
class Listing:
    files: dict[str, FileVersion] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)


class KnownListings(Protocol):
    """Listings that are at hand, and that spare a store its requests."""

    def listing(self, folder: "Location") -> Listing | None: ...

    def lacks(self, file: "Location") -> bool: ...


@dataclass(frozen=True)
class Staged:
    """A whole file that a store holds unseen. It is plain data, so any later process can commit it."""

    size: int
    name: str
    """Of its hidden file, from the folder that it is to appear in; or of its upload."""
    writer: str = ""
    parts: Sequence[Any] = ()


class Sink(ABC):
    """A file being written. Nothing appears at its name before `commit`."""

    @abstractmethod
    def write(self, data: bytes | memoryview) -> None:
        """Append `data`, which the caller must not change afterwards."""

    def expect(self, length: int) -> None:
        """Announce that `length` bytes will be written before the next `copy`."""
        raise CopyRefused

    def copy(self, source: "File", offset: int, length: int) -> None:
        """Append a range of a file that the store `can_copy`, without its bytes passing through us."""
        raise CopyRefused

    @abstractmethod
    def stage(self) -> Staged:
        """Store all the data, still unseen. The commit is then short, and sends none."""

    @abstractmethod
    def commit(self, expected: Expected | None = None) -> FileVersion:
        """Publish the file, or raise `Conflict`. Where it can, the store tests and changes in one step."""

    @abstractmethod
    def abort(self) -> None:
        """Remove every trace, as far as the store allows. It does not raise."""


class Store(ABC):
    """One use of a filesystem: its credentials, its limits, and a count of its traffic."""

    file_class: type["File"]
    remote = True
    writable = False
    portable = True
    """Whether another process can reach these files from their URLs and its own credentials."""
    copies = False
    """Whether the store is believed to assemble files from ranges of its own."""
    stages_in_files = True
    """Whether what is staged is a hidden file, which can be read."""
    shares_worker = False
    """Whether so many files are written at once that each need not hide its own waiting."""
    unpacks = True
    """Whether a compressed tar in it may be read, which takes a pass over all of that."""
    is_unpacked = False
    """Whether its files lie in a temporary copy, which another process would have to make again."""
    is_watched = True
    """Whether a job's outcome rests on its answers. An archive's all follow from the archive's version."""
    tree: KnownListings | None = None
    """A listing that was made a moment ago. Only a store that writes nothing may go by it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = self.bytes = 0
        self.closed = False
        # Weak, so that a checkpoint that nobody closed still frees its headers and downloads.
        self._files: WeakValueDictionary[str, File] = WeakValueDictionary()
        self._with_heads: deque[ref[File]] = deque()
        self._lock = process_lock()

    def __getstate__(self) -> dict[str, Any]:
        """The options, without the files or the counts. Each pickled file brings its own pin."""
        return vars(self) | {"_files": None, "_with_heads": deque(), "requests": 0, "bytes": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _files=WeakValueDictionary())

    def count(self, requests: int = 0, nbytes: int = 0) -> None:
        watch.count(requests)
        with self._lock():
            self.requests += requests
            self.bytes += nbytes

    def note_head(self, file: "File") -> None:
        with self._lock():
            self._with_heads.append(ref(file))
            if len(self._with_heads) > _MOST_HEADS and (oldest := self._with_heads.popleft()()):
                oldest._head = None

    def use_cache(self, setting: object) -> None:  # noqa: B027
        """Apply the `cache` argument of `open`. Only the stores that speak HTTP keep copies."""

    def seen(self) -> watch.Dependencies:
        """Where to note an answer."""
        return watch.seen() if self.is_watched else watch.Dependencies()

    def check_open(self) -> None:
        if self.closed:
            raise StorageError("the checkpoint is closed: open it again to read it")
        check_cancelled()

    def close(self) -> None:
        self.closed = True
        for file in list(self._files.values()):
            file.release()

    def file(self, path: str, pin: FileVersion | None = None) -> "File":
        """The one `File` for this path. It costs no request."""
        with self._lock():
            file = self._files[path] = self._files.get(path) or self.new_file(path, pin)
            return file

    def new_file(self, path: str, pin: FileVersion | None) -> "File":
        """A `File` that shares no pin with any other, for a path that we ourselves change."""
        return self.file_class(self, path, pin)

    def join(self, folder: str, name: str) -> str:
        return posixpath.join(folder, name)

    def split(self, path: str) -> tuple[str, str]:
        return posixpath.split(path)

    def identities(self, path: str) -> set[str]:
        """Names of the place, such that two paths to one file share at least one."""
        return {self.url(path)}

    @abstractmethod
    def url(self, path: str) -> str:
        """The path as a URL that is safe to show."""

    @abstractmethod
    def list(self, path: str) -> Listing | None:
        """What is directly in a folder (nothing, if it is not one); None if the store cannot list."""

    def is_folder(self, path: str) -> bool:
        """Whether this is a folder even if it lists as empty."""
        return False

    def walk(self, path: str) -> Iterator[tuple[str, FileVersion]]:
        """Every file below a folder, by relative path. A folder's files all come together."""
        listing = self.list(path) or Listing()
        yield from sorted(listing.files.items())
        for folder in sorted(listing.folders):
            yield from ((f"{folder}/{name}", info) for name, info in self.walk(self.join(path, folder)))

    def check_writable(self, path: str) -> None:
        if not self.writable:
            raise UnsupportedError(
                f"cannot write to {self.url(path)}: write to a local folder or an object store"
            )

    def can_copy(self, source: "File") -> bool:
        return False

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        """Start a file of about `size` bytes, holding at most about `memory` of them at a time."""
        raise NotImplementedError

    def resume(self, path: str, staged: Staged, *, fsync: bool) -> Sink:
        """The sink that has `staged` this. Its commit raises `NotFoundError` if the data is gone."""
        raise NotImplementedError

    def staged_path(self, path: str, name: str) -> str:
        """The path of a hidden file by its `name` in a record, which is a stranger's text."""
        folder = self.split(path)[0]
        while name.startswith("../"):
            folder, name = self.split(folder)[0], name[3:]
        if "/" in name or not (is_relative(name) and name.endswith(PARTIAL_SUFFIX)):
            raise NotFoundError(f"cannot write {self.url(path)}: {quote(name)} is no staged file")
        return self.join(folder, name)

    def delete(self, path: str) -> None:
        """Remove just that file, if it exists."""
        raise NotImplementedError

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        """Remove what killed writers of these files left behind. `small` ones were written by `put`."""
        stems = {_stem(self.partial_path(path)) for path in (*paths, *small)}
        folders = {self.split(stem)[0] for stem in stems}
        found = [
            self.join(at, name)
            for at in folders
            for name in self._names_in(at)
            if name.endswith(PARTIAL_SUFFIX)
        ]
        parallel_map(
            self.delete, [path for path in found if _stem(path) in stems], CONNECTIONS if self.remote else 1
        )

    def _names_in(self, folder: str) -> Iterable[str]:
        return (self.list(folder) or Listing()).files

    def partial_path(self, path: str) -> str:
        folder, name = self.split(path)
        # Short enough to fit wherever the name itself does.
        stem = f".{name[:40]}.{zlib.crc32(name.encode(errors='replace')):08x}"
        return self.join(folder, f"{stem}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")


def _stem(partial_path: str) -> str:
    """The part of a temporary name that is the same for every writer of a file."""
    return partial_path.removesuffix(PARTIAL_SUFFIX).rpartition(".")[0]


def is_relative(name: str) -> bool:
    """Whether a stranger's file name is sure to stay inside its folder."""
    parts = name.replace("\\", "/").split("/")
    # To Windows, a:b is a file on the drive a.
    has_drive = name[1:2] == ":" if os.name == "nt" else re.match(r"[a-zA-Z]:[/\\]", name)
    return not (".." in parts or "" in parts or has_drive or "\0" in name)


def check_relative(name: str) -> None:
    # A file that gives a chain as a name means another place by it.
    if not is_relative(name) or is_url(name):
        raise FormatError(f"it names the file {quote(name)}, which is not a plain path inside its own folder")


@dataclass(frozen=True)
class Location:
    """A path in a store, which may be a file, a folder or nothing yet."""

    store: Store
    path: str

    @property
    def url(self) -> str:
        return self.store.url(self.path)

    @property
    def name(self) -> str:
        return self.store.split(self.path)[1]

    @property
    def parent(self) -> "Location":
        return Location(self.store, self.store.split(self.path)[0])

    def __truediv__(self, name: str) -> "Location":
        return Location(self.store, self.store.join(self.path, name)) if name else self

    def __repr__(self) -> str:
        return f"Location({self.url!r})"

    def file(self, pin: FileVersion | None = None) -> "File":
        return self.store.file(self.path, pin)

    def current(self, pin: FileVersion | None = None) -> "File":
        return self.store.new_file(self.path, pin)

    def stat(self) -> FileVersion | None:
        """What is there now, if anything."""
        try:
            return self.current().pin
        except NotFoundError:
            return None

    def paths(self) -> list[str]:
        """Those of all the files below this folder."""
        return [path for path, _ in self.store.walk(self.path)]

    def list(self) -> Listing | None:
        noted, tree = self.store.seen(), self.store.tree
        try:
            listing = (tree.listing(self) if tree else None) or self.store.list(self.path)
        except StorageError:
            noted.has_gaps = True
            raise
        # The caller may go on to change its own.
        noted.listings.append((self, listing and Listing(listing.files, listing.folders)))
        return listing

    def identities(self) -> set[str]:
        return self.store.identities(self.path)

    def path_to(self, other: "Location") -> str | None:
        """The path from here down to `other`, which is empty if they are one place; None if there is none."""
        tops, places = self.identities(), other.identities()
        starts = [top.rstrip("/") + "/" for top in tops]
        paths = (place.removeprefix(top) for top in starts for place in places if place.startswith(top))
        return "" if tops & places else next(paths, None)

    def put(self, data: bytes, *, fsync: bool = True, expected: Expected | None = None) -> FileVersion:
        """Write a small file, whole or not at all."""
        with suppress(UploadLostError):
            return self._put(data, fsync, expected)
        return self._put(data, fsync, expected)

    def _put(self, data: bytes, fsync: bool, expected: Expected | None) -> FileVersion:
        sink = self.store.create(self.path, size=len(data), memory=64 * MIB, fsync=fsync)
        try:
            sink.write(data)
            return sink.commit(expected)
        except BaseException:
            sink.abort()
            raise


class File(Source):
    """The checked read: fill these buffers from this range of this version, or raise."""

    may_be_a_copy = False
    """Whether `check_whole` can have anything to do."""

    def __init__(self, store: Store, path: str, pin: FileVersion | None) -> None:
        self.store, self.path, self._pin = store, path, pin
        self.url, self.remote, self.limits = store.url(path), store.remote, store.limits
        self._head: bytes | None = None
        self._head_lock = process_lock()
        self.located: dict[Deferred, Node] = {}
        """Tensors of this file that cost a request to find, kept so that they cost it once."""

    @abstractmethod
    def _read_head(self) -> bytes:
        """Read up to `HEAD_BYTES`, and set `_pin` if it is unset."""

    @abstractmethod
    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None: ...

    def release(self) -> None:
        self._head = self.kept = None
        self.located.clear()

    def held_head(self) -> bytes:
        return self._head or b""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.store.file, (self.path, self._pin), {"pickles": self.pickles} if self.pickles else None

    def __repr__(self) -> str:
        return f"File({self.url!r})"

    @property
    def location(self) -> Location:
        return Location(self.store, self.path)

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def pin(self) -> FileVersion:
        if self._pin is None:
            self.head()
        assert self._pin is not None
        return self._pin

    @property
    def size(self) -> int:
        return self.pin.size

    def changed(self, how: str = "was replaced or changed") -> SourceChangedError:
        return SourceChangedError(f"{self.url} {how} after it was opened. Open it, or run the command, again")

    def head(self) -> bytes:
        with self._head_lock():
            if (head := self._head) is None:
                self.store.check_open()
                head = self._head = self._noted_head()
                self.store.note_head(self)
            return head

    def _noted_head(self) -> bytes:
        if self._pin is None and self.store.tree and self.store.tree.lacks(self.location):
            raise NotFoundError(f"cannot read {self.url}: not found")
        noted = self.store.seen()
        try:
            head = self._read_head()
        except NotFoundError:
            noted.files.append((self.location, None))
            raise
        except StorageError:
            noted.has_gaps = True
            raise
        noted.files.append((self.location, self._pin))
        return head

    def look_up(self) -> FileVersion:
        """The pin, for a caller that wants none of the content."""
        return self.pin

    def check_whole(self) -> None:
        """Raise if the bytes come from a copy that fails its hash. It may read all of that copy."""

    def _check_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise FormatError(
                f"{self.url} has {self.size:,} bytes, but its header points to bytes {offset:,} to "
                f"{offset + length:,}: it is cut short or damaged"
            )

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self.store.check_open()
        length = sum(map(len, buffers))
        self._check_range(offset, length)
        if length:
            self._fill(offset, buffers, length)

    def read(self, offset: int, length: int) -> bytes:
        self._check_range(offset, length)
        known = self.held_head()[offset : offset + length]
        if len(known) == length:
            return known
        rest = bytearray(length - len(known))
        self.read_into(offset + len(known), [memoryview(rest)])
        return known + rest

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        for offset, length in ranges:
            self._check_range(offset, length)
        found: dict[tuple[int, int], bytes] = {}

        def fetch(run: tuple[int, int, list[tuple[int, int]]]) -> None:
            start, stop, members = run
            data = self.read(start, stop - start)
            found.update({(at, n): data[at - start : at - start + n] for at, n in members})

        parallel_map(fetch, merged(sorted(set(ranges)), 32 * KIB, MIB), HEADER_THREADS if self.remote else 1)
        return [found[each] for each in ranges]

    def sibling(self, name: str) -> "File":
        check_relative(name)
        return (self.location.parent / name).file()
