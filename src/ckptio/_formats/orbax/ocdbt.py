"""The keys of an OCDBT database, and where their values are.

The format is TensorStore's: https://google.github.io/tensorstore/kvstore/ocdbt/. The manifest always has the
latest version itself, so the tree of earlier versions is not read.
"""

from typing import NamedTuple

from ckptio._core.blobs import Folder, Source
from ckptio._core.crc32c import crc32c
from ckptio._core.errors import Error, UnsupportedError, crc_failure, error_prefix
from ckptio._core.limits import Limits
from ckptio._core.sizes import KIB
from ckptio._formats.base import check_data_file
from ckptio._formats.orbax.files import MANIFEST_MAGIC, NODE_MAGIC
from ckptio._formats.protobuf import varints
from ckptio._formats.tally import Tally
from ckptio._stream.codecs.arrow_io import damaged, decompress_stream

_NO_ROOT = 2**64 - 1
_HEADER, _UUID, _ZSTD_LEVEL, CRC_BYTES = 12, 16, 4, 4


class Value(NamedTuple):
    """A range of a file; or the `inline` bytes that a node in that file holds."""

    source: Source
    offset: int = 0
    length: int = -1
    """-1 for a whole file, which may be missing."""
    inline: bytes | None = None


class _TreeNode(NamedTuple):
    """A node of the B-tree, with what the path from the root says of it."""

    source: Source
    offset: int
    length: int
    height: int
    base_path: bytes
    key_prefix: bytes


def _damaged(cause: str) -> Error:
    return damaged("OCDBT index", cause)


def check_crc(source: Source, data: bytes, label: str) -> None:
    """Raise unless `data` ends with the CRC-32C of the rest of it."""
    if crc32c(data[:-CRC_BYTES]) != int.from_bytes(data[-CRC_BYTES:], "little"):
        raise crc_failure(source.url, label)


class _Columns:
    """The decoded body of a manifest or a node. It gives each field of all its entries in turn."""

    def __init__(self, data: bytes, size: Tally) -> None:
        self._data, self._at, self._size = data, 0, size

    def take(self, length: int) -> bytes:
        self._at += length
        if self._at > len(self._data):
            raise _damaged("a value runs past the end of its node")
        return self._data[self._at - length : self._at]

    def integers(self, count: int) -> list[int]:
        try:
            found, self._at = varints(self._data, self._at, count)
        except IndexError:
            raise _damaged("a number runs past the end of its node") from None
        return found

    def integer(self) -> int:
        return self.integers(1)[0]

    def strings(self, count: int, prefix: bytes, *, has_stems: bool) -> list[tuple[bytes, bytes]]:
        """Strings that each share a start with the one before, after a `prefix`. Each comes with its stem."""
        shared, own = [0, *self.integers(count - 1)], self.integers(count)
        stems = self.integers(count) if has_stems else [0] * count
        self._size.add(sum(shared) + count * len(prefix))
        text, found = b"", []
        for kept, added, stem in zip(shared, own, stems):
            if kept > len(text) or stem > kept + added:
                raise _damaged("a key shares more than there is of the one before")
            text = text[:kept] + self.take(added)
            found.append((prefix + text, prefix + text[:stem]))
        return found


