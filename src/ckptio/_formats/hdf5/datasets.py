"""The node of a dataset, from the places of its chunks."""

from collections.abc import Iterator
from math import prod
from operator import floordiv, mod, mul

from ckptio._core.blobs import Blob, Encoded, Memory, Source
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
    places, strides, size = (
        layout.row_major(grid),
        layout.row_major(step),
        checked_size(name, dtype, step, limits),
    )
    fill, due = Memory(dataset.fill or bytes(dtype.unit_bytes)), 0

    def filled(start: int, stop: int) -> Iterator[Tile]:
        for box in layout.boxes(grid, start, stop) if grid else [[]]:
            origin = tuple(cells.start * part for cells, part in zip(box, step))
            extents = tuple(
                min(len(c) * part, whole - at) for c, part, whole, at in zip(box, step, shape, origin)
            )
            yield Tile(origin, layout.strided(dtype, extents, fill, 0, (0,) * len(shape)))

    for chunk in sorted(dataset.chunks, key=lambda chunk: chunk.origin):
        extents: Shape = tuple(min(part, whole - at) for part, whole, at in zip(step, shape, chunk.origin))
        if len(extents) != len(shape) or min(extents, default=1) < 1 or any(map(mod, chunk.origin, step)):
            raise damaged(f"{quote(name)} has the shape {shape}, and a chunk at {chunk.origin}")
        if (number := sum(map(mul, map(floordiv, chunk.origin, step), places))) > due:
            yield from filled(due, number)
        used = size if extents == step else layout.span(extents, strides) * dtype.unit_bytes
        blob, offset = _place(name, dataset, chunk, source, base, size, used)
        yield Tile(chunk.origin, layout.strided(dtype, extents, blob, offset, strides))
        due = number + 1
    if due < prod(grid):
        yield from filled(due, prod(grid))


def _place(
    name: str, dataset: Dataset, chunk: StoredChunk, source: Source, base: int, size: int, used: int
) -> tuple[Blob, int]:
    """Where the `size` bytes of a chunk start. Only the first `used` reach into the dataset's shape."""
    offset, length = base + chunk.offset, chunk.length
    if offset + length > source.size:
        raise cut_short(offset + length, source.size)
    filters = [each for bit, each in enumerate(dataset.filters) if not chunk.filter_mask >> bit & 1]
    names = [filter for filter, _ in filters]
    if (
        size > length * _DEFLATE_CEILING
        if "zlib" in names
        else length != size + 4 * names.count("fletcher32")
    ):
        raise damaged(f"{quote(name)} has {length:,} bytes for values that take {size:,}")
    if not filters:
        return source, offset
    return Encoded(
        source, offset, length, used, "hdf5", (size, *(each for pair in filters for each in pair))
    ), 0
