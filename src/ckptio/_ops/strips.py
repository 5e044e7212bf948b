"""Working on a few rows at a time in float32, so that each pass finds them still in the cache."""

from collections.abc import Iterator

import numpy as np

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._ops.cast import cast, downcast_flat, upcast_flat
from ckptio._ops.effects import Effect, of_rounding
from ckptio._ops.units import Array, is_plain

# Shorter strips suit the cache better, but threads then lose more in handing the GIL over between passes.
_STRIP = 1 << 18


def strips(rows: int, columns: int, multiple: int = 1) -> Iterator[tuple[slice, Array]]:
    """Cut the rows into strips, and yield each with a float32 buffer of its shape. All share one buffer."""
    step = max(1, _STRIP // columns // multiple) * multiple
    buffer = np.empty((min(step, rows), columns), np.float32)
    for start in range(0, rows, step):
        yield slice(start, start + step), buffer[: rows - start]


def upcast(units: Array, dtype: DType, out: Array) -> Array:
    """Fill the float32 `out` and return it. A strip is in the cache already, so it is not cut further."""
    if is_plain(units) and is_plain(out):
        upcast_flat(units.reshape(-1), dtype, out.reshape(-1))
    else:
        cast(units, dtype, out.view(np.uint32), FLOAT32)
    return out


def downcast(wide: Array, out: Array, dtype: DType) -> Effect:
    """Fill `out` with the float32 `wide` as `dtype`."""
    units = wide.view(np.uint32)
    if dtype is not FLOAT32 and is_plain(wide) and is_plain(out):
        overflowed = downcast_flat(wide.reshape(-1), out.reshape(-1), dtype, wide.size)
    else:
        overflowed = cast(units, FLOAT32, out, dtype)
    return of_rounding(units, FLOAT32, out, dtype, overflowed)
