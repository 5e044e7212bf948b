"""Stored units as numbers to compute on."""

from functools import cache

import numpy as np

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._core.errors import UnsupportedError, quote
from ckptio._ops import blocks
from ckptio._ops.cast import cast
from ckptio._ops.units import Array


def has_values(dtype: DType) -> bool:
    """Whether ckptio can decode this type to numbers."""
    return dtype in blocks.DEQUANTIZABLE if dtype.block > 1 else dtype.kind != "bits"


def require_values(name: str, dtype: DType) -> None:
    if not has_values(dtype):
        raise UnsupportedError(f"tensor {quote(name)} is {dtype}, which ckptio cannot decode")


def _widened(units: Array, dtype: DType) -> Array:
    out = np.empty(len(units), np.float32)
    cast(units, dtype, out.view(np.uint32), FLOAT32)
    return out


@cache
def _every_value(dtype: DType) -> Array:
    with np.errstate(all="ignore"):  # Some of them are NaN.
        return _widened(np.arange(256, dtype=np.uint8), dtype)


def numbers(units: Array, dtype: DType) -> Array:
    """Decode units to flat float32 where that is exact, and otherwise to float64 or complex128."""
    if dtype.block > 1:
        out = np.empty((len(units), dtype.block), np.float32)
        blocks.dequantize(dtype, units.view(np.uint8).reshape(len(units), -1), out)
        return out.reshape(-1)
    if dtype.kind == "complex":
        return units.view(f"f{dtype.unit_bytes // 2}").astype(np.float64).view(np.complex128)
    if dtype.kind != "float":
        return units.view(str(dtype)).astype(np.float32 if dtype.unit_bytes < 4 else np.float64)
    if dtype.unit_bytes == 1:
        return _every_value(dtype).take(units)
    return _widened(units, dtype) if dtype.unit_bytes == 2 else units.view(str(dtype))


def exact(units: Array, dtype: DType) -> Array:
    """`numbers`, but with integers and booleans as they are."""
    return units.view(str(dtype)) if dtype.kind in ("bool", "int", "uint") else numbers(units, dtype)


def reals(units: Array, dtype: DType) -> Array:
    """`numbers`, with each complex one as its magnitude."""
    values = numbers(units, dtype)
    return np.where(np.isnan(values), np.nan, abs(values)) if dtype.kind == "complex" else values
