"""Working on a few rows at a time in float32, so that each pass finds them still in the cache."""

from collections.abc import Iterator

import numpy as np

from ckptio._model.dtypes import FLOAT32, DType
from ckptio._ops.cast import Array, cast

_STRIP = 1 << 17


def strips(rows: int, columns: int, multiple: int = 1) -> Iterator[tuple[slice, Array]]:
    """Each run of rows, with a float32 buffer of its shape. They all share one."""
    step = max(1, _STRIP // columns // multiple) * multiple
    buffer = np.empty((min(step, rows), columns), np.float32)
    for start in range(0, rows, step):
        yield slice(start, start + step), buffer[: rows - start]


def widen(units: Array, dtype: DType, out: Array) -> Array:
    cast(units, dtype, out.view(np.uint32), FLOAT32)
    return out


def narrow(wide: Array, out: Array, dtype: DType) -> bool:
    """True if a finite value was too large for `dtype`."""
    return cast(wide.view(np.uint32), FLOAT32, out, dtype)
