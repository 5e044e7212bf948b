"""The members of a zip or a tar as files, each read once in whatever order its ranges are asked for.

fsspec's own reads start again from a member's first byte for each range.
"""

import posixpath
import sys
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

from fsspec.compression import compr
from zlib_ng import gzip_ng

from ckptio._addresses.chains import Chain, links_of
from ckptio._addresses.redact import redact, shown
from ckptio._archives import tar_reader, zip_reader
from ckptio._archives.magic import is_tar
from ckptio._archives.zip_records import ENCRYPTED, STORED
from ckptio._core.errors import Error, FormatError, NotFoundError, StorageError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Checksum, byte_range
from ckptio._core.prefetch import Prefetched
from ckptio._core.process import process_lock
from ckptio._core.range_file import RangeFile
from ckptio._storage.store import (
    HEAD_BYTES,
    File,
    FileVersion,
    Listing,
    Location,
    NotUnpacked,
    Store,
    is_relative,
)
from ckptio._storage.temporary import Spool
from ckptio._storage.tree import listing_in

_Read = Callable[[int, Sequence[memoryview]], None]
_MOST_LINKS, _MOST_NESTED = 16, 3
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
    crc32: int = 0
    own_version: FileVersion | None = None
    """A tar member's size and time, which is all that stored plans may have pinned."""


@contextmanager
def _explained(url: str, damage: type[Error]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, Error) and not isinstance(error, FormatError):
            raise
        raise damage(f"cannot read {url}: {redact(error)}") from None


