"""Listed positions of an axis: picking them from arrays, and moving the list down to where the bytes are."""

from bisect import bisect_left
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckptio._core.blobs import Encoded, Memory, Source
from ckptio._core.dtypes import unit_shape
from ckptio._core.nodes import Map, Node, Stored, Tile, Tiled, View
from ckptio._core.ranges import merged
from ckptio._ops import layout
from ckptio._ops.table import operation
from ckptio._ops.units import Array
from ckptio._ops.views import tightened

# Computing this many unwanted bytes takes about as long as planning another piece does.
_LARGEST_GAP = 256 * 1024


def under(node: Node) -> Node:
    """The node that a chain of gathers picks from; any other as it is."""
    while layout.is_gather(node):
        node = node.inputs[0]
    return node


def lists_of(node: Node) -> dict[int, Array]:
    """For each axis that a chain of gathers picks along, the positions in the node `under` it."""
    lists: dict[int, Array] = {}
    while layout.is_gather(node):
        axis, positions = node.args[0], np.array(node.args[1:], np.intp)
        lists[axis], node = positions[lists[axis]] if axis in lists else positions, node.inputs[0]
    return lists


def picked(units: Array, axis: int, positions: Array) -> Array:
    if units.flags.c_contiguous:  # `take` is the quicker, but would first copy any other array whole.
        return units.take(positions, axis, mode="clip")
    return units[(slice(None),) * axis + (positions,)]


def take(node: Map, out: Array, units: Array) -> None:
    out[...] = picked(units, int(node.args[0]), np.array(node.args[1:], np.intp))


def pushed_down(node: Any) -> Node:
    """The gather's values, with its list a step closer to the stored bytes, so that less is computed."""
    (source,), axis, positions = node.inputs, node.args[0], node.args[1:]
    if type(stored := under(source)) is Stored and isinstance(stored.blob, Source | Encoded | Memory):
        return node  # type: ignore[no-any-return]
    if layout.is_gather(source) or isinstance(source, View):
        form = tightened(source) if isinstance(source, View) else pushed_down(source)
        if not isinstance(form, View) and form != source:
            return layout.gather(form, axis, positions)
    elif isinstance(source, Map) and (inputs := _picked_inputs(source, axis, positions)):
        return replace(source, shape=node.shape, inputs=inputs)
    distinct = sorted(set(positions))
    cut: Any = _of_tiles if isinstance(source, Tiled) else _of_clusters
    if len(distinct) == source.shape[axis] or (pieces := cut(source, axis, distinct)) is None:
        return node  # type: ignore[no-any-return]
    rank = {position: at for at, position in enumerate(distinct)}
    return layout.gather(pieces, axis, [rank[position] for position in positions])


def _picked_inputs(node: Map, axis: int, positions: tuple[int, ...]) -> tuple[Node, ...] | None:
    """The inputs for these positions, if the operation makes each from the same position of its inputs."""
    probe = range(1)
    box = tuple(probe if each == axis else range(extent) for each, extent in enumerate(node.shape))
    needs = operation(node.op).needs(node, box)
    if needs is None or needs.output[axis] is not probe or needs.output != box:
        return None
    inputs = []
    for each, needed in zip(node.inputs, needs.inputs):
        for along, (wanted, extent) in enumerate(zip(needed, each.shape)):
            if wanted is probe:
                each = layout.gather(each, along, positions)
            elif wanted != range(extent):
                return None
        inputs.append(each)
    return tuple(inputs)


def _of_tiles(node: Tiled, axis: int, distinct: list[int]) -> Node:
    """These sorted positions, each picked from its own tile."""
    tiles = []
    for tile in node.tiles:
        start, before, after = tile.origin[axis], tile.origin[:axis], tile.origin[axis + 1 :]
        low, high = bisect_left(distinct, start), bisect_left(distinct, start + tile.node.shape[axis])
        if low < high:
            own = layout.gather(tile.node, axis, [position - start for position in distinct[low:high]])
            tiles.append(Tile((*before, low, *after), own))
    return Tiled(node.dtype, (*node.shape[:axis], len(distinct), *node.shape[axis + 1 :]), tuple(tiles))


def _of_clusters(node: Node, axis: int, distinct: list[int]) -> Node | None:
    """These sorted positions, with the wide gaps between them cut out; None if there are no such gaps."""
    step = prod(unit_shape(node.dtype, node.shape)[axis + 1 :]) * node.dtype.unit_bytes
    clusters = [
        [at for at, _ in run] for *_, run in merged(((at, 1) for at in distinct), _LARGEST_GAP // step)
    ]
    return (
        layout.concat([layout.gather(node, axis, each) for each in clusters], axis) if clusters[1:] else None
    )
