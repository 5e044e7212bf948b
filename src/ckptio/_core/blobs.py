"""Where bytes are: in a pinned file, in memory, or behind a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from ckptio._core.limits import Limits

T = TypeVar("T")
R = TypeVar("R")

Arguments = tuple[int | str, ...]


class Blob:
    """A run of bytes that `Stored` nodes point into."""

    __slots__ = ()


class Source(Blob, ABC):
    """One version of one file. The first read pins it; a later change raises `SourceChangedError`.

    ckptio hands one to a `Format`, which reads from it like this:

    >>> from ckptio import plugin
    >>> def header(source: plugin.Source) -> bytes:
    ...     return source.read(8, int.from_bytes(source.head()[:8], "little"))
    """

    url: str
    """Safe to show: it holds no credentials."""
    remote: bool = False
    limits = Limits()
    """Those that it was opened with."""
    checksums_of: Callable[[Sequence[Any]], Sequence[Any]] | None = None
    """Set by a reader whose file has CRCs. From `Stored` nodes, it gives the `Checksum`s that cover them."""
    pickles: Any = None
    """Set by a reader whose file has pickles: what they import."""
    kept: Any = None
    """What a loop of reads keeps from one call to the next. Closing the file drops it."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Its own name in its folder, as `sibling` takes one."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers`, one after another, from `offset` on, or raise."""

    def read_unconfirmed(self, offset: int, buffers: Sequence[memoryview]) -> Callable[[], None] | None:
        """`read_into`, but it may leave the check of the version to the function that it returns.

        Call that before the bytes are trusted. One request then confirms all the reads that have ended.
        """
        self.read_into(offset, buffers)
        return None

    def read_ranges(self, starts: Sequence[int], stops: Sequence[int], buffer: memoryview) -> None:
        """Fill `buffer` with these ranges, which are in the file's order, back to back."""
        at = 0
        for start, stop in zip(starts, stops):
            self.read_into(start, [buffer[at : (at := at + stop - start)]])

    @abstractmethod
    def head(self) -> bytes:
        """The first 256 KiB, or all of a smaller file. It is fetched once, and `read` reuses it."""

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """Exactly these bytes, in at most one request. A range outside the file is a `FormatError`."""

    @abstractmethod
    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """`read` for each (offset, length), with neighbours merged and the rest in parallel."""

    @abstractmethod
    def sibling(self, name: str) -> "Source":
        """Another file, by an untrusted name relative to this one's folder. It costs no request."""


class Folder(Protocol):
    """A folder, for the formats that spread one checkpoint over files with no index.

    ckptio hands one to `Format.read_folder`, which reads from it like this:

    >>> from ckptio import plugin
    >>> def heads(folder: plugin.Folder) -> list[bytes]:
    ...     parts = filter(None, map(folder.find, ["part-0.bare", "part-1.bare"]))
    ...     return folder.map(lambda source: source.head(), parts)
    """

    @property
    def names(self) -> Sequence[str] | None:
        """The files in it, sorted, as relative paths; None where there is no listing (HTTP)."""

    @property
    def folders(self) -> Sequence[str]:
        """The names of the folders in it, sorted; none where there is no listing."""

    def find(self, name: str) -> Source | None:
        """That file, if it exists. It costs a request only in a subfolder, or where there is no listing."""

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `function`, which waits on this folder's files, to each item in parallel."""


class Memory(Blob):
    """Some `data` in this process. Only what came from a file's header is `portable` in a plan.

    >>> from ckptio import plugin
    >>> plugin.Memory(b"abcd").size
    4
    """

    __slots__ = ("data", "portable")

    def __init__(self, data: bytes | bytearray | memoryview, *, portable: bool = True) -> None:
        self.data = memoryview(data)
        self.portable = portable

    def __getstate__(self) -> tuple[bytes, bool]:
        return bytes(self.data), self.portable

    def __setstate__(self, state: tuple[bytes, bool]) -> None:
        self.data, self.portable = memoryview(state[0]), state[1]

    @property
    def size(self) -> int:
        return self.data.nbytes


class Encoded(Blob):
    """The `size` bytes that the named decoder makes of a range of a file. It reads forward only."""

    __slots__ = ("args", "codec", "length", "offset", "size", "source")

    def __init__(
        self, source: Source, offset: int, length: int, size: int, codec: str, args: Arguments = ()
    ) -> None:
        self.source, self.offset, self.length = source, offset, length
        self.size, self.codec, self.args = size, codec, args

    def _key(self) -> tuple[object, ...]:
        return self.source, self.offset, self.length, self.size, self.codec, self.args

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoded) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self.source, self.offset, self.args))
