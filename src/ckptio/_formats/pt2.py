"""The archive that `torch.export.save` writes: a zip of raw storages, and JSON that describes their views."""

import re

import msgspec

from ckptio._archives.zip_reader import Archive, Member, refuse_unclaimed
from ckptio._core.blobs import Source
from ckptio._core.dtypes import DTYPES
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.json import parse_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node, Stored
from ckptio._formats.base import UNREAD, Contents, Format, Metadata, checked_size
from ckptio._formats.torch.archive import is_big_endian, places_of
from ckptio._formats.torch.inner import defer_member
from ckptio._formats.torch.sniffing import is_exported
from ckptio._formats.torch.storages import Place, is_count
from ckptio._ops import layout

_CONFIG = re.compile(r"[^/]+/data/(weights|constants)/(?P<model>[^/]+)_\1_config\.json")
_STORAGE = re.compile(r"[^/]+/data/(weights/weight|constants/tensor)_\d+")
_COMPILED_CONFIG = re.compile(r"[^/]+/data/aotinductor/[^/]+/weights_config\.json")
# Sample inputs, objects, and the weights of a compiled model.
_PICKLED = re.compile(r"\.(pt|pkl)$|/((custom|opaque)_obj|weight)_[^/.]*$", re.IGNORECASE)
# ScalarType and Layout in torch._export.serde.schema.
_DTYPES = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
_STRIDED = 7


class _Integer(msgspec.Struct):
    as_int: int


class _TensorMeta(msgspec.Struct):
    dtype: int
    sizes: list[_Integer]
    strides: list[_Integer]
    storage_offset: _Integer
    layout: int


class _Payload(msgspec.Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: _TensorMeta | None


def _payloads(archive: Archive, config: Member, limits: Limits) -> dict[str, _Payload]:
    """What a config member says of each weight or constant."""
    with error_prefix(f"member {quote(config.name)}"):
        limits.check("max_json_bytes", max(config.size, config.length), "the size of the JSON")
        listed = parse_object(archive.read(config), limits).get("config")
        try:
            return msgspec.convert(listed, dict[str, _Payload])
        except msgspec.ValidationError as error:
            raise FormatError(f"it is damaged ({error})") from None


def _reason_to_skip(meta: _TensorMeta, is_pickled: bool, held: int) -> str | None:
    if is_pickled:
        return "a tensor subclass, which the archive keeps as a pickle"
    if meta.dtype not in _DTYPES or meta.layout != _STRIDED:
        return f"its dtype code, {meta.dtype}, or its layout code, {meta.layout}, is unknown to ckptio"
    if not held and all(extent.as_int for extent in meta.sizes):
        return "a fake or meta tensor, which has a shape but no data"
    return None


def _view(name: str, meta: _TensorMeta, place: Place, limits: Limits) -> Node:
    dtype, offset = DTYPES[_DTYPES[meta.dtype]], meta.storage_offset.as_int
    shape, strides = (tuple(each.as_int for each in values) for values in (meta.sizes, meta.strides))
    if len(shape) != len(strides) or not all(map(is_count, (offset, *shape, *strides))):
        raise FormatError(f"tensor {quote(name)} has a damaged shape, strides or offset")
    holder, start, held = place
    if not checked_size(name, dtype, shape, limits):
        offset = 0
    elif (offset + layout.span(shape, strides)) * dtype.unit_bytes > held:
        raise FormatError(f"tensor {quote(name)} reaches outside its storage of {held:,} bytes")
    storage: Node
    if isinstance(holder, Deferred):
        storage = msgspec.structs.replace(holder, dtype=dtype, shape=(held // dtype.unit_bytes,))
    else:
        storage = Stored(dtype, (held // dtype.unit_bytes,), holder, start)
    return layout.restride(storage, shape, offset, strides)


def _entries(archive: Archive, limits: Limits) -> dict[str, tuple[_Payload, Member]]:
    """Each weight and constant, with its member. With several models, a name starts with its model's."""
    models = {name: match["model"] for name in archive.members if (match := _CONFIG.fullmatch(name))}
    if not models:
        raise UnsupportedError(
            "this .pt2 archive has no list of weights: it is a compiled package, or an older PyTorch wrote "
            "it. Load it in PyTorch, and save it again with torch.export.save"
        )
    # Each is within the limit alone, but a zip may deflate any number of them.
    limits.check("max_json_bytes", sum(archive.members[name].size for name in models), "the size of the JSON")
    has_several = len(set(models.values())) > 1
    entries: dict[str, tuple[_Payload, Member]] = {}
    for config, model in models.items():
        for key, payload in _payloads(archive, archive.members[config], limits).items():
            name = f"{model}.{key}" if has_several else key
            member = archive.members.get(f"{config.rpartition('/')[0]}/{payload.path_name}")
            if member is None:
                raise FormatError(f"the archive lacks {quote(payload.path_name)}, which holds {quote(name)}")
            if name in entries:
                raise FormatError(f"the archive names {quote(name)} twice")
            entries[name] = payload, member
        limits.check("max_file_tensors", len(entries), "the number of tensors")
    # A compiled model may have weights among these too, with a list of its own.
    if not any(map(_COMPILED_CONFIG.fullmatch, archive.members)):
        claimed = {member.name for _, member in entries.values()}
        storages = filter(_STORAGE.fullmatch, archive.members)
        refuse_unclaimed(archive.members[name] for name in storages if name not in claimed)
    return entries


class Pt2(Format):
    name = "pt2"
    extensions = (".pt2",)
    is_export = True

    def sniff(self, source: Source) -> bool:
        return is_exported(source.head())

    def read(self, source: Source, limits: Limits) -> Contents:
        archive = Archive(source, limits)
        entries = _entries(archive, limits)
        prefix = next(filter(_CONFIG.fullmatch, archive.members)).partition("/")[0] + "/"
        places = places_of(archive, prefix, {member.name: member for _, member in entries.values()})
        big_endian = is_big_endian(archive, prefix)
        contents = Contents({}, Metadata({}, self.name), checksums=archive.checksums)
        for name, (payload, member) in entries.items():
            if payload.tensor_meta is None:
                contents.metadata.values[name] = UNREAD
            elif reason := _reason_to_skip(payload.tensor_meta, payload.use_pickle, member.size):
                contents.skipped[name] = reason
            else:
                node = _view(name, payload.tensor_meta, places[member.name], limits)
                swaps = big_endian and node.dtype.unit_bytes > 1
                contents.tensors[name] = layout.mapped(node, "byteswap") if swaps else node
        raw = {member.name for each, member in entries.values() if each.tensor_meta and not each.use_pickle}
        pickled = {
            member.name for each, member in entries.values() if each.use_pickle or not each.tensor_meta
        }
        for name, member in archive.members.items():
            if name in pickled or (name not in raw and _PICKLED.search(name)):
                defer_member(source, member)
        return contents


FORMAT = Pt2()
