"""`Tensor.to_dask`: a Dask array whose chunks each lie together in the file."""

from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from ckptio._core.blobs import Encoded
from ckptio._core.dtypes import FLOAT32, Shape, numpy_dtype, widened
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored, Tiled, View, nodes_in
from ckptio._integrations.libraries import library
from ckptio._ops import casting, indexing
from ckptio._ops.table import row_step
from ckptio._ops.units import Array
from ckptio._repo.prepare import prepare
from ckptio._stream import arrays
from ckptio._stream.strides import storage_order


@dataclass(frozen=True)
class _Sliceable:
    """All that Dask asks of an array. Unlike a tensor, it does not read ahead of what seems to be a loop."""

    name: str
    node: Node
    shape: Shape
    dtype: "np.dtype[Any] | None"
    ndim: int

    def __getitem__(self, key: Any) -> Array:
        return arrays.to_numpy({self.name: indexing.index(self.node, key)})[self.name]


def _borders(whole: list[Node], shape: Shape) -> list[list[int]]:
    """On each axis, where the separately stored pieces of the tensor begin and end."""
    starts = [{0, extent} for extent in shape]
    for tiled in (node for node in whole if type(node) is Tiled):
        for origin in (tile.origin for tile in tiled.tiles):
            if tiled.shape == shape:
                for axis, at in enumerate(origin):
                    starts[axis].add(at)
            elif len(origin) == 1 and origin[0] % prod(shape[1:]) == 0:  # the chunks of a table are flat
                starts[0].add(origin[0] // prod(shape[1:]))
    return [sorted(each) for each in starts]


def _chunks(node: Node, size: int) -> list[tuple[int, ...]]:
    """The lengths of the chunks on each axis. The axes that are innermost in the file stay whole."""
    shape, parts = node.shape, list(nodes_in(node))
    if not node.count:
        return [(extent,) for extent in shape]
    borders = _borders([each for each in parts if each.count == node.count], shape)
    # What is compressed decodes only from its start, so each cut would read that again.
    is_encoded = any(type(each) is Stored and type(each.blob) is Encoded for each in parts)
    room = node.count if is_encoded else max(1, size // node.dtype.unit_bytes)
    views = (each for each in parts if isinstance(each, Stored | View) and len(each.shape) == len(shape))
    view = max(views, key=lambda each: each.count, default=None)
    order = storage_order(view.shape, view.strides) if view and view.strides else range(len(shape))
    rows = max(row_step(each) for each in parts if each.count == node.count)
    lengths: dict[int, tuple[int, ...]] = {}
    for axis in reversed(order):
        step = room // rows * rows or room if axis == order[0] else room
        cuts = [at for low, high in pairwise(borders[axis]) for at in range(low, high, step)]
        lengths[axis] = tuple(high - low for low, high in pairwise([*cuts, shape[axis]]))
        room = max(1, room // max(lengths[axis]))
    return [lengths[axis] for axis in range(len(shape))]


def dask_array(name: str, node: Node, limits: Limits, size: int) -> Any:
    da = library("dask.array", "to_dask", "'dask[array]'")
    # Dask adds up in the array's own type, in which bfloat16 stops counting at 256.
    node = casting.dequantized(name, prepare({name: node}, limits)[name], FLOAT32)
    node = casting.cast(name, node, widened(node.dtype))
    arrays.check_numpy(name, node.dtype)
    source = _Sliceable(name, node, node.shape, numpy_dtype(node.dtype), len(node.shape))
    meta = np.empty((0,) * source.ndim, source.dtype)
    return da.from_array(source, tuple(_chunks(node, size)), asarray=False, fancy=False, meta=meta)
