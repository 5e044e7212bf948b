"""A tensor from chunks, with the check that they cover its shape exactly once."""

import os
from collections.abc import Iterable
from math import prod

from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, quote
from ckptio._core.nodes import Node, Tile, Tiled


def assemble(name: str, dtype: DType, shape: Shape, chunks: Iterable[Tile]) -> Node:
    """The tensor called `name`, of `dtype` and `shape`, that `chunks` make up.

    It raises `FormatError` if they overlap or leave a gap.

    >>> from ckptio import plugin
    >>> half = plugin.Stored(plugin.as_dtype("int8"), (2,), plugin.Memory(b"ab"), 0)
    >>> plugin.assemble("w", half.dtype, (4,), [plugin.Tile((0,), half), plugin.Tile((2,), half)]).shape
    (4,)
    """
    # Ranks that save independently may each save the same replica.
    distinct: dict[str, Tile] = {}
    for tile in chunks:
        part = tile.node.shape
        if tile.node.dtype is not dtype or not len(tile.origin) == len(part) == len(shape):
            raise FormatError(f"the chunks of tensor {quote(name)} differ in dtype or rank")
        if any(start + extent > whole for start, extent, whole in zip(tile.origin, part, shape)):
            raise FormatError(f"a chunk of tensor {quote(name)} lies outside its shape, {shape}")
        if dtype.block > 1 and part != shape and (part[-1] % dtype.block or tile.origin[-1] % dtype.block):
            raise FormatError(f"a chunk of tensor {quote(name)} cuts a block of {dtype}")
        if 0 not in part:
            distinct.setdefault(f"{tile.origin}{part}", tile)
    tiles = sorted(distinct.values(), key=lambda tile: tile.origin)
    held = sum(tile.node.count for tile in tiles)
    if held != prod(shape) or (len(tiles) > 1 and not _cover_once(shape, tiles)):
        raise FormatError(
            f"the chunks of tensor {quote(name)} overlap or leave a gap: they hold {held:,} values for shape "
            f"{shape}. Check that the files of every rank are there, and come from one save"
        )
    return tiles[0].node if len(tiles) == 1 else Tiled(dtype, shape, tuple(tiles))


def _cover_once(shape: Shape, tiles: list[Tile]) -> bool:
    """Whether the tiles cover the shape once, by their volume with each coordinate moved at random.

    An exact cover adds up however the axes are stretched. Any other does so by a chance of about 2**-60,
    and this takes linear time where comparing the boxes in pairs would not.
    """
    salt = os.urandom(8).hex()

    def volume(origin: Shape, extents: Shape) -> int:
        return prod(
            hash(f"{salt} {axis} {start + extent}") - hash(f"{salt} {axis} {start}")
            for axis, (start, extent) in enumerate(zip(origin, extents))
        )

    return sum(volume(tile.origin, tile.node.shape) for tile in tiles) == volume((0,) * len(shape), shape)
