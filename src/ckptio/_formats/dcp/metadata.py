"""The `.metadata` pickle: every tensor's shape and chunks, and the range of a file that has each chunk."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Tile
from ckptio._formats.base import UNREAD, Contents, Metadata, checked_size
from ckptio._formats.dcp import chunks
from ckptio._formats.dcp.chunks import Range
from ckptio._formats.pickle.imports import cost_of, defer, pickles_of
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.stream import PickleStream
from ckptio._formats.pickle.values import Call, Global, Pairs
from ckptio._formats.torch.dtypes import BY_GLOBAL, in_elements
from ckptio._formats.torch.embedded import shape_of
from ckptio._formats.torch.objects import mapping_entries
from ckptio._formats.torch.storages import is_count, malformed
from ckptio._formats.torch.text import valid
from ckptio._ops.tiling import assemble

_MOST_FIELDS = 32
_LEAST_CHUNK_BYTES = 8
_CODECS = {"stream.zstd/1": "zstd"}


def read(sources: Sequence[Source], limits: Limits) -> Contents:
    listing = _ChunkList(sources[0], limits)
    for source in sources:
        with error_prefix(source.url):
            listing.add(source)
    tensors = {name: assemble(name, *found) for name, found in listing.tensors.items()}
    if tensors:
        defer(sources[0], "the chunks listed", inf, partial(chunks.read_pickles, tensors))
    if values := listing.pickled:
        cost = sum(cost_of(length) for _, _, length, _ in values)
        defer(sources[0], "the values listed", cost, partial(chunks.read_values, values))
    checksums = partial(chunks.checksums, tensors, limits)
    metadata, containers = Metadata(listing.values, "dcp"), frozenset(listing.containers)
    return Contents(tensors, metadata, listing.skipped, checksums, containers)


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of a pickled record."""
    if type(value) is not Call or type(value.state) is not Pairs or len(value.state) > 2 * _MOST_FIELDS:
        raise malformed("record")
    return value.state.by_name()


def _dtype_name(properties: Any) -> Global:
    match properties:
        case Call(state=tuple((Global() as name, *_))):
            return name
    field = _fields(properties).get("dtype")  # older versions pickle the properties by name
    if type(field) is not Global:
        raise malformed("dtype")
    return field


class _ChunkList:
    """Gathers each tensor's chunks from one or more metadata files."""

    def __init__(self, first: Source, limits: Limits) -> None:
        self.tensors: dict[str, tuple[DType, Shape, list[Tile]]] = {}
        self.values: dict[str, Any] = {}
        self.skipped: dict[str, str] = {}
        self.containers: set[str] = set()
        self.pickled: list[Range] = []
        """Where the loader would find what is not listed as a tensor."""
        self._limits, self._machine, self._pickles = limits, Machine(limits, first), pickles_of(first)
        self._files: dict[str, Source] = {}
        self._names: dict[str, str] = {}
        self._unspent = 0

    def add(self, source: Source) -> None:
        loaded = PickleStream(source, self._machine).pickle()
        fields, self._unspent = _fields(loaded.value), loaded.length
        # Offsets are keyed as text, because a file can choose integers whose hashes collide.
        ranges: dict[tuple[str, str], Range] = {}
        for index, info in mapping_entries(fields.get("storage_data")):
            index = _fields(index)
            origin = "" if index.get("offset") is None else str(shape_of(index["offset"], self._limits))
            ranges[self._name(index.get("fqn")), origin] = self._range(source, _fields(info))
        entries = mapping_entries(fields.get("state_dict_metadata"))
        for key, entry in entries:
            name = self._name(key)
            if type(entry) is Call and entry.name.endswith(".BytesStorageMetadata"):
                self.values[name] = UNREAD
            else:
                self._add_tensor(name, _fields(entry), ranges)
            self._limits.check("max_file_tensors", len(self.tensors), "the number of tensors in the file")
        self.pickled += (
            at for (name, _), at in ranges.items() if name in self.values or name in self.skipped
        )
        for key, path in mapping_entries(fields.get("planner_data")):
            match path:
                case (str(top), _, *_) if self._name(key) in self.tensors:
                    self.containers.add(self._name(top))

    def _name(self, name: Any) -> str:
        if type(name) is not str:
            raise malformed("name")
        if name not in self._names:
            self._limits.check("max_name_bytes", len(name), "the length of a tensor's name")
            self._names[name] = valid(name)
        return self._names[name]

    def _range(self, source: Source, info: dict[str, Any]) -> Range:
        path, offset, length = info.get("relative_path"), info.get("offset", 0), info.get("length", 0)
        if type(path) is not str or not is_count(offset) or not is_count(length):
            raise malformed("range of a file")
        if path not in self._files:
            self._files[path] = source.sibling(valid(path))
            self._files[path].checksums_of = chunks.checksums_of
            self._files[path].pickles = self._pickles  # One record serves the whole checkpoint.
        match info.get("transform_descriptors"):
            case None | []:
                return self._files[path], offset, length, ""
            case [str(transform)] if transform in _CODECS:
                return self._files[path], offset, length, _CODECS[transform]
        raise UnsupportedError(
            "the data was saved through an extension other than zstd. Save it again without"
        )

    def _add_tensor(self, name: str, entry: dict[str, Any], ranges: dict[tuple[str, str], Range]) -> None:
        limits, dtype_name, listed = self._limits, _dtype_name(entry.get("properties")), entry.get("chunks")
        dtype = BY_GLOBAL.get(dtype_name)
        if dtype is None:
            self.skipped[name] = f"its dtype, {quote(dtype_name)}, is unknown to ckptio"
            return
        # Each chunk is spelled out in the pickle. Lists that tensors shared would make the work quadratic.
        if type(listed) is not list or len(listed) * _LEAST_CHUNK_BYTES > self._unspent:
            raise malformed("list of chunks")
        self._unspent -= len(listed) * _LEAST_CHUNK_BYTES
        shape = in_elements(dtype, shape_of(entry.get("size"), limits), scalar=1)
        checked_size(name, dtype, shape, limits)
        known = self.tensors.setdefault(name, (dtype, shape, []))
        if known[:2] != (dtype, shape):
            raise FormatError(f"the ranks disagree on the dtype or shape of tensor {quote(name)}")
        for chunk in map(_fields, listed):
            origin, part = shape_of(chunk.get("offsets"), limits), shape_of(chunk.get("sizes"), limits)
            # A rank's own metadata may list the chunks of others. A chunk that none has shows as a gap.
            if found := ranges.get((name, str(origin))):
                node = Deferred(dtype, in_elements(dtype, part, scalar=1), "dcp", found[0], found[1:])
                known[2].append(Tile(in_elements(dtype, origin, scalar=0), node))
