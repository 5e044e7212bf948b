"""Finding the part of its input that a view draws on, so that the rest is neither read nor computed."""

from bisect import bisect_right
from collections.abc import Iterator

from ckptio._core.dtypes import Shape, unit_shape
from ckptio._core.nodes import Node, Stored, Tile, Tiled, View
from ckptio._ops import layout
from ckptio._ops.layout import restride, row_major, span, strides_of

# An input this small is cheaper to compute whole than to cut up.
_SMALL_INPUT = 16 * 1024


def lowest(shape: Shape, strides: Shape) -> int:
    """How far the first unit in storage lies from a view's offset. It is below zero after a reversal."""
    return sum((extent - 1) * stride for extent, stride in zip(shape, strides) if stride < 0)


def tightened(view: View) -> Node:
    """A node with the view's values, whose input is cut down to about what the view needs."""
    source, block = view.node, view.dtype.block
    if isinstance(source, Stored) and source.strides is None:
        return restride(source, view.shape, view.offset, view.strides)
    whole_blocks = block == 1 or view.shape[-1] % block == 0
    if whole_blocks and isinstance(source, Tiled) and (tiles := _ranges_under(view, source)):
        return Tiled(view.dtype, view.shape, tuple(_over_tiles(view, tiles)))
    if source.count <= max(2 * view.count, _SMALL_INPUT):
        return view
    return (_over_box(view) if block == 1 else None) or _over_range(view)


def _ranges_under(view: View, source: Tiled) -> list[Tile]:
    """The tiles that the view spans, if they are flat, plain ranges of a file, as a Parquet tensor's are."""
    shape, strides, block = unit_shape(view.dtype, view.shape), strides_of(view), view.dtype.block
    low = view.offset + lowest(shape, strides)
    tiles = (
        source.near([range(low * block, (low + span(shape, strides)) * block)])
        if len(source.shape) == 1
        else []
    )
    return tiles if all(type(tile.node) is Stored and tile.node.strides is None for tile in tiles) else []


def _over_tiles(view: View, tiles: list[Tile]) -> Iterator[Tile]:
    """Cut the view along its longest strides until each piece lies within one tile."""
    block, strides = view.dtype.block, strides_of(view)
    tiles = sorted((tile for tile in tiles if tile.node.count), key=lambda tile: tile.origin)
    starts = [tile.origin[0] // block for tile in tiles]

    def in_elements(units: Shape) -> Shape:
        return (*units[:-1], units[-1] * block) if units else ()

    pieces = [((0,) * len(strides), unit_shape(view.dtype, view.shape), view.offset)]
    while pieces:
        origin, shape, offset = pieces.pop()
        low = offset + lowest(shape, strides)
        number = bisect_right(starts, low) - 1
        room = starts[number] + tiles[number].node.count // block - low
        if span(shape, strides) <= room:
            piece = restride(tiles[number].node, in_elements(shape), offset - starts[number], strides)
            yield Tile(in_elements(origin), piece)
            continue
        axis = max((a for a in range(len(shape)) if shape[a] > 1), key=lambda a: abs(strides[a]))
        row = span(shape, strides) - (shape[axis] - 1) * abs(strides[axis])
        fitting = max(1, (room - row) // abs(strides[axis]) + 1)
        cut = fitting if strides[axis] > 0 else shape[axis] - fitting
        for first, extent in ((cut, shape[axis] - cut), (0, cut)):
            moved = (*origin[:axis], origin[axis] + first, *origin[axis + 1 :])
            extents = (*shape[:axis], extent, *shape[axis + 1 :])
            pieces.append((moved, extents, offset + first * strides[axis]))


def _over_box(view: View) -> Node | None:
    """Tighten a slice or a transpose, whose axes each follow one axis of the input. Otherwise None."""
    source, steps = view.node, row_major(view.node.shape)
    corner = [view.offset // step % extent for step, extent in zip(steps, source.shape)]
    box = [range(first, first + 1) for first in corner]
    followed: dict[int, int] = {}
    for axis, (extent, stride) in enumerate(zip(view.shape, strides_of(view))):
        if extent > 1 and stride:
            along = next(each for each, step in enumerate(steps) if step <= abs(stride))
            step, rest = divmod(stride, steps[along])
            last = corner[along] + step * (extent - 1)
            if rest or along in followed.values() or not 0 <= last < source.shape[along]:
                return None
            followed[axis], box[along] = along, range(corner[along], corner[along] + step * extent, step)
    picked = layout.narrow(source, box)
    if isinstance(picked, View) and picked.node == source:  # its operation cannot be cut any finer
        return None
    dense = row_major(picked.shape)
    strides = tuple(dense[followed[axis]] if axis in followed else 0 for axis in range(len(view.shape)))
    return restride(picked, view.shape, 0, strides)


def _over_range(view: View) -> Node:
    """Tighten any view, to the input's row-major units from the first that it needs to the last."""
    shape, strides = unit_shape(view.dtype, view.shape), strides_of(view)
    start, count = view.offset + lowest(shape, strides), span(shape, strides)
    if 2 * count * view.dtype.block >= view.node.count:
        return view
    pieces = [
        restride(each, (each.count,), 0, None) for each in layout.flat_pieces(view.node, start, start + count)
    ]
    return restride(layout.concat(pieces, 0), view.shape, view.offset - start, view.strides)
