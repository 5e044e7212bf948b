"""What `stats` and `diff` share: choosing rows, and printing them so that a terminal breaks no number."""

import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from math import inf
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ckptio._core.errors import ArgumentError, blaming, printable, quote
from ckptio._explore import notable
from ckptio._explore.columns import padded
from ckptio._explore.notable import Anomaly, Row
from ckptio._explore.summaries import Rows, label

if TYPE_CHECKING:
    import pyarrow as pa

Sort = Annotated[
    str | None,
    typer.Option(
        metavar="COLUMN",
        help="Largest first, after any NaNs. For min, cosine, layer, step and text, least first.",
    ),
]
# Text, since typer imports pydantic to check a number, which takes longer than a small checkpoint does.
Top = Annotated[str | None, typer.Option(metavar="N", help="List only the first N, once sorted.")]

_ASCENDING = ("min", "cosine", "layer", "step")
_GAP, _INDENT, _MOST_EXPLAINED = "  ", "    ", 20


def chooser(sort: str | None, top: str | None, schema: "pa.Schema", usual: str) -> Callable[[Rows], Rows]:
    """What picks the rows that --sort and --top ask for. With --top alone, it sorts by the `usual` column."""
    if sort is not None and sort not in schema.names:
        with blaming("sort"):
            raise ArgumentError(f"there is no column {quote(sort)}: choose from {', '.join(schema.names)}")
    if top is not None and not (top.isdecimal() and len(top) < 10 and int(top)):
        with blaming("top"):
            raise ArgumentError(f"{quote(top)} is not a number of rows")
    column = sort or (usual if top else "name")
    is_measure = schema.field(column).type == "float64"

    def key(row: Row) -> tuple[Any, ...]:
        # A measure leaves out what is not finite, and would put a damaged tensor among the quiet ones.
        is_sound, value = not (is_measure and notable.not_finite(row)), row[column]
        if value is None or value != value:
            return is_sound, is_sound, -inf
        return is_sound, False, value if isinstance(value, str) or column in _ASCENDING else -value

    return lambda rows: (rows if column == "name" else sorted(rows, key=key))[: int(top) if top else None]


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 20)


def _is_terminal() -> bool:
    return sys.stdout.isatty() or "COLUMNS" in os.environ


def _emit(lines: list[str], width: int, is_terminal: bool) -> None:
    """Print the lines of one row, of which the last may be prose of any length."""
    if is_terminal:
        last = (
            lines[-1:]
            if len(lines[-1]) <= width
            else textwrap.wrap(
                lines[-1], width, subsequent_indent=_INDENT, break_long_words=False, break_on_hyphens=False
            )
        )
        print("\n".join(line.rstrip() for line in (*lines[:-1], *last)))
        return
    # A pipe gets one line for a row, with spaces wherever a terminal at its end would cut through a number.
    text = "".join(line + " " * (width - len(line) % width) for line in lines[:-1])
    for word in lines[-1].rstrip().split(" ") if len(lines[-1]) > width else [lines[-1]]:
        room = width - len(text) % width
        text += " " * room * (room < len(word) <= width and any(map(str.isdigit, word))) + word + " "
    print(text.rstrip())


def sentence(text: str) -> None:
    _emit([printable(text)], _width(), _is_terminal())


@lru_cache(maxsize=16)
def _breaks(lengths: tuple[int, ...], width: int) -> str:
    """A template for cells of these lengths, with a new line wherever the next would not fit."""
    template, used = "%s", lengths[0]
    for length in lengths[1:]:
        fits = used + len(_GAP) + length < width
        template += f"{_GAP}%s" if fits else f"\n{_INDENT}%s"
        used = length + (used + len(_GAP) if fits else len(_INDENT))
    return template


def table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Container[str]) -> None:
    """A row that is too wide goes on in further lines, as the header does. The last cell may be prose."""
    width, is_terminal = _width(), _is_terminal()
    for row in padded(header, rows, right):
        text = _breaks(tuple(map(len, row[:-1])), width) % row[:-1] + _GAP + row[-1].rstrip()
        _emit(text.split("\n"), width, is_terminal)


def name_findings(rows: Rows, found: Mapping[int, Anomaly]) -> None:
    """Name all that stands out, whether or not its row was listed."""
    for kind in notable.KINDS:
        own = [at for at, each in found.items() if each.kind == kind]
        names: Iterable[str] = notable.named(rows[at] for at in own)
        if kind == notable.OUTLYING and len(own) <= _MOST_EXPLAINED:
            names = (f"{label(rows[at])} ({found[at].text})" for at in own)
        for each in names:
            sentence(f"{kind}: {each}")
