"""A checkpoint as a notebook shows it."""

from collections.abc import Mapping
from itertools import cycle, islice
from math import floor
from typing import Any

from ckptio._core import html
from ckptio._explore import tree
from ckptio._explore.overview import LONGEST_RANGES, Overview, brief, detail, label, refusals, size

_MOST_ROWS, _OPEN_ROWS, _MOST_LISTED = 300, 20, 100
# Mid tones, which stand out from both a white and a black page.
_COLOURS = ("#3d8bd9", "#e0952b", "#3aa675", "#c964a8", "#8a7be0", "#d9604c", "#39aebd", "#8f9499")

_SECTION = f"clear:both;margin-top:6px;padding-top:5px;border-top:{html.LINE}"
_SHARES = "height:8px;margin:8px 0 4px;border-radius:4px;overflow:hidden"
_KEY = "display:inline-block;width:9px;height:9px;border-radius:2px"
_FOLD = "display:list-item;clear:both;cursor:pointer"
_LEAF = "clear:both;padding-left:13px"
_INSIDE = f"margin-left:4px;padding-left:9px;border-left:{html.LINE}"
_DETAIL = "float:right;width:23em;opacity:0.7"
_SIZE = "float:right;width:6em;text-align:right"
_BAR = "float:right;width:7em;margin:6px 0 0 9px;background:rgba(128,128,128,0.15)"
_FILL = "display:block;height:7px;background:#3d8bd9"


def _shares(overview: Overview) -> str:
    shares = list(zip(overview.shares(), cycle(_COLOURS)))
    bar = "".join(
        f'<div style="float:left;height:8px;width:{floor(share * 1e4) / 100}%;background:{colour}"></div>'
        for (_, share, _), colour in shares
    )
    keys = " ".join(
        f'<span style="display:inline-block;margin-right:18px"><span style="{_KEY};background:{colour}">'
        f'</span> {dtype} <span style="{html.DIM}">{html.text(text)}</span></span>'
        for (dtype, _, text), colour in shares
    )
    return f'<div style="{_SHARES}">{bar}</div><div>{keys}</div>' if shares else ""


def _opened(top: list[tree.TreeRow]) -> set[int]:
    """The modules to show unfolded: the largest first, until the view is a screen tall."""
    opened, visible, waiting = set(), len(top), list(top)
    while waiting:
        waiting.sort(key=lambda row: row.nbytes)
        row = waiting.pop()
        if row.children and visible + len(row.children) <= _OPEN_ROWS:
            opened.add(id(row))
            visible += len(row.children)
            waiting += row.children
    return opened


def _tree(overview: Overview, rows: list[tree.TreeRow], opened: set[int]) -> str:
    """The rows as nested HTML. The columns float to the right, so they line up however deep a row is."""

    def element(row: tree.TreeRow) -> str:
        cells = (
            f'<span class="ck-bar" style="{_BAR}"><i style="{_FILL};width:{overview.share(row):.1%}"></i>'
            f'</span><span style="{_SIZE}">{size(row)}</span> '
            f'<span style="{_DETAIL}">{html.text(detail(row))}</span> '
            f"<span>{html.text(label(row), LONGEST_RANGES)}</span>"
        )
        if not row.children:
            return f'<div class="ck-row" style="{_LEAF}">{cells}</div>'
        return (
            f'<details{" open" if id(row) in opened else ""}><summary class="ck-row" style="{_FOLD}">{cells}'
            f'</summary><div style="{_INSIDE}">{_tree(overview, row.children, opened)}</div></details>'
        )

    return "".join(map(element, rows))


def _section(title: str, body: str, count: int | None = None, *, unfolded: bool = False) -> str:
    number = "" if count is None else f' <span style="{html.DIM}">{count:,}</span>'
    return (
        f'<details style="{_SECTION}"{" open" if unfolded else ""}>'
        f'<summary style="{_FOLD};font-weight:600">{title}{number}</summary>{body}</details>'
    )


def _listed(title: str, items: Mapping[str, Any], *, unfolded: bool = False) -> str:
    rows = [(key, brief(value)) for key, value in islice(items.items(), _MOST_LISTED)]
    body = html.table((), rows) + html.more(len(items) - len(rows))
    return _section(title, body, len(items), unfolded=unfolded) if items else ""


def checkpoint_html(overview: Overview) -> str:
    top = tree.rows(overview.root, _MOST_ROWS)
    modules = (
        f'<div style="min-width:52em;overflow:hidden;{html.MONO}">{_tree(overview, top, _opened(top))}</div>'
    )
    body = (
        _shares(overview),
        *map(html.note, refusals(overview.refused)),
        _section("Modules", modules, unfolded=True) if top else "",
        _listed("Config", overview.config),
        _listed("Tied", {name: f"= {first}" for name, first in overview.ties.items()}),
        _listed("Metadata", overview.metadata),
        _listed("Skipped", overview.skipped, unfolded=len(overview.skipped) <= 5),
    )
    return html.frame(overview.title, overview.facts, "".join(body))
