"""The results of `table`, `stats`, `diff` and `scan` as IPython shows them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import groupby, islice
from math import isfinite
from typing import Any, NamedTuple

import pyarrow as pa

from ckptio._core import html
from ckptio._core.errors import printable
from ckptio._core.layer_order import in_layer_order
from ckptio._core.sizes import counted, format_size
from ckptio._explore import notable, summaries
from ckptio._explore.columns import aligned, number, position
from ckptio._explore.notable import Anomaly, Row
from ckptio._explore.overview import brief, short_url
from ckptio._formats.pickle.imports import what_was_not_read

_MOST_ROWS, _FIRST_ROWS, _LAST_ROWS, _MOST_UNUSUAL, _MOST_OF_A_KIND = 30, 12, 4, 14, 100
_JUDGED = {"step", "name", "dtype", "count", "std", "absmax", "zeros", "nans", "infs", "sampled", "nbytes"}
_JUDGED |= {"status", "rel_l2", "cosine", "differing", "not_finite", "l2", "l2_a"}
# These say nothing while they are empty, and would push the rest out of sight.
_OPTIONAL = {"first_nan", "sampled", "note", "alias_of", "error", "pickles", "quantization", "architecture"}
_OPTIONAL |= {"file", "max_abs", "rel_l2", "cosine", "differing", "refused_imports"}
# These follow from the others, so they show only in a table that has been cut down to a few columns.
_IMPLIED = {
    "catalog": ("layer", "part"),
    "stats": ("layer", "part"),
    "diff": ("not_finite", "l2", "l2_a", "layer", "part"),
}
_FEW_COLUMNS = 7
_WRAPPED = ("note", "error")
_FINDING = "stands out"
_WARNING = "background-color:#f5b942;color:#000"


class Cell(NamedTuple):
    text: str
    alarming: bool = False


class DisplayTable(NamedTuple):
    summary: list[str]
    header: list[str]
    numeric: set[str]
    rows: list[list[Cell] | str]
    """A string says which rows are left out there."""
    implied: list[str]


def _summary(rows: list[Row], found: Mapping[int, Anomaly], mark: Row) -> list[str]:
    """Sum up the rows that are there now, so that it stays true after a filter or without some columns."""
    with suppress(KeyError, TypeError):
        match mark["kind"]:
            case "stats":
                return summaries.of_stats(rows, found)
            case "diff":
                return summaries.of_diff(rows, found, mark)
            case "catalog":
                return [summaries.of_catalog(rows)]
            case "scan" if rows:
                return [f"{counted(len(rows), 'repo')}: {summaries.of_statuses(rows)}"]
    return [counted(len(rows), "row")]


def _is_alarming(column: str, value: Any) -> bool:
    if column in ("nans", "infs", "not_finite"):
        return bool(value)
    if column == "refused_imports":
        return any(what_was_not_read(name) is None for name in value or ())
    if column in ("status", "note"):
        return value == "broken" or "NaN or infinity at" in str(value)
    return value is not None and (column == "first_nan" or (isinstance(value, float) and not isfinite(value)))


def _is_sorted_by_user(rows: list[Row]) -> bool:
    steps = [[row["name"] for row in own] for _, own in groupby(rows, lambda row: row.get("step"))]
    is_scattered = len(steps) > len({row.get("step") for row in rows})
    return is_scattered or any(names != in_layer_order(names) for names in steps)


def _folded(rows: list[Row], order: list[int], kept: set[int]) -> Iterator[int | str]:
    """The first and last of `order`, and between them the `kept` and those of a status worth a look."""
    middle = order[_FIRST_ROWS:-_LAST_ROWS] if len(rows) > _MOST_ROWS else []
    unusual = [at for at in middle if rows[at].get("status") not in (None, "equal", "ok")]
    broken = (at for at in unusual if rows[at]["status"] == "broken")
    counts = Counter(row.get("status") for row in rows)
    rare = sorted(
        (at for at in unusual if counts[rows[at]["status"]] < len(rows) / 2),
        key=lambda at: counts[rows[at]["status"]],
    )
    hidden = set(middle).difference(kept, islice(broken, _MOST_UNUSUAL), islice(rare, _MOST_UNUSUAL))
    for is_hidden, run in groupby(order, hidden.__contains__):
        own = list(run)
        yield from [f"… {counted(len(own), 'more row')}"] if is_hidden else own


def _layout(rows: list[Row], found: Mapping[int, Anomaly]) -> list[int | str]:
    """The positions of the rows to show, and words for the others. What stands out is at least named."""
    first: list[int | str] = []
    lines: list[int | str] = []
    for kind, group in groupby(found, lambda at: found[at].kind):
        own = list(group)
        cut = _FIRST_ROWS if len(own) > _MOST_OF_A_KIND and "name" in rows[0] else len(own)
        names = [f"… also {kind}: {each}" for each in notable.named(rows[at] for at in own[cut:])]
        first, lines = [*first, *own[:cut], *names], lines + names
    movers = set(summaries.movers(rows))
    if found and "name" in rows[0] and _is_sorted_by_user(rows):
        return [*_folded(rows, list(range(len(rows))), movers | (found.keys() & first)), *lines]
    return [*first, *_folded(rows, [at for at in range(len(rows)) if at not in found], movers)]


def _text(column: str, row: Row, mark: Row) -> str:
    value = row[column]
    if value is None or isinstance(value, bool):
        return "yes" if value else "no" if value is False and column != "sampled" else ""
    if column == "first_nan" and (shape := mark.get("shapes", {}).get(row.get("name"))):
        return str(position(value, shape))
    if column == "step":
        return str(value)
    if isinstance(value, int | float):
        # Four digits would show nearly every cosine as 1.
        digits = 7 if column == "cosine" else 4
        return format_size(value) if column in ("nbytes", "bytes") else number(value, digits)
    if isinstance(value, str) and column in ("hash", "structure"):
        return value[:8]
    if isinstance(value, str):
        return short_url(value).rpartition("/")[2] if column == "file" else value
    return brief(str(value))


def _header(columns: list[str], rows: list[Row], mark: Row, *, is_arranged: bool) -> list[str]:
    """The columns with something to say. Unless the reader has arranged them, what matters goes first."""

    def is_empty(name: str) -> bool:
        nothing: tuple[object, ...] = (None, "", [], False) if name == "sampled" else (None, "", [])
        return name in _OPTIONAL and all(row[name] in nothing for row in rows)

    places = {name: float(at) for at, name in enumerate(columns)}
    if is_arranged:
        places[_FINDING] = places.get("name", len(columns)) + 0.5
    else:
        leading = ("step", "name", "first_nan", _FINDING, *mark.get("own", ()))
        places |= {"absmax": places.get("max", len(columns)) + 0.5, "note": len(columns)}
        places |= {name: at - len(leading) for at, name in enumerate(leading)}
    return [name for name in sorted(columns, key=places.__getitem__) if not is_empty(name)]


def shown(table: pa.Table, mark: Row) -> DisplayTable:
    """Choose the rows and columns to display, and turn their values into text."""
    kind, columns = mark["kind"], table.column_names
    judged = table.select([name for name in columns if name in _JUDGED]).to_pylist() or [{}] * len(table)
    found = notable.findings(judged) if kind in ("stats", "diff") else {}
    layout = _layout(judged, found)
    positions = [each for each in layout if isinstance(each, int)]
    full = dict(zip(positions, table.take(pa.array(positions, pa.int64())).to_pylist()))
    for at, row in full.items():
        row[_FINDING] = found[at].text if at in found else None
    is_wide = "name" in columns and len(columns) > _FEW_COLUMNS
    implied = [name for name in _IMPLIED.get(kind, ()) if is_wide and name in columns]
    columns = [name for name in columns if name not in implied] + [_FINDING] * bool(found)
    made = mark.get("columns", [])
    header = _header(columns, list(full.values()), mark, is_arranged=table.column_names[: len(made)] != made)
    rows = [
        [Cell(_text(name, full[each], mark), _is_alarming(name, full[each][name])) for name in header]
        if isinstance(each, int)
        else each
        for each in layout
    ]
    numeric = {f.name for f in table.schema if pa.types.is_floating(f.type) or pa.types.is_integer(f.type)}
    return DisplayTable(_summary(judged, found, mark), header, numeric, rows, implied)


def as_html(table: DisplayTable) -> str:
    def style(name: str, cell: Cell) -> str:
        colour = html.ALARM if cell.alarming else _WARNING if name == _FINDING and cell.text else ""
        return ";".join(
            filter(None, [colour, "min-width:28em" if name in _WRAPPED else "white-space:nowrap"])
        )

    def cells(row: list[Cell] | str) -> list[str]:
        if isinstance(row, str):
            words, across = html.text(row, len(row)), len(table.header)
            return [f'<td colspan="{across}" style="padding:1px 5px;text-align:left;{html.DIM}">{words}</td>']
        return [
            html.cell(cell.text, style(name, cell), right=name in table.numeric)
            for name, cell in zip(table.header, row)
        ]

    body = "".join(f"<div>{html.text(line)}</div>" for line in table.summary[1:])
    body += html.grid([html.heading(table.header, table.numeric), *map(cells, table.rows)])
    hints = [f"It also has the columns {', '.join(table.implied)}."] if table.implied else []
    if any(isinstance(row, str) for row in table.rows):
        hints.append("See other rows with .slice(), .sort_by() or .to_pandas().")
    body += html.remark(" ".join(["A pyarrow.Table.", *hints])) if hints else ""
    return html.frame(table.summary[0], {}, body)


def as_lines(table: DisplayTable) -> Iterator[str]:
    yield from map(printable, table.summary)
    rows = ([cell.text + " !" * cell.alarming for cell in row] for row in table.rows if isinstance(row, list))
    lines = aligned(table.header, rows, table.numeric)
    yield next(lines)
    yield from (printable(row) if isinstance(row, str) else next(lines) for row in table.rows)
