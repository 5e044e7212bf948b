"""From the values under a Zarr array's keys to nodes.

A value in a file is `Deferred`: the size of that file, and the index of a shard, each cost a request.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod

import msgspec

from ckptio._core.blobs import Blob, Encoded, Memory
from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, NotFoundError, UnsupportedError
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node, Tile, Tiled
from ckptio._formats.base import check_data_file
from ckptio._formats.orbax.ocdbt import CRC_BYTES, Value, check_crc
from ckptio._formats.orbax.zarr import Array, ChunkLayout
from ckptio._ops.layout import mapped, row_major, span, strided

_ENTRY = struct.Struct("<QQ")
_NO_CHUNK = (2**64 - 1, 2**64 - 1)
_ZERO = Memory(bytes(16))


def grid(shape: Shape, chunk: Shape) -> Shape:
    """How many chunks there are along each axis."""
    return tuple(-(-extent // step) for extent, step in zip(shape, chunk))


def _tiled(dtype: DType, shape: Shape, chunk: Shape, part: Callable[[Shape, Shape], Node]) -> Node:
    """`part` gives each chunk's node, from its place in the grid and its shape inside the array."""

    def tiles() -> Iterator[Tile]:
        for position in product(*map(range, grid(shape, chunk))) if 0 not in shape else ():
            origin = tuple(index * step for index, step in zip(position, chunk))
            inside = tuple(min(step, extent - at) for step, extent, at in zip(chunk, shape, origin))
            yield Tile(origin, part(position, inside))

    found = tuple(tiles())
    return found[0].node if len(found) == 1 else Tiled(dtype, shape, found)


def _absent(dtype: DType, shape: Shape, layout: ChunkLayout) -> Node:
    if layout.absent == "damage":
        raise FormatError(
            "a chunk is missing, though Orbax saved them all. Download or copy the folder again"
        )
    if layout.absent == "other":
        raise UnsupportedError("an absent chunk stands for a fill value other than 0, which Orbax never uses")
    return strided(dtype, shape, _ZERO, 0, (0,) * len(shape))


def _chunk(dtype: DType, shape: Shape, layout: ChunkLayout, value: Value) -> Node:
    """The first `shape` of one chunk's values."""
    steps = dict(zip(layout.axes, row_major(tuple(layout.chunk[axis] for axis in layout.axes))))
    strides, whole = tuple(steps[axis] for axis in range(len(shape))), dtype.nbytes(layout.chunk)
    blob: Blob
    if layout.compressor:
        used, offset = span(shape, strides) * dtype.unit_bytes, 0
        if value.inline is None:
            blob = Encoded(value.source, value.offset, value.length, used, layout.compressor, (whole,))
        else:
            blob = Encoded(value.source, 0, 0, used, layout.compressor, (whole, value.inline.hex()))
    elif value.length != whole:
        raise FormatError(
            f"a chunk of {whole:,} bytes has {value.length:,}. Download or copy the folder again"
        )
    else:
        blob, offset = (value.source, value.offset) if value.inline is None else (Memory(value.inline), 0)
    node = strided(dtype, shape, blob, offset, strides)
    return mapped(node, "byteswap") if layout.big_endian and dtype.unit_bytes > 1 else node


def _part(value: Value, offset: int, length: int) -> Value:
    if offset < 0 or offset + length > value.length:
        raise FormatError("a shard is shorter than its index says. Download or copy the folder again")
    inline = None if value.inline is None else value.inline[offset : offset + length]
    return Value(value.source, value.offset + offset, length, inline)


def _index_of(value: Value, layout: ChunkLayout, limits: Limits) -> Value:
    """The part of a shard that says where its chunks are."""
    count = prod(grid(layout.shard or (), layout.chunk))
    limits.check("max_file_tensors", count, "the number of chunks in a shard")
    length = count * _ENTRY.size + CRC_BYTES * layout.index_has_crc
    return _part(value, 0 if layout.index_is_first else value.length - length, length)


def _shard(dtype: DType, shape: Shape, layout: ChunkLayout, value: Value, index: bytes) -> Node:
    if layout.index_has_crc:
        check_crc(value.source, index, "the index of a shard")
    entries = list(_ENTRY.iter_unpack(index[:-CRC_BYTES] if layout.index_has_crc else index))
    if sum(entry[1] for entry in entries if entry != _NO_CHUNK) > value.length:
        raise FormatError("a shard's chunks are longer than the shard. Download or copy the folder again")
    steps = row_major(grid(layout.shard or (), layout.chunk))

    def part(position: Shape, inside: Shape) -> Node:
        entry = entries[sum(at * step for at, step in zip(position, steps))]
        if entry == _NO_CHUNK:
            return _absent(dtype, inside, layout)
        return _chunk(dtype, inside, layout, _part(value, *entry))

    return _tiled(dtype, shape, layout.chunk, part)


def array_node(dtype: DType, array: Array, get: Callable[[str], Value | None], limits: Limits) -> Node:
    """An array's values. `get` gives what is under each of its keys."""
    layout, described = array.layout, msgspec.json.encode(array.layout).decode()

    def part(position: Shape, inside: Shape) -> Node:
        if (value := get(array.key(position))) is None:
            return _absent(dtype, inside, layout)
        if value.inline is None:
            return Deferred(dtype, inside, "orbax", value.source, (described, value.offset, value.length))
        if layout.shard is None:
            return _chunk(dtype, inside, layout, value)
        return _shard(dtype, inside, layout, value, _index_of(value, layout, limits).inline or b"")

    return _tiled(dtype, array.shape, layout.chunk if layout.shard is None else layout.shard, part)


@lru_cache(256)
def _layout(described: str) -> ChunkLayout:
    return msgspec.json.decode(described, type=ChunkLayout)


def locate(nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
    """Find the chunks in some values of one file."""
    source, layouts = nodes[0].source, [_layout(str(node.args[0])) for node in nodes]
    values = [Value(source, int(node.args[1]), int(node.args[2])) for node in nodes]
    if values[0].length >= 0:
        check_data_file(source, max(value.offset + value.length for value in values), "OCDBT index")
    else:
        try:
            values = [Value(source, 0, source.size)] * len(nodes)
        except NotFoundError:
            return [_absent(node.dtype, node.shape, layout) for node, layout in zip(nodes, layouts)]
    places = [_index_of(v, layout, limits) for v, layout in zip(values, layouts) if layout.shard is not None]
    indexes = iter(source.read_many([(place.offset, place.length) for place in places]))
    return [
        _chunk(node.dtype, node.shape, layout, value)
        if layout.shard is None
        else _shard(node.dtype, node.shape, layout, value, next(indexes))
        for node, layout, value in zip(nodes, layouts, values)
    ]
