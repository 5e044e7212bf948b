"""What the metadata of a Zarr 2 or Zarr 3 array says of its chunks."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ckptio._core.dtypes import Shape
from ckptio._core.errors import FormatError, UnsupportedError, quote
from ckptio._formats.numpy_types import BY_CODE
from ckptio._formats.orbax.metadata import convert

METADATA_NAMES = {2: ".zarray", 3: "zarr.json"}

_Extents = tuple[Annotated[int, Meta(ge=1)], ...]
_COMPRESSORS = ("zstd", "gzip", "zlib")


class ChunkLayout(Struct, frozen=True, array_like=True):
    """How the value under one key holds a box of an array."""

    chunk: Shape
    """The shape that is encoded as one. Chunks at the array's edge are stored whole."""
    axes: Shape
    """In the order in which they are stored, the slowest first."""
    big_endian: bool
    compressor: str | None
    absent: Literal["zeros", "damage", "other"]
    """What a chunk that is not there stands for."""
    shard: Shape | None = None
    """The shape of the box, if the value holds a grid of chunks and an index of them."""
    index_is_first: bool = False
    index_has_crc: bool = False


class Array(Struct, frozen=True):
    dtype: str
    shape: Shape
    layout: ChunkLayout
    key_start: tuple[str, ...]
    separator: str

    def key(self, position: Shape) -> str:
        """That of the value at this place in the grid."""
        return self.separator.join([*self.key_start, *map(str, position)]) or "0"


class _Id(Struct):
    id: str


class _Version2(Struct):
    zarr_format: Literal[2]
    shape: Shape
    chunks: _Extents
    dtype: str | list[Any]
    order: Literal["C", "F"]
    compressor: _Id | None
    fill_value: Any
    filters: list[_Id] | None = None
    dimension_separator: Literal[".", "/"] = "."


class _CodecSettings(Struct):
    """Those of every codec and grid that is read."""

    chunk_shape: _Extents | None = None
    separator: Literal[".", "/"] | None = None
    endian: Literal["little", "big"] = "little"
    order: Shape | Literal["C", "F"] = "C"
    codecs: "list[_Extension]" = []
    index_codecs: "list[_Extension]" = []
    index_location: Literal["start", "end"] = "end"


class _Extension(Struct):
    name: str
    configuration: _CodecSettings = field(default_factory=_CodecSettings)


class _Version3(Struct):
    zarr_format: Literal[3]
    shape: Shape
    data_type: str
    chunk_grid: _Extension
    chunk_key_encoding: _Extension
    codecs: list[_Extension]
    fill_value: Any
    storage_transformers: list[_Extension] = []


def _unread(what: str, name: str) -> UnsupportedError:
    return UnsupportedError(f"it uses Zarr's {what} {quote(name)}, which ckptio does not read")


def _compressor(names: list[str]) -> str | None:
    """The one step that may follow the making of bytes."""
    for position, name in enumerate(names):
        if position or name not in _COMPRESSORS:
            raise _unread("codec", name)
    return names[0] if names else None


def _absent(fill_value: Any, is_whole: bool) -> Literal["zeros", "damage", "other"]:
    # As text, since -0.0 equals 0.
    is_zero = str(fill_value) in ("None", "False", "0", "0.0", "[0, 0]", "[0.0, 0.0]")
    return "damage" if is_whole else "zeros" if is_zero else "other"


def _ordered(axes: Shape, order: Shape | str) -> Shape:
    if isinstance(order, str):
        return axes if order == "C" else axes[::-1]
    if sorted(order) != sorted(axes):
        raise FormatError(f"its axes cannot be put in the order {order}")
    return tuple(axes[axis] for axis in order)


def _version_2(found: _Version2, is_whole: bool) -> Array:
    if found.filters:
        raise _unread("filter", found.filters[0].id)
    code = str(found.dtype)
    dtype = BY_CODE.get(code[1:], code) if code.startswith(tuple("<>|")) else code
    axes = _ordered(tuple(range(len(found.shape))), found.order)
    compressor = _compressor([found.compressor.id] if found.compressor else [])
    layout = ChunkLayout(
        found.chunks, axes, code.startswith(">"), compressor, _absent(found.fill_value, is_whole)
    )
    return Array(dtype, found.shape, layout, (), found.dimension_separator)


def _version_3(found: _Version3, is_whole: bool) -> Array:
    grid, keys, codecs = found.chunk_grid, found.chunk_key_encoding, found.codecs
    if found.storage_transformers:
        raise _unread("storage transformer", found.storage_transformers[0].name)
    if grid.name != "regular":
        raise _unread("grid", grid.name)
    if keys.name not in ("default", "v2"):
        raise _unread("encoding of keys", keys.name)
    chunk, shard, sharding = grid.configuration.chunk_shape or (), None, _CodecSettings()
    if [codec.name for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0].configuration
        shard, chunk, codecs = chunk, sharding.chunk_shape or (), sharding.codecs
    index = [codec.name for codec in sharding.index_codecs]
    if shard is not None and (
        index not in (["bytes"], ["bytes", "crc32c"])
        or sharding.index_codecs[0].configuration.endian == "big"
    ):
        raise _unread("codecs for an index", ", ".join(index))
    axes = tuple(range(len(found.shape)))
    while codecs and codecs[0].name == "transpose":
        axes, codecs = _ordered(axes, codecs[0].configuration.order), codecs[1:]
    if not codecs or codecs[0].name != "bytes":
        raise _unread("chain of codecs", ", ".join(codec.name for codec in found.codecs))
    layout = ChunkLayout(
        chunk,
        axes,
        codecs[0].configuration.endian == "big",
        _compressor([codec.name for codec in codecs[1:]]),
        _absent(found.fill_value, is_whole),
        shard,
        sharding.index_location == "start",
        "crc32c" in index,
    )
    start, separator = (("c",), "/") if keys.name == "default" else ((), ".")
    return Array(found.data_type, found.shape, layout, start, keys.configuration.separator or separator)


def parse_array(document: dict[str, Any], version: int, *, is_whole: bool) -> Array:
    """`is_whole` says that the writer stored every chunk, even one of zeros."""
    if version == 2:
        array = _version_2(convert(document, _Version2, "its Zarr metadata"), is_whole)
    else:
        array = _version_3(convert(document, _Version3, "its Zarr metadata"), is_whole)
    chunk = array.layout.chunk
    box = chunk if array.layout.shard is None else array.layout.shard
    if not len(array.shape) == len(box) == len(chunk) or any(a % b for a, b in zip(box, chunk)):
        raise FormatError("its chunks do not fit its shape")
    return array
