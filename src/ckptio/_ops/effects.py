"""What a kernel did to the values of a part of a tensor, found while they are still in the cache."""

from enum import Flag, auto
from functools import cache

import numpy as np

from ckptio._core.dtypes import DType
from ckptio._ops.units import Array


class Effect(Flag):
    NONE = 0
    OVERFLOWED = auto()
    """A finite value was too large for the type that it was rounded to."""
    NON_FINITE = auto()
    """Arithmetic made a NaN or an infinity of a finite value."""
    ZEROED = auto()
    """Rounding left only zeros of a part that had other values."""
    SURVIVED = auto()
    """Rounding left a value that is not zero."""


@cache
def _magnitude_bits(dtype: DType) -> int | None:
    """The bits that are clear in a zero. None for the types that no rounding makes zero."""
    if dtype == "float8_e8m0fnu" or dtype.kind == "complex":
        return None
    has_negative_zero = dtype.kind == "float" and not dtype.endswith("fnuz")
    return (1 << 8 * dtype.unit_bytes - has_negative_zero) - 1


def _is_all_zero(units: Array, dtype: DType) -> bool:
    if (mask := _magnitude_bits(dtype)) is None:
        return False
    # In nearly every tensor, the first value settles it.
    return not (units.item(0) & mask or int(np.bitwise_or.reduce(units, axis=None)) & mask)


def all_zero(batch: Array, dtype: DType) -> list[int]:
    """The numbers of the tensors in a batch that hold only zeros."""
    if (mask := _magnitude_bits(dtype)) is None:
        return []
    rows = batch.reshape(len(batch), -1)
    return [
        each for each in np.flatnonzero(rows[:, 0] & mask == 0).tolist() if _is_all_zero(rows[each], dtype)
    ]


def of_rounding(units: Array, source: DType, out: Array, dtype: DType, overflowed: bool) -> Effect:
    """The effect of having filled `out` with `units` as another type."""
    if overflowed:
        return Effect.OVERFLOWED | Effect.SURVIVED
    if not out.size or not _is_all_zero(out, dtype):
        return Effect.SURVIVED
    return Effect.NONE if _is_all_zero(units, source) else Effect.ZEROED
