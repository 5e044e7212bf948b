"""One column of a table, as a plot needs it: by tensor, in order, and with what must be marked."""

from math import isfinite, nan
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ckptio._core.errors import ArgumentError, quote
from ckptio._core.layer_order import in_layer_order
from ckptio._explore.notable import not_finite
from ckptio._ops.units import Array

_SPOILS = ("nans", "infs", "not_finite")


class Measure(NamedTuple):
    name: str
    value: float
    """NaN where the table has a null, or a number that is not finite."""
    is_spoiled: bool
    """Whether it has no value, or one that leaves out some NaNs or infinities."""
    step: Any


def check_column(column: str, schema: pa.Schema) -> None:
    numeric = [f.name for f in schema if pa.types.is_floating(f.type) or pa.types.is_integer(f.type)]
    if "name" not in schema.names:
        raise ArgumentError("the table has no column 'name': give the result of stats() or of diff()")
    # A data frame forgets the type of a column that is all null.
    if column not in numeric and not (column in schema.names and pa.types.is_null(schema.field(column).type)):
        raise ArgumentError(f"{quote(column)} is not a column of numbers: choose from {', '.join(numeric)}")


def measures(table: pa.Table, column: str) -> list[Measure]:
    """The rows, with layer 2 before layer 10."""
    check_column(column, table.schema)
    wanted = [name for name in table.schema.names if name in ("name", "step", column, *_SPOILS)]
    found = []
    for row in table.select(wanted).to_pylist():
        has_value = row[column] is not None and isfinite(row[column])
        is_spoiled = not has_value or (not_finite(row) > 0 and column not in _SPOILS)
        found.append(
            Measure(str(row["name"]), row[column] if has_value else nan, is_spoiled, row.get("step"))
        )
    order = {name: at for at, name in enumerate(in_layer_order(dict.fromkeys(each.name for each in found)))}
    return sorted(found, key=lambda each: order[each.name])


def rises(cells: Array, least: float) -> list[tuple[int, int]]:
    """The row and column of the first rise in magnitude by a factor of `least`, and those of the largest.

    A rise counts from the median of the column before, where that is higher. Early in every run, tensors
    that started far below the others catch up with them.
    """
    sizes = np.ma.masked_invalid(abs(cells))
    typical = np.ma.median(sizes, axis=0)  # type: ignore[no-untyped-call]
    factors = (sizes[:, 1:] / np.ma.maximum(sizes, typical)[:, :-1]).filled(0)
    greatest = factors.max(axis=0)
    if not (greatest > 1).any():
        return []
    columns = dict.fromkeys([*np.flatnonzero(greatest >= least)[:1], greatest.argmax()])
    return [(int(factors[:, at].argmax()), int(at) + 1) for at in columns]


def folded(cells: Array, rows: int) -> Array:
    """Each `rows` rows as one, which has their value of the largest magnitude."""
    starts = np.arange(0, len(cells), rows)
    high, low = np.fmax.reduceat(cells, starts), np.fmin.reduceat(cells, starts)
    return np.where(high >= -low, high, low)
