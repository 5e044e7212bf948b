"""The members of a zip or a tar as files, each read once in whatever order its ranges are asked for.

fsspec's own reads start again from a member's first byte for each range.
"""

import posixpath
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from fsspec.compression import compr

from ckptio._addresses.chains import Chain
from ckptio._addresses.redact import redact, shown
from ckptio._archives import tar_reader, zip_reader
from ckptio._archives.zip_records import ENCRYPTED, STORED
from ckptio._core.errors import Error, FormatError, NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._core.prefetch import Prefetched
from ckptio._core.process import process_lock
from ckptio._core.range_file import RangeFile
from ckptio._storage.store import HEAD_BYTES, File, FileVersion, Listing, Store
from ckptio._storage.temporary import Spool
from ckptio._storage.tree import listing_in

_Read = Callable[[int, Sequence[memoryview]], None]
_MOST_LINKS = 16
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "xz",
    b"(\xb5/\xfd": "zstd",
    b'\4"M\x18': "lz4",
}


class _Archived(NamedTuple):
    version: FileVersion
    reader: Callable[[], _Read]


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, Error) and not isinstance(error, FormatError):
            raise
        raise StorageError(f"cannot read {url}: {redact(error)}") from None


def _plain(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")


def _shifted(read: _Read, start: int) -> _Read:
    return lambda offset, buffers: read(start + offset, buffers)


def _stream(file: File, start: int = 0) -> Any:
    stream = RangeFile(Prefetched(file).read_on, file.size)
    stream.seek(start)
    return stream


def _zip_entries(archive: File) -> Iterator[tuple[str, _Archived]]:
    directory = zip_reader.Archive(archive, archive.limits, strict=False)

    def reader(member: zip_reader.Member) -> _Read:
        directory.check_single(member.name)
        [start] = zip_reader.data_offsets(archive, [member])
        if member.flags & ENCRYPTED or member.method == STORED:
            zip_reader.check_encoding(member)
            return _shifted(archive.read_into, start)
        info = zipfile.ZipInfo(member.name)
        info.compress_type, info.compress_size = member.method, member.length
        info.file_size, info.CRC = member.size, member.crc32
        unpacking: Any = zipfile.ZipExtFile
        return Spool(lambda: unpacking(_stream(archive, start), "r", info), archive.url).read_into

    for name, member in directory.members.items():
        if not name.endswith("/"):
            yield name, _Archived(FileVersion(member.size, str(member.crc32 or "")), partial(reader, member))


def _compression_of(head: bytes) -> str | None:
    found = (name for magic, name in _COMPRESSIONS.items() if head.startswith(magic))
    return None if head[257:262] == b"ustar" else next(found, None)


def _tar_entries(archive: File, compression: str | None) -> Iterator[tuple[str, _Archived]]:
    read_into, read = archive.read_into, Prefetched(archive).read_on
    if compression:  # Listing it takes a pass over all of it, so that pass keeps what it unpacks.
        spool = Spool(lambda: compr[compression](_stream(archive), mode="rb"), archive.url)
        read_into, read = spool.read_into, spool.read
    members = {_plain(each.name): each for each in tar_reader.members(read, archive.limits)}

    def reader(member: tarfile.TarInfo) -> _Read:
        if member.issparse():
            return Spool(partial(tar_reader.content, read, member), archive.url).read_into
        return _shifted(read_into, member.offset_data)

    for name, member in members.items():
        for _ in range(_MOST_LINKS):
            if member.issym() or member.islnk():
                folder = posixpath.dirname(member.name) if member.issym() else ""
                member = members.get(_plain(posixpath.join(folder, member.linkname)), member)
        if member.isreg():
            version = FileVersion(member.size, str(member.mtime or ""), member.mtime)
            yield name, _Archived(version, partial(reader, member))


class ArchivedFile(File):
    """A member. Its pin is checked once, against the index, and each read checks the archive's pin."""

    store: "ArchiveStore"
    _read: _Read | None = None

    def _read_head(self) -> bytes:
        self._pin = self._pin or self.store.entry(self.path).version
        return self.read(0, min(HEAD_BYTES, self.size))

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        with _explained(self.url):
            entry = self.store.entry(self.path)
            with self.store.turn:
                if entry.version != self.pin:
                    raise self.changed()
                read = self._read = self._read or entry.reader()
            read(offset, buffers)
        self.store.count(1, length)

    def release(self) -> None:
        super().release()
        self._read = None


class ArchiveStore(Store):
    file_class = ArchivedFile

    def __init__(self, root: str, archive: File, compression: str | None, limits: Limits) -> None:
        """`root` is the chain that led here. A tar's `compression` defaults to what its first bytes show."""
        super().__init__(limits)
        self._archive, self._chain, self._compression = archive, Chain.parse(root), compression
        self.portable, self._turn = shown(root) == root, process_lock()
        self._index: tuple[dict[str, _Archived], dict[str, Listing]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_index": None}

    @property
    def turn(self) -> threading.Lock:
        return self._turn()

    def _indexed(self) -> tuple[dict[str, _Archived], dict[str, Listing]]:
        archive = self._archive
        with self.turn, _explained(archive.url):
            if self._index is None:
                if self._chain.link.startswith("zip:"):
                    found = _zip_entries(archive)
                else:
                    found = _tar_entries(archive, self._compression or _compression_of(archive.head()))
                entries, folders = {_plain(name): entry for name, entry in found}, {"": Listing()}
                for path, entry in entries.items():
                    folder, name = self.split(path)
                    listing_in(folders, folder).files[name] = entry.version
                self._index = entries, folders
            return self._index

    def entry(self, path: str) -> _Archived:
        if found := self._indexed()[0].get(_plain(path)):
            return found
        raise NotFoundError(f"cannot read {self.url(path)}: the archive has no such file")

    def list(self, path: str) -> Listing:
        found = self._indexed()[1].get(_plain(path), Listing())
        return Listing(dict(found.files), found.folders.copy())

    def url(self, path: str) -> str:
        url = self._chain.with_path(path)
        return url if self.portable else shown(url)

    def use_cache(self, setting: object) -> None:
        self._archive.store.use_cache(setting)

    def close(self) -> None:
        super().close()
        self._archive.store.close()
        self._index = None  # which frees the temporary file of a compressed tar