def _plain(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/")


def _shifted(read: _Read, start: int) -> _Read:
    return lambda offset, buffers: read(start + offset, buffers)


def _stream(file: File, start: int = 0) -> Any:
    stream = RangeFile(Prefetched(file).read_on, file.size)
    stream.seek(start)
    return stream


class _Bounded:
    """A stream of unpacked bytes, which stops at the limit on expansion."""

    def __init__(self, stream: IO[bytes], archive: File) -> None:
        self._stream, self._archive, self.seek = stream, archive, stream.seek

    def read(self, count: int) -> bytes:
        data, limits = self._stream.read(count), self._archive.limits
        if (size := self._stream.tell()) > limits.max_expansion * self._archive.size:
            limits.check("max_expanded_bytes", size, f"the unpacked size of {self._archive.url}")
        return data


def _spool(archive: File, unpacked: Callable[[], Any]) -> Spool:
    outermost = archive  # An archive within another has been expanded already.
    while isinstance(outermost.store, ArchiveStore):
        outermost = outermost.store.archive

    def opened() -> Any:
        return _Bounded(unpacked(), outermost)

    return Spool(opened, archive.url)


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
        return _spool(archive, lambda: unpacking(_stream(archive, start), "r", info)).read_into

    for name, member in directory.members.items():
        if not name.endswith("/"):
            version = FileVersion(member.size, str(member.crc32 or ""))
            yield name, _Archived(version, partial(reader, member), member.crc32)


def _compression_of(head: bytes) -> str | None:
    found = (name for magic, name in _COMPRESSIONS.items() if head.startswith(magic))
    return None if is_tar(head) else next(found, None)


def _tar_entries(archive: File, compression: str | None) -> Iterator[tuple[str, _Archived]]:
    read_into, read = archive.read_into, Prefetched(archive).read_on
    if compression:  # Listing it takes a pass over all of it, so that pass keeps what it unpacks.
        if not archive.store.unpacks:
            raise NotUnpacked(f"{archive.url} is compressed, so only unpacking it shows what it holds")
        unpacking = gzip_ng.open if compression == "gzip" else compr[compression]
        spool = _spool(archive, lambda: unpacking(_stream(archive), mode="rb"))
        read_into, read = spool.read_into, spool.read
    listed = list(tar_reader.members(read, archive.limits))
    members = {_plain(each.name): each for each in listed}
    if compression:
        read(sys.maxsize, 0)  # The checksum comes last.

    def reader(member: tarfile.TarInfo) -> _Read:
        if member.issparse():
            return _spool(archive, partial(tar_reader.content, read, member)).read_into
        return _shifted(read_into, member.offset_data)

    for named in listed:
        member = named
        for _ in range(_MOST_LINKS):
            if member.issym() or member.islnk():
                folder = posixpath.dirname(member.name) if member.issym() else ""
                member = members.get(_plain(posixpath.join(folder, member.linkname)), member)
        if member.isreg():
            own = FileVersion(member.size, str(member.mtime or ""))
            # Many tools give every member one time, so only the archive's version shows a change.
            version = FileVersion(member.size, archive.pin.version, member.mtime)
            yield named.name, _Archived(version, partial(reader, member), 0, own)


def _check_name(name: str, is_repeated: bool, limits: Limits) -> None:
    """Refuse a member that other tools would put elsewhere than we do."""
    limits.check("max_depth", name.count("/"), "the depth of a member's path")
    if is_repeated:
        raise FormatError(f"it has two members named {quote(name)}: remove one")
    if not is_relative(name) or "::" in name:
        raise FormatError(f"its member {quote(name)} is not a plain path inside it")


class ArchivedFile(File):
    """A member. Its pin is checked once, against the index, and each read checks the archive's pin."""

    store: "ArchiveStore"
    _read: _Read | None = None

    def _read_head(self) -> bytes:
        self._pin = self._pin or self.store.entry(self.path).version
        self.checksums_of = self.checksums_of or (lambda tensors: self.checksums())
        return self.read(0, min(HEAD_BYTES, self.size))

    def checksums(self) -> list[Checksum]:
        """The CRC that a zip has for it. A reader that finds CRCs in the file itself uses those."""
        crc32, label = self.store.entry(self.path).crc32, f"zip member {quote(self.path)}"
        return [Checksum(label, byte_range(self, 0, self.size), crc32)] if crc32 else []

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        with _explained(self.url, self.store.damage):
            entry = self.store.entry(self.path)
            with self.store.turn:
                if self.pin not in (entry.version, entry.own_version):
                    raise self.changed()
                read = self._read = self._read or entry.reader()
            read(offset, buffers)
        self.store.count(1, length)

    def release(self) -> None:
        super().release()
        self._read = None


class ArchiveStore(Store):
    file_class = ArchivedFile
    is_watched = False
    is_checkpoint = False
    """Whether the archive itself was named as a model, and not as the place of some files."""

    def __init__(self, root: str, archive: File, compression: str | None, limits: Limits) -> None:
        """`root` is the chain that led here. A tar's `compression` defaults to what its first bytes show."""
        super().__init__(limits)
        self.archive, self._chain, self._compression = archive, Chain.parse(root), compression
        self.portable, self._turn = archive.store.portable and shown(root) == root, process_lock()
        self.unpacks, self.is_unpacked = archive.store.unpacks, archive.store.is_unpacked
        self.remote = archive.remote
        self._index: tuple[dict[str, _Archived], dict[str, Listing]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_index": None}

    @property
    def damage(self) -> type[Error]:
        return FormatError if self.is_checkpoint else StorageError

    @property
    def turn(self) -> threading.Lock:
        return self._turn()

    def _indexed(self) -> tuple[dict[str, _Archived], dict[str, Listing]]:
        archive = self.archive
        with self.turn, _explained(archive.url, self.damage):
            if self._index is None:
                if self._chain.link.startswith("zip:"):
                    found = _zip_entries(archive)
                else:
                    compression = self._compression or _compression_of(archive.head())
                    found = _tar_entries(archive, compression)
                    self.is_unpacked |= bool(compression)
                    self.remote &= not compression
                entries, folders = dict[str, _Archived](), {"": Listing()}
                for given, entry in found:
                    path = _plain(given)
                    if self.is_checkpoint:
                        _check_name(given, path in entries, self.limits)
                    entries[path] = entry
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
        self.archive.store.use_cache(setting)

    def close(self) -> None:
        super().close()
        self.archive.store.close()
        self._index = None  # which frees the temporary file of a compressed tar


def mounted(archive: File, kind: str) -> Location:
    """The top folder of an archive that was named as a model."""
    depth = len(links_of(archive.url))
    if depth > _MOST_NESTED:
        raise FormatError(f"{archive.url} is an archive within {_MOST_NESTED} others: unpack those first")
    store = ArchiveStore(f"{kind}://::{archive.url}", archive, None, archive.limits)
    store.is_checkpoint = True
    return Location(store, "")
