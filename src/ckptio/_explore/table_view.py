"""The results of `table`, `stats`, `diff` and `scan` as IPython shows them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from math import isfinite
from typing import Any, NamedTuple

import pyarrow as pa

from ckptio._core import html
from ckptio._core.errors import printable
from ckptio._core.sizes import counted, format_size
from ckptio._explore import summaries
from ckptio._explore.columns import aligned, number, position
from ckptio._explore.overview import brief, short_url

_MOST_ROWS, _FIRST_ROWS, _LAST_ROWS, _MOST_NOTABLE = 30, 12, 4, 14
_SUMMARISED = ("nans", "infs", "sampled", "status", "nbytes", "note")
# These say nothing while they are empty, and would push the rest out of sight.
_OPTIONAL = {"first_nan", "sampled", "note", "alias_of", "error", "pickles", "quantization", "architecture"}
_OPTIONAL |= {"file", "max_abs", "rel_l2", "cosine", "differing"}
_WRAPPED = ("note", "error")

Row = Mapping[str, Any]


class Cell(NamedTuple):
    text: str
    alarming: bool = False


class DisplayTable(NamedTuple):
    summary: list[str]
    header: list[str]
    numeric: set[str]
    rows: list[list[Cell] | int]
    """A number stands for that many rows that are left out."""


def _summary(rows: list[Row], mark: Row) -> list[str]:
    """Sum up the rows that are there now, so that it stays true after a filter or without some columns."""
    with suppress(KeyError, TypeError):
        match mark["kind"]:
            case "stats":
                return summaries.of_stats(rows)
            case "diff":
                return [summaries.of_diff(rows, mark["header_only"])]
            case "catalog":
                return [summaries.of_catalog(rows)]
            case "scan" if rows:
                return [f"{counted(len(rows), 'repo')}: {summaries.of_statuses(rows)}"]
    return [counted(len(rows), "row")]


def _is_alarming(column: str, value: Any) -> bool:
    if column in ("nans", "infs"):
        return bool(value)
    if column in ("status", "note"):
        return value == "broken" or "NaN or infinity at" in str(value)
    return value is not None and (column == "first_nan" or (isinstance(value, float) and not isfinite(value)))


def _positions(rows: list[Row]) -> list[int]:
    """The first and last rows, and between them those that the reader is most likely looking for."""
    if len(rows) <= _MOST_ROWS:
        return list(range(len(rows)))
    middle = range(_FIRST_ROWS, len(rows) - _LAST_ROWS)
    notable = [at for at in middle if any(map(_is_alarming, rows[at], rows[at].values()))]
    unusual = [at for at in middle if rows[at].get("status") not in (None, "equal", "ok")]
    notable += unusual if len(unusual) < len(middle) else []
    return sorted({*range(_FIRST_ROWS), *islice(notable, _MOST_NOTABLE), *range(middle.stop, len(rows))})


def _text(column: str, row: Row, mark: Row) -> str:
    value = row[column]
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    if column == "first_nan" and (shape := mark.get("shapes", {}).get(row.get("name"))):
        return str(position(value, shape))
    if isinstance(value, int | float):
        # Four digits would show nearly every cosine as 1.
        digits = 7 if column == "cosine" else 4
        return format_size(value) if column in ("nbytes", "bytes") else number(value, digits)
    if isinstance(value, str) and column in ("hash", "structure"):
        return value[:8]
    if isinstance(value, str):
        return short_url(value).rpartition("/")[2] if column == "file" else value
    return brief(str(value))


def shown(table: pa.Table, mark: Row) -> DisplayTable:
    """Choose the rows and columns to display, and turn their values into text."""
    brief_rows = table.select([name for name in table.column_names if name in _SUMMARISED]).to_pylist()
    brief_rows = brief_rows or [{}] * len(table)
    positions = _positions(brief_rows)
    full = table.take(pa.array(positions, pa.int64())).to_pylist()
    header = [
        name
        for name in table.column_names
        if name not in _OPTIONAL or any(row[name] is not None and row[name] not in ("", []) for row in full)
    ]
    header = [name for name in header if name != "sampled" or any(row[name] for row in full)]
    has_nan = "first_nan" in header
    # As the last of many columns, it would be out of sight.
    header.sort(key=lambda name: has_nan and name not in ("name", "first_nan"))
    rows: list[list[Cell] | int] = []
    for before, at, row in zip([-1, *positions], positions, full):
        rows += [at - before - 1] if at > before + 1 else []
        rows.append([Cell(_text(name, row, mark), _is_alarming(name, row[name])) for name in header])
    numeric = {f.name for f in table.schema if pa.types.is_floating(f.type) or pa.types.is_integer(f.type)}
    return DisplayTable(_summary(brief_rows, mark), header, numeric, rows)


def as_html(table: DisplayTable) -> str:
    def cells(row: list[Cell] | int) -> list[str]:
        if isinstance(row, int):
            return [html.cell(f"… {counted(row, 'more row')}", html.DIM)]
        return [
            html.cell(
                cell.text,
                html.ALARM if cell.alarming else "" if name in _WRAPPED else "white-space:nowrap",
                right=name in table.numeric,
            )
            for name, cell in zip(table.header, row)
        ]

    body = "".join(map(html.remark, table.summary[1:]))
    body += html.grid([html.heading(table.header, table.numeric), *map(cells, table.rows)])
    if any(isinstance(row, int) for row in table.rows):
        body += html.remark("A pyarrow.Table: see other rows with .slice(), .sort_by() or .to_pandas().")
    return html.frame(table.summary[0], {}, body)


def as_lines(table: DisplayTable) -> Iterator[str]:
    yield from map(printable, table.summary)
    rows = (
        [f"… {counted(row, 'more row')}", *[""] * len(table.header)]
        if isinstance(row, int)
        else [cell.text + " !" * cell.alarming for cell in row]
        for row in table.rows
    )
    yield from aligned(table.header, rows, table.numeric)
