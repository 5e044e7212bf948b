"""Casts that equal torch's bit for bit, apart from the payload of a NaN."""

from typing import Any

import numpy as np

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._ops.units import Array, is_plain, values

# Elements at a time, so that a second pass finds them still in the cache.
_STRIP = 1 << 17
# Types that numkong's SIMD kernels handle without importing ml_dtypes, and their largest finite values.
_SIMD = {"bfloat16": 3.3895313892515355e38, "float16": 65504.0}


# For each float8 type: numkong's nearest one, its own largest value, and the ratio of their values.
_FLOAT8 = {
    "float8_e4m3fn": ("e4m3", 448.0, 1),
    "float8_e5m2": ("e5m2", 57344.0, 1),
    "float8_e4m3fnuz": ("e4m3", 240.0, 2),
    "float8_e5m2fnuz": ("e5m2", 57344.0, 2),
}
_SIMD_FLOAT8_RANGE = {"e4m3": 448.0, "e5m2": 57344.0}
_SIMD_WIDENED = {"bfloat16": "bfloat16", "float16": "float16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def upcast_flat(units: Array, dtype: DType, out: Array) -> None:
    """Fill the flat float32 array `out` with the values of `units`."""
    if dtype in _SIMD_WIDENED:
        import numkong

        name: Any = _SIMD_WIDENED[dtype]
        target: Any = out
        numkong.astype(
            numkong.from_pointer(units.ctypes.data, units.shape, name, owner=units), "float32", out=target
        )
    else:
        np.copyto(out, values(units, dtype), casting="unsafe")


@np.errstate(over="ignore")  # The sum of squares may overflow where no value does.
def _downcast_simd(wide: Array, out: Array, dtype: DType, step: int) -> bool:
    """`downcast_flat`, for the 16-bit types."""
    import numkong

    name: Any = str(dtype)
    target: Any = numkong.from_pointer(out.ctypes.data, out.shape, name, owner=out)
    squared, overflow = _SIMD[name] ** 2, False
    for start in range(0, len(wide), step):
        strip = slice(start, start + step)
        numbers: Any = wide[strip]
        # One quick pass proves that no value is too large, infinite or NaN. It goes first, since numkong's
        # AVX-512 kernel is several times slower on numbers that are not yet in the cache.
        ordinary = float(numbers.dot(numbers)) < squared
        numkong.astype(numbers, name, out=target[strip])
        if not ordinary:
            bits, (infinity, nan) = out[strip], (0x7F80, 0x7FC0) if name == "bfloat16" else (0x7C00, 0x7E00)
            bits[np.isnan(numbers)] = nan  # numkong rounds some NaNs away
            overflow |= bool((np.isfinite(numbers) & (bits & 0x7FFF == infinity)).any())
    return overflow


def _downcast_to_exponent(wide: Array, out: Array) -> bool:
    """Cast to float8_e8m0fnu as torch does: no sign, zero as the least value, and halves rounded up."""
    bits = wide.view(np.uint32) & 0x7FFFFFFF
    # Only between the two least values does a half round down.
    out[...] = np.minimum((bits + 0x3FFFFF + (bits != 0x400000)) >> 23, 0xFF)
    return bool(out.max() == 0xFF and (np.isfinite(wide) & (out == 0xFF)).any())


def simd_cast(wide: Any, out: Array, name: Any) -> None:
    import numkong

    numkong.astype(wide, name, out=numkong.from_pointer(out.ctypes.data, out.shape, name, owner=out))


def downcast_flat(wide: Array, out: Array, dtype: DType, step: int = _STRIP) -> bool:
    """Fill `out` with the units of a smaller float type. True if a finite value overflowed."""
    if dtype in _SIMD:
        return _downcast_simd(wide, out, dtype, step)
    if dtype == "float8_e8m0fnu":
        return _downcast_to_exponent(wide, out)
    name, largest, scale = _FLOAT8[dtype]
    low, high = wide.min(), wide.max()
    ordinary = -largest <= low and high <= largest  # False too if there is a NaN
    # numkong loses NaNs and has overflows of its own, so it gets only numbers that are in its range.
    if ordinary and max(-low, high) * scale <= _SIMD_FLOAT8_RANGE[name]:
        simd_cast(wide if scale == 1 else wide * np.float32(scale), out, name)
        if scale > 1:
            # These types have no negative zero, and use its code for NaN.
            out *= (out != 0x80).view(np.uint8)
        return False
    # torch saturates this one type, which has no infinity, where ml_dtypes gives NaN.
    saturate = dtype == "float8_e4m3fn" and not ordinary
    np.copyto(values(out, dtype), wide.clip(-largest, largest) if saturate else wide, casting="unsafe")
    return not ordinary and bool((np.isfinite(wide) & (abs(wide) > largest)).any())


def _cast_strip(units: Array, source: DType, out: Array, dtype: DType) -> bool:
    if source.kind == "complex" or dtype.kind != "float":
        return _cast_exact(units, source, out, dtype)
    if source is FLOAT32:
        wide = units.view(np.float32)
    elif dtype == "float64" and source not in _SIMD:
        return _cast_exact(units, source, out, dtype)
    else:
        wide = out.view(np.float32) if dtype is FLOAT32 else np.empty(len(units), np.float32)
        upcast_flat(units, source, wide)
    overflow = source == "float64" and bool((np.isinf(wide) & np.isfinite(units.view(np.float64))).any())
    if dtype == "float64":
        out.view(np.float64)[...] = wide
    elif dtype is not FLOAT32:
        overflow |= downcast_flat(wide, out, dtype)
    return overflow


def _cast_exact(units: Array, source: DType, out: Array, dtype: DType) -> bool:
    """Cast without passing through float32. An integer that does not fit counts as an overflow."""
    numbers = units.view(np.float16).astype(np.float32).view(np.complex64) if source == "complex32" else None
    numbers = values(units, source) if numbers is None else numbers
    np.copyto(values(out, dtype), numbers, casting="unsafe")
    integers = {source.kind, dtype.kind} <= {"int", "uint"}
    return integers and not np.array_equal(values(out, dtype), numbers)


def cast(units: Array, source: DType, out: Array, dtype: DType) -> bool:
    """Fill `out` with `units` as another type. True if a finite value was too large for it."""
    if source is dtype:
        out[...] = units
        return False
    flat = (units if is_plain(units) else np.array(units, order="C")).reshape(-1)
    direct = is_plain(out)
    result = out.reshape(-1) if direct else np.empty(out.size, out.dtype)
    overflow = False
    # The commonest casts need no temporaries. Narrowing cuts its own strips, and widening is a single pass.
    is_direct = (source is FLOAT32 and dtype in _SIMD) or (dtype is FLOAT32 and source in _SIMD_WIDENED)
    step = len(flat) + 1 if is_direct else _STRIP
    for start in range(0, len(flat), step):
        strip = slice(start, start + step)
        overflow |= _cast_strip(flat[strip], source, result[strip], dtype)
    if not direct:
        out[...] = result.reshape(out.shape)
    return overflow
