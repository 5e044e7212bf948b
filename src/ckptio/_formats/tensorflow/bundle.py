"""A bundle: `PREFIX.index` gives each tensor's range in one of the files `PREFIX.data-00000-of-0000N`."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from operator import itemgetter

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Checksum, Node, Stored, Tile, byte_range
from ckptio._core.workers import HEADER_THREADS, parallel_map
from ckptio._formats.base import Contents, check_data_file
from ckptio._formats.protobuf import parse
from ckptio._formats.tensorflow.files import INDEX
from ckptio._formats.tensorflow.table import SortedTable, damaged, unmasked
from ckptio._formats.tensorflow.tensors import Catalog, Described, slice_of
from ckptio._ops import layout

# Field numbers of tensor_bundle.proto, for the header and for an entry.
_SHARDS, _BIG_ENDIAN, _VERSIONS, _LEAST_READER = 1, 2, 3, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_VERSION = 1

_Ranges = Mapping[int, tuple[int, int, str]]
"""By its offset in a data file, each tensor's size, masked CRC and name."""


def _entries(index: Source, limits: Limits) -> dict[bytes, bytes]:
    limits.check("max_header_bytes", index.size, "the size of the index")
    table, found, count = SortedTable(index, limits, index.size), {}, 0
    for block in table.blocks:
        for key, value in table.items(block):
            found[key] = value
            # The header is an entry too.
            if (count := count + 1) > limits.max_file_tensors:
                limits.check("max_file_tensors", count - 1, "the number of tensors")
    if len(found) < count or b"" not in found:
        raise damaged("it has no header, or has a name twice")
    return found


class _DataFiles:
    """Turns entries into nodes, and keeps the ranges that each data file must have."""

    def __init__(self, index: Source, header: bytes) -> None:
        numbers, parts = parse(header)
        if (version := parse(b"".join(parts.get(_VERSIONS, ())))[0].get(_LEAST_READER, 0)) > _VERSION:
            raise UnsupportedError(f"this bundle has version {version}, and ckptio reads up to {_VERSION}")
        if not index.name.endswith(INDEX):
            raise FormatError(
                f"this is the index of a TensorFlow checkpoint, which finds its data by its own name. Call "
                f"it PREFIX{INDEX}, beside PREFIX.data-00000-of-…"
            )
        self._index, self._count = index, numbers.get(_SHARDS, 0)
        self._is_swapped = bool(numbers.get(_BIG_ENDIAN))
        self._files: dict[int, Source] = {}
        self.ranges: defaultdict[Source, dict[int, tuple[int, int, str]]] = defaultdict(dict)

    def file(self, entry: Mapping[int, int]) -> Source:
        if (number := entry.get(_SHARD, 0)) not in self._files:
            if number >= self._count:
                raise damaged(f"an entry is in data file {number:,} of {self._count:,}")
            name = f"{self._index.name.removesuffix(INDEX)}.data-{number:05}-of-{self._count:05}"
            self._files[number] = self._index.sibling(name)
        return self._files[number]

    def node(self, tensor: Described, entry: Mapping[int, int]) -> Node:
        name, dtype, shape, nbytes = tensor
        file, offset, size = self.file(entry), entry.get(_OFFSET, 0), entry.get(_SIZE, 0)
        if size != nbytes:
            raise damaged(f"tensor {quote(name)} has {size:,} bytes, but its shape needs {nbytes:,}")
        if size:
            if offset in (ranges := self.ranges[file]):
                raise damaged(f"tensor {quote(name)} overlaps another")
            ranges[offset] = size, entry.get(_CRC, 0), name
        node = Stored(dtype, shape, file, offset if size else 0)
        return layout.mapped(node, "byteswap") if self._is_swapped and dtype.unit_bytes > 1 else node

    def _check(self, file: Source) -> Source:
        end, ranges = 0, self.ranges.get(file, {})
        for offset in sorted(ranges):
            if offset < end:
                raise damaged(f"tensor {quote(ranges[offset][2])} overlaps another")
            end = offset + ranges[offset][0]
        with error_prefix(file.url):
            check_data_file(file, end, "index")
        file.checksums_of = partial(_checksums_of, ranges)
        return file

    def checked(self) -> list[Source]:
        """The files that the entries name, each there and long enough."""
        files = [self._files[number] for number in sorted(self._files)]
        return parallel_map(self._check, files, HEADER_THREADS if self._index.remote else 1)


def _checksum(file: Source, offset: int, size: int, crc: int, name: str) -> Checksum:
    return Checksum(f"tensor {quote(name)}", byte_range(file, offset, size), unmasked(crc), "crc32c")


def _checksums_of(ranges: _Ranges, tensors: Sequence[Stored]) -> list[Checksum]:
    """The CRCs of the ranges that these tensors, of one file, are all or part of."""
    file, offsets = tensors[0].blob, sorted(ranges)
    assert isinstance(file, Source)
    used = dict.fromkeys(offsets[bisect_right(offsets, tensor.offset) - 1] for tensor in tensors)
    return [_checksum(file, offset, *ranges[offset]) for offset in used]


def _checksums(files: Mapping[Source, _Ranges]) -> list[Checksum]:
    return [_checksum(file, at, *ranges[at]) for file, ranges in files.items() for at in sorted(ranges)]


def read(index: Source, limits: Limits) -> Contents:
    entries = _entries(index, limits)
    files, catalog = _DataFiles(index, entries.pop(b"")), Catalog(limits)

    def tile(key: bytes, whole: Described, message: bytes) -> tuple[dict[int, int], Tile]:
        part = slice_of(key, whole, message)
        if part.key not in entries:
            raise damaged(f"a slice of tensor {quote(whole.name)} is missing")
        numbers = parse(entries.pop(part.key))[0]
        tensor = whole._replace(shape=part.shape, nbytes=prod(part.shape) * whole.dtype.unit_bytes)
        return numbers, Tile(part.origin, files.node(tensor, numbers))

    placed: list[tuple[int, int, str]] = []
    nodes: dict[str, Node] = {}
    sliced: dict[str, tuple[Described, Sequence[Tile]]] = {}
    # The keys of slices start with a zero.
    for key in [key for key in entries if key[0]]:
        numbers, parts = parse(entries[key])
        if (tensor := catalog.describe(key, numbers.get(_DTYPE, 0), parts.get(_SHAPE, ()))) is None:
            files.file(numbers)
            continue
        if _SLICES in parts:
            found, tiles = zip(*(tile(key, tensor, message) for message in parts[_SLICES]))
            numbers, sliced[tensor.name] = found[0], (tensor, tiles)
        else:
            nodes[tensor.name] = files.node(tensor, numbers)
        placed.append((numbers.get(_SHARD, 0), numbers.get(_OFFSET, 0), tensor.name))
    nodes |= catalog.joined(sliced)
    # The index is sorted by name, but a stream should read the data in its own order.
    placed.sort(key=itemgetter(0, 1))
    contents = catalog.contents
    contents.tensors = {name: nodes[name] for _, _, name in placed if name in nodes}
    contents.data_files, contents.checksums = files.checked(), partial(_checksums, files.ranges)
    return contents