class Database:
    """`values` has each key's value. `files` are those that hold the B-tree."""

    def __init__(self, folder: Folder, manifest: Source, limits: Limits) -> None:
        self.values: dict[bytes, Value] = {}
        self.files: dict[Source, None] = {}
        self._manifest, self._limits = manifest, limits
        self._paths: dict[bytes, Source] = {}
        self._size = Tally(limits, "max_json_bytes", "the size of the OCDBT index")
        self._entries = Tally(limits, "max_tensors", "the number of entries in the OCDBT index")
        with error_prefix(manifest.url):
            level = self._root()
        seen = set[tuple[Source, int]]()
        while level:
            for child in level:
                if child[:2] in seen:
                    raise _damaged("it reaches one node twice")
                seen.add(child[:2])
                self._size.add(child.length)
            fetched, below = folder.map(_fetch, level), []
            for child, data in zip(level, fetched):
                with error_prefix(child.source.url):
                    below += self._node(child, data)
            level = below

    def _body(self, source: Source, data: bytes, magic: bytes) -> _Columns:
        if len(data) < _HEADER + 2 + CRC_BYTES or data[:_HEADER] != magic + len(data).to_bytes(8, "little"):
            raise _damaged("a node has the wrong start or length")
        check_crc(source, data, "the OCDBT index")
        version, compression, body = data[_HEADER], data[_HEADER + 1], data[_HEADER + 2 : -CRC_BYTES]
        if version or compression > 1:
            raise UnsupportedError(f"ckptio does not read OCDBT version {version}, compression {compression}")
        pieces = []
        for piece in decompress_stream("zstd", iter([body]), 256 * KIB) if compression else [body]:
            self._size.add(len(piece))
            pieces.append(piece)
        return _Columns(b"".join(pieces), self._size)

    def _count(self, columns: _Columns) -> int:
        self._entries.add(count := columns.integer())
        return count

    def _file(self, path: bytes) -> Source:
        if path not in self._paths:
            self._paths[path] = self._manifest.sibling(path.decode(errors="replace"))
        return self._paths[path]

    def _root(self) -> list[_TreeNode]:
        source = self._manifest
        self._size.add(source.size)
        columns = self._body(source, source.read(0, source.size), MANIFEST_MAGIC)
        columns.take(_UUID)
        kind, *_, compression = columns.integers(5)
        if kind:
            raise UnsupportedError("ckptio does not read an OCDBT database with numbered manifests")
        columns.take(_ZSTD_LEVEL if compression else 0)
        paths = columns.strings(self._count(columns), b"", has_stems=True)
        if not (count := self._count(columns)):
            raise _damaged("it has no version")
        columns.integers(count)
        height = columns.take(count)[-1]
        number, offset, length = (columns.integers(count)[-1] for _ in range(3))
        if length == _NO_ROOT:
            return []
        self._limits.check("max_depth", height, "the height of the OCDBT index")
        path, base = _numbered(paths, number)
        return [_TreeNode(self._file(path), offset, length, height, base, b"")]

    def _node(self, node: _TreeNode, data: bytes) -> list[_TreeNode]:
        """Add a leaf's values, or return an interior node's children."""
        self.files[node.source] = None
        columns = self._body(node.source, data, NODE_MAGIC)
        if columns.take(1)[0] != node.height:
            raise _damaged("a node is not at the height that its parent gives")
        paths = columns.strings(self._count(columns), node.base_path, has_stems=True)
        count = self._count(columns)
        keys = columns.strings(count, node.key_prefix, has_stems=node.height > 0)
        if node.height:
            numbers, offsets, lengths = (columns.integers(count) for _ in range(3))
            places = [_numbered(paths, number) for number in numbers]
            return [
                _TreeNode(self._file(path), offset, length, node.height - 1, base, stem)
                for (path, base), offset, length, (_, stem) in zip(places, offsets, lengths, keys)
            ]
        lengths, kinds = columns.integers(count), columns.integers(count)
        if max(kinds, default=0) > 1:
            raise _damaged("a value is of no known kind")
        ranges = zip(columns.integers(sum(kinds)), columns.integers(sum(kinds)))
        for (key, _), length, is_apart in zip(keys, lengths, kinds):
            if is_apart:
                number, offset = next(ranges)
                self.values[key] = Value(self._file(_numbered(paths, number)[0]), offset, length)
            else:
                self.values[key] = Value(node.source, 0, length, columns.take(length))
        return []


def _numbered(paths: list[tuple[bytes, bytes]], number: int) -> tuple[bytes, bytes]:
    if number >= len(paths):
        raise _damaged("it names a file that its table lacks")
    return paths[number]


def _fetch(node: _TreeNode) -> bytes:
    with error_prefix(node.source.url):
        check_data_file(node.source, node.offset + node.length, "OCDBT index")
    return node.source.read(node.offset, node.length)
