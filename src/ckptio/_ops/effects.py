"""What a kernel did to the values of a part of a tensor, found while they are still in the cache."""

from enum import Flag, auto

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


def _is_all_zero(units: Array, dtype: DType) -> bool:
    if dtype == "float8_e8m0fnu":  # It has no zero.
        return False
    has_negative_zero = dtype.kind == "float" and not dtype.endswith("fnuz")
    mask = (1 << 8 * dtype.unit_bytes - has_negative_zero) - 1
    # In nearly every tensor, the first value settles it.
    return not (units.item(0) & mask or int(np.bitwise_or.reduce(units, axis=None)) & mask)


def of_rounding(units: Array, source: DType, out: Array, dtype: DType, overflowed: bool) -> Effect:
    """The effect of having filled `out` with `units` as another type."""
    if overflowed:
        return Effect.OVERFLOWED | Effect.SURVIVED
    if not out.size or dtype.kind == "complex" or not _is_all_zero(out, dtype):
        return Effect.SURVIVED
    return Effect.NONE if _is_all_zero(units, source) else Effect.ZEROED
