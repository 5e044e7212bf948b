"""Where the values of a sparse tensor lie in its dense form."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptio._model.dtypes import Shape
from ckptio._model.errors import FormatError
from ckptio._model.nodes import Sparse
from ckptio._ops.cast import values

Array = NDArray[Any]
Indices = NDArray[np.int64]


def coordinates(node: Sparse, parts: list[Array]) -> tuple[Indices, Array]:
    """The sorted, distinct row-major indices of the stored elements, and their units. Repeats add up."""
    *indices, units = (part.reshape(each.shape) for part, each in zip(parts, node.parts))
    if not units.size:
        return np.empty(0, np.int64), units.reshape(-1)
    numbers = [values(part, each.dtype).astype(np.int64) for part, each in zip(indices, node.parts)]
    if node.layout == "coo":
        flat = _from_coordinates(node.shape, numbers[0])
    else:
        flat = _from_compressed(node, numbers[0], numbers[1], units.shape)
    # Each index so far stands for a whole run of the trailing, dense axes.
    run = units.size // flat.size
    flat, units = (flat.reshape(-1, 1) * run + np.arange(run)).reshape(-1), units.reshape(-1)
    if (flat[1:] > flat[:-1]).all():
        return flat, units
    distinct, slots = np.unique(flat, return_inverse=True)
    sums = np.zeros(len(distinct), units.dtype)
    if len(distinct) == len(flat):
        sums[slots] = units
    else:
        with np.errstate(all="ignore"):
            np.add.at(values(sums, node.dtype), slots, values(units, node.dtype))
    return distinct, sums


def _check_within(indices: Indices, extent: int) -> None:
    if indices.min() < 0 or indices.max() >= extent:
        raise FormatError("a sparse tensor has an index outside its shape: the file is damaged")


def _from_coordinates(shape: Shape, indices: Indices) -> Indices:
    flat = np.zeros(indices.shape[1], np.int64)
    for extent, along in zip(shape, indices):
        _check_within(along, extent)
        flat = flat * extent + along
    return flat


def _from_compressed(node: Sparse, compressed: Indices, plain: Indices, values_shape: Shape) -> Indices:
    """An index for each (batch, entry, row in block, column in block)."""
    batch, count = plain.ndim - 1, plain.shape[-1]
    rows, columns = node.shape[batch : batch + 2]
    height, width = values_shape[batch + 1 : batch + 3] if node.layout.startswith("b") else (1, 1)
    _check_within(compressed, count + 1)
    lengths = np.diff(compressed)
    if compressed[..., 0].any() or (compressed[..., -1] != count).any() or (lengths < 0).any():
        raise FormatError("a sparse tensor's compressed indices are out of order: the file is damaged")
    # Lines are numbered on through the batches.
    batches, line = np.divmod(np.repeat(np.arange(lengths.size), lengths.reshape(-1)), lengths.shape[-1])
    row, column = (plain.reshape(-1), line) if node.layout.endswith("c") else (line, plain.reshape(-1))
    _check_within(row, rows // height)
    _check_within(column, columns // width)
    corner = batches * (rows * columns) + row * (height * columns) + column * width
    flat: Indices = corner[:, None, None] + np.arange(height)[:, None] * columns + np.arange(width)
    return flat
