"""The node of a dataset, from the places of its chunks."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from operator import attrgetter, floordiv, mod, mul, sub

from ckptio._core.blobs import Arguments, Blob, Encoded, Memory, Source
from ckptio._core.dtypes import DTYPES, DType, Shape
from ckptio._core.errors import quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored, Tile, Tiled
from ckptio._formats.base import checked_size, cut_short
from ckptio._formats.hdf5.messages import Dataset, StoredChunk, damaged
from ckptio._ops import layout

_DEFLATE_CEILING = 1032


def node_of(name: str, dataset: Dataset, source: Source, base: int, limits: Limits) -> Node:
    dtype, shape = DTYPES[dataset.dtype], dataset.shape
    node: Node
    if not checked_size(name, dtype, shape, limits) or dataset.inline is not None:
        node = Stored(dtype, shape, Memory(dataset.inline or b""), 0)
    else:
        tiles = tuple(_tiles(name, dataset, dtype, source, base, limits))
        node = tiles[0].node if len(tiles) == 1 else Tiled(dtype, shape, tiles)
    return layout.mapped(node, "byteswap") if dataset.big_endian and dtype.unit_bytes > 1 else node


def _tiles(
    name: str, dataset: Dataset, dtype: DType, source: Source, base: int, limits: Limits
) -> Iterator[Tile]:
    """The chunks in the order of their grid, with the fill value in each run of absent ones."""
    shape, step = dataset.shape, dataset.chunk_shape
    if len(step) != len(shape) or 0 in step:
        raise damaged(f"{quote(name)} has the shape {shape}, and chunks of shape {step}")
    grid = tuple(-(-whole // part) for whole, part in zip(shape, step))
    places, size, filters = (
        layout.row_major(grid),
        checked_size(name, dtype, step, limits),
        (*dataset.filters,),
    )
    fill, due = Memory(dataset.fill or bytes(dtype.unit_bytes)), 0

    def filled(start: int, stop: int) -> Iterator[Tile]:
        for box in layout.boxes(grid, start, stop) if grid else [[]]:
            origin = tuple(cells.start * part for cells, part in zip(box, step))
            extents = tuple(
                min(len(c) * part, whole - at) for c, part, whole, at in zip(box, step, shape, origin)
            )
            yield Tile(origin, layout.strided(dtype, extents, fill, 0, (0,) * len(shape)))

    for chunk in sorted(dataset.chunks, key=attrgetter("origin")):
        origin = chunk.origin
        extents: Shape = tuple(map(min, step, map(sub, shape, origin)))
        if len(origin) != len(shape) or (shape and min(extents) < 1) or any(map(mod, origin, step)):
            raise damaged(f"{quote(name)} has the shape {shape}, and a chunk at {origin}")
        if (number := sum(map(mul, map(floordiv, origin, step), places))) > due:
            yield from filled(due, number)
        own_strides, used = _form(dtype, extents, step)
        blob, offset = _place(name, chunk, source, base, used, _arguments(size, filters, chunk.filter_mask))
        yield Tile(origin, Stored(dtype, extents, blob, offset, own_strides))
        due = number + 1
    if due < prod(grid):
        yield from filled(due, prod(grid))


# A file may have thousands of chunks, but they have few shapes and few sets of filters.
@lru_cache(256)
def _form(dtype: DType, extents: Shape, step: Shape) -> tuple[Shape | None, int]:
    """The strides of a chunk's first `extents`, and how many of its bytes those reach over."""
    strides = layout.row_major(step)
    used = layout.span(extents, strides) * dtype.unit_bytes
    return layout.strided(dtype, extents, Memory(b""), 0, strides).strides, used


@lru_cache(256)
def _arguments(size: int, filters: tuple[tuple[str, int], ...], mask: int) -> Arguments:
    found: Arguments = (size,)
    for bit, pair in enumerate(filters):
        found += () if mask >> bit & 1 else pair
    return found


def _place(
    name: str, chunk: StoredChunk, source: Source, base: int, used: int, args: Arguments
) -> tuple[Blob, int]:
    """Where a chunk's values start. `args` are their size and the filters, as the decoder takes them."""
    offset, length, size = base + chunk.offset, chunk.length, int(args[0])
    if offset + length > source.size:
        raise cut_short(offset + length, source.size)
    if size > length * _DEFLATE_CEILING if "zlib" in args else length != size + 4 * args.count("fletcher32"):
        raise damaged(f"{quote(name)} has {length:,} bytes for values that take {size:,}")
    return (Encoded(source, offset, length, used, "hdf5", args), 0) if len(args) > 1 else (source, offset)
