"""Bytes as numpy arrays, Arrow tensors and DLPack capsules, without a copy."""

import ctypes
from collections.abc import Mapping
from contextlib import closing
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from ckptio._core.dtypes import DType, Shape, in_numpy, numpy_dtype, unit_shape
from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.nodes import Node
from ckptio._ops.units import Array
from ckptio._stream.buffers import allocate
from ckptio._stream.loading import load, read_into

if TYPE_CHECKING:
    import pyarrow as pa

_SMALL = 64 * 1024
_DLPACK_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
# Where the type code sits in each kind of capsule's struct.
_DLPACK_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


@cache
def _element(dtype: DType) -> "np.dtype[Any] | None":
    return None if dtype.startswith("float6_") else numpy_dtype(dtype)  # float6 has no agreed bit order


def _lacking(library: str, name: str, dtype: DType) -> UnsupportedError:
    """The error for a dtype that `library` lacks, with the way to get its values."""
    if dtype.kind == "quantized":
        values = "use .dequantize() for its values, or "
    elif dtype.kind in ("float", "bool") and not dtype.startswith("float6_"):
        values = 'use .cast("float32") for its values, or '
    else:
        values = "use .to_numpy() for its values, or " if dtype.kind == "complex" else ""
    return UnsupportedError(
        f"tensor {quote(name)} is {dtype}, which {library} lacks: {values}pass raw=True for its bits"
    )


def check_numpy(name: str, dtype: DType) -> None:
    if _element(dtype) is None:
        raise _lacking("numpy", name, dtype)


def check_arrow(name: str, dtype: DType) -> None:
    if not in_numpy(dtype) or dtype.kind not in ("int", "uint", "float"):
        raise _lacking("pyarrow.Tensor", name, dtype)


def as_values(data: memoryview, dtype: DType, shape: Shape, at: int = 0) -> Array:
    """The data as a numpy array of its own dtype, for which `check_numpy` has passed."""
    if dtype.block == 1:
        return np.ndarray(shape, _element(dtype), data, at)
    # ml_dtypes gives each 4-bit value a byte.
    packed = np.ndarray(prod(shape) // 2, np.uint8, data, at)
    return np.ndarray(shape, _element(dtype), np.stack([packed & 15, packed >> 4], axis=-1))


def as_bits(data: memoryview, dtype: DType, shape: Shape, at: int = 0) -> Array:
    """The data as unsigned integers of the element's width; for block types, as each row's bytes."""
    if dtype.block > 1:
        *outer, last = unit_shape(dtype, shape)
        return np.ndarray((*outer, last * dtype.unit_bytes), np.uint8, data, at)
    if dtype.unit_bytes == 16:
        return np.ndarray((*shape, 2), np.uint64, data, at)
    return np.ndarray(shape, f"u{dtype.unit_bytes}", data, at)


def as_arrow(array: Array) -> "pa.Tensor":
    import pyarrow as pa

    return pa.Tensor.from_numpy(array)


def as_capsule(data: memoryview, dtype: DType, shape: Shape, options: dict[str, Any]) -> Any:
    if in_numpy(dtype):
        return as_values(data, dtype, shape).__dlpack__(**options)
    if dtype not in _DLPACK_CODES:
        raise BufferError(f"DLPack has no {dtype} type")
    # numpy exports the bits as integers, and we correct the type code.
    capsule = as_bits(data, dtype, shape).__dlpack__(**options)
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    ctypes.c_uint8.from_address(address + _DLPACK_CODE_OFFSETS[name]).value = _DLPACK_CODES[dtype]
    return capsule


def read_bytes(name: str, node: Node) -> memoryview:
    """One tensor in new memory. A small one's is quick to get, and aligned only for its elements."""
    buffer = memoryview(bytearray(nbytes)) if 0 < (nbytes := node.nbytes) <= _SMALL else allocate(nbytes)
    read_into(name, node, buffer)
    return buffer


def read_array(name: str, node: Node, *, raw: bool = False) -> Array:
    return (as_bits if raw else as_values)(read_bytes(name, node), node.dtype, node.shape)


def to_numpy(tensors: Mapping[str, Node]) -> dict[str, Array]:
    for dtype, name in {node.dtype: name for name, node in tensors.items()}.items():
        check_numpy(name, dtype)
    with closing(load(tensors)) as filled:
        return {
            part.name: as_values(buffer, part.node.dtype, part.node.shape, part.at)
            for parts, buffer in filled
            for part in parts
        }
