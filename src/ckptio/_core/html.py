"""The pieces of every HTML repr. They need no script, and take their colours from the page.

JupyterLab strips `<style>` from a notebook that is not trusted, and keeps plain inline styles. So the layout
is inline, and the style sheet adds only what can be done without.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from html import escape
from importlib.resources import files

from ckptio._core.errors import printable
from ckptio._core.notes import Note

_MOST_ROWS, _LONGEST_TEXT = 50, 300

LINE = "1px solid rgba(128,128,128,0.3)"
MONO = "font-family:Menlo,Consolas,monospace;font-size:12px"
DIM = "opacity:0.7;font-weight:normal"
ALARM = "background-color:#c62828;color:#fff;font-weight:bold"
_FRAME = (
    f"box-sizing:border-box;max-width:90em;padding:12px 14px;overflow-x:auto;border:{LINE};border-radius:8px;"
    "font-family:system-ui,sans-serif;font-size:13px;line-height:1.6;overflow-wrap:break-word"
)
_TABLE = f"margin:4px 0;border-collapse:collapse;table-layout:auto;color:inherit;{MONO}"
_NOTE = "margin-top:6px;padding-left:9px;border-left:3px solid #e0952b"


def text(value: str, most: int = _LONGEST_TEXT) -> str:
    """A stranger's text as HTML."""
    return escape(printable(value if len(value) <= most else value[:most] + "…"))


@cache
def _style() -> str:
    return " ".join(files(__package__).joinpath("style.css").read_text().split())


def cell(value: str, style: str = "", *, right: bool = False, tag: str = "td") -> str:
    layout = "text-align:right;white-space:nowrap" if right else "text-align:left"
    return f'<{tag} style="padding:1px 5px;{layout}{style and ";"}{style}">{text(value)}</{tag}>'


def heading(names: Sequence[str], right: Container[str] = ()) -> list[str]:
    return [cell(name, f"border-bottom:{LINE};{DIM}", right=name in right, tag="th") for name in names]


def grid(rows: Iterable[Iterable[str]]) -> str:
    """A table of what `cell` and `heading` return."""
    body = "".join(f'<tr style="background:transparent">{"".join(cells)}</tr>' for cells in rows)
    return f'<div style="overflow-x:auto"><table style="{_TABLE}">{body}</table></div>'


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return grid([*([heading(header)] if header else []), *(map(cell, row) for row in rows)])


def remark(value: str) -> str:
    return f'<div style="{DIM}">{text(value)}</div>'


def more(count: int) -> str:
    return remark(f"and {count:,} more") if count > 0 else ""


def note(value: str) -> str:
    return f'<div class="ck-note" style="{_NOTE}">{text(value, 1000)}</div>'


def frame(title: str, facts: Mapping[str, str], body: str = "") -> str:
    """`body` is HTML; the rest is text. The classes stop notebooks from typesetting $names$ as maths."""
    listed = "".join(
        '<div style="display:inline-block;max-width:100%;margin:2px 28px 2px 0;vertical-align:top">'
        f'<div style="{DIM}">{text(key)}</div> <b>{text(value)}</b></div> '
        for key, value in facts.items()
    )
    return (
        f'<div class="ckptio tex2jax_ignore mathjax_ignore" style="{_FRAME}"><style>{_style()}</style>'
        f'<div style="font-size:15px;font-weight:600">{text(title)}</div><div>{listed}</div>{body}</div>'
    )


def card(
    title: str,
    facts: Mapping[str, str],
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    notes: Iterable[Note],
) -> str:
    """A title, some facts, a table and the notes above the level "info". All are given as plain text."""
    texts = ["In doubt: " * (each.level == "doubt") + str(each) for each in notes if each.level != "info"]
    body = table(header, rows[:_MOST_ROWS]) + more(len(rows) - _MOST_ROWS) if rows else ""
    body += "".join(map(note, texts[:_MOST_ROWS]))
    return frame(title, facts, body + more(len(texts) - _MOST_ROWS))
