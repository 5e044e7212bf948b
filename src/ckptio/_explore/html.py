"""The pieces of every HTML repr. They need no script, and take their colours from the page."""

from collections.abc import Mapping, Sequence
from functools import cache
from html import escape
from importlib.resources import files

from ckptio._model.errors import printable

_MOST_ROWS, _LONGEST_TEXT = 50, 300


def text(value: str, most: int = _LONGEST_TEXT) -> str:
    """A stranger's text as HTML."""
    return escape(printable(value if len(value) <= most else value[:most] + "…"))


@cache
def _style() -> str:
    return " ".join(files(__package__).joinpath("style.css").read_text().split())


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{text(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f"<table>{row('th', header) if header else ''}{body}</table>"


def more(count: int) -> str:
    return f'<div class="ck-dim">and {count:,} more</div>' if count > 0 else ""


def frame(title: str, facts: Mapping[str, str], body: str = "") -> str:
    """`body` is HTML; the rest is text. The classes stop notebooks from typesetting $names$ as maths."""
    listed = "".join(
        f'<div><span class="ck-dim">{text(key)}</span> <b>{text(value)}</b></div>'
        for key, value in facts.items()
    )
    return (
        f'<div class="ckptio tex2jax_ignore mathjax_ignore"><style>{_style()}</style>'
        f'<div class="ck-title">{text(title)}</div><div class="ck-facts">{listed}</div>{body}</div>'
    )


def card(
    title: str,
    facts: Mapping[str, str],
    header: Sequence[str] = (),
    rows: Sequence[Sequence[str]] = (),
    notes: Sequence[str] = (),
    doubts: Sequence[str] = (),
) -> str:
    """A title, some facts, a table and some notes, all given as plain text. `doubts` are among the notes."""
    notes = [*(note for note in notes if note not in doubts), *(f"In doubt: {each}" for each in doubts)]
    body = table(header, rows[:_MOST_ROWS]) + more(len(rows) - _MOST_ROWS) if rows else ""
    body += "".join(f'<div class="ck-note">{text(note, 1000)}</div>' for note in notes[:_MOST_ROWS])
    return frame(title, facts, body + more(len(notes) - _MOST_ROWS))
