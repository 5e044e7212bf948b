"""Making IPython show our results as readable tables, though they are plain Arrow tables.

That type cannot be subclassed. So a result carries a mark in its schema's metadata, and IPython gets
formatters that leave every table without the mark as it was.
"""

import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import pyarrow as pa

from ckptio._explore import table_view

_KEY = b"ckptio.display"


def marked(table: pa.Table, kind: Literal["catalog", "stats", "diff", "scan"], **details: Any) -> pa.Table:
    """Mark a table for display. `details` are what the display needs beyond the rows, as JSON."""
    _register()
    mark = json.dumps({"kind": kind, **details, "columns": table.column_names})
    return table.replace_schema_metadata({**(table.schema.metadata or {}), _KEY: mark})


def mark_of(table: pa.Table) -> dict[str, Any]:
    """The kind and the details with which the table was marked."""
    return dict(json.loads((table.schema.metadata or {})[_KEY]))


def by_step(tables: Mapping[int, pa.Table]) -> pa.Table:
    """One or more results of `stats`, or of `diff`, as one table with the column `step` in front."""
    marks = list(map(mark_of, tables.values()))
    details: dict[str, Any] = marks[0] | {
        "shapes": {name: shape for mark in marks for name, shape in mark.get("shapes", {}).items()},
        "uncounted": sorted({name for mark in marks for name in mark.get("uncounted", ())}),
    }
    stepped = (
        table.add_column(0, "step", pa.array([step] * len(table), pa.int64()))
        for step, table in tables.items()
    )
    return marked(pa.concat_tables(stepped, promote_options="permissive"), **details)


def _shown(table: pa.Table) -> table_view.DisplayTable | None:
    """What to display, or None if the mark is missing or unusable, as after an edit or from a stranger."""
    try:
        return table_view.shown(table, mark_of(table))
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        return None


def _as_html(earlier: Callable[..., Any] | None, table: pa.Table) -> Any:
    shown = _shown(table)
    return table_view.as_html(shown) if shown else earlier and earlier(table)


def _as_text(earlier: Callable[..., Any] | None, table: pa.Table, printer: Any, cycle: bool) -> None:
    shown = _shown(table)
    if earlier and not shown:
        earlier(table, printer, cycle)
        return
    with printer.group():
        for number, line in enumerate(table_view.as_lines(shown) if shown else repr(table).splitlines()):
            if number:
                printer.break_()
            printer.text(line)


def _register() -> None:
    """Give a running IPython our formatters, once, with any earlier ones as their fallback."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    formats: dict[str, Callable[..., Any]] = {"text/html": _as_html, "text/plain": _as_text}
    for kind, ours in formats.items() if shell else ():
        formatter = shell.display_formatter.formatters[kind]  # type: ignore[union-attr]
        earlier = formatter.for_type(pa.Table)
        if getattr(earlier, "func", None) is not ours:
            formatter.for_type(pa.Table, partial(ours, earlier))
