"""numpy arrays of units, which is how kernels and reads hold a tensor's bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import DType, numpy_dtype, unit_dtype, unit_shape
from ckptio._core.errors import UnsupportedError
from ckptio._core.nodes import Node, Stored

Array = NDArray[Any]


def empty(node: Node) -> Array:
    """An uninitialised array for the node's units."""
    return np.empty(unit_shape(node.dtype, node.shape), unit_dtype(node.dtype))


def backed_by(node: Node, units: Array) -> Stored:
    """A node like `node` that reads from the contiguous `units`, which may be filled later."""
    return Stored(node.dtype, node.shape, Memory(units.reshape(-1).view(np.uint8).data), 0)


def values(units: Array, dtype: DType) -> Array:
    """`units` read as numbers, without a copy."""
    numeric = numpy_dtype(dtype)
    if numeric is None or dtype.block > 1:
        raise UnsupportedError(f"numpy has no {dtype} type: use raw=True for its bits")
    return units.view(numeric)


def is_plain(array: Array) -> bool:
    """Whether the array is contiguous and aligned, as the SIMD kernels need."""
    return array.flags.c_contiguous and array.flags.aligned
