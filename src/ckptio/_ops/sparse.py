"""Where the values of a sparse tensor lie in its dense form."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from ckptio._core.dtypes import Shape
from ckptio._core.errors import FormatError
from ckptio._core.nodes import Sparse
from ckptio._ops.units import Array, values

Indices = NDArray[np.int64]


def run_length(node: Sparse) -> int:
    """How many stored values lie together in the dense form: a row of a block, or the dense axes."""
    *indices, stored = node.parts
    leading = 1 if node.layout == "coo" else len(indices[1].shape) + node.layout.startswith("b")
    return max(1, prod(stored.shape[leading:]))


def find_runs(node: Sparse, parts: list[Array]) -> tuple[Indices, Array]:
    """The sorted, distinct numbers of the stored runs in the dense form, and their units. Repeats add up."""
    *indices, units = parts
    run = run_length(node)
    if not units.size:
        return np.empty(0, np.int64), units.reshape(0, run)
    numbers = [
        values(part, each.dtype).astype(np.int64, copy=False) for part, each in zip(indices, node.parts)
    ]
    if node.layout == "coo":
        flat = _from_coordinates(node.shape, numbers[0])
    else:
        flat = _from_compressed(node, numbers[0], numbers[1], units.shape)
    flat, units = flat.reshape(-1), units.reshape(-1, run)
    if (flat[1:] > flat[:-1]).all():
        return flat, units
    distinct, slots = np.unique(flat, return_inverse=True)
    sums = np.zeros((len(distinct), run), units.dtype)
    if len(distinct) == len(flat):
        sums[slots] = units
    else:
        with np.errstate(all="ignore"):
            np.add.at(values(sums, node.dtype), slots, values(units, node.dtype))
    return distinct, sums


def densify(numbers: Indices, runs: Array, start: int, stop: int) -> Array:
    """The dense units [start, stop), from what `find_runs` gave."""
    run = runs.shape[1]
    first, last = start // run, -(-stop // run)
    low, high = np.searchsorted(numbers, [first, last])
    dense = np.zeros((last - first, run), runs.dtype)
    dense[numbers[low:high] - first] = runs[low:high]
    return dense.reshape(-1)[start - first * run : stop - first * run]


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
    """The number of the run for each (batch, entry, row in block)."""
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
    across = columns // width
    corner = (batches * rows + row * height) * across + column
    flat: Indices = corner[:, None] + np.arange(height) * across
    return flat
