"""A checkpoint and a tensor as a notebook shows them."""

from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from ckptio._checkpoint.catalog import rows as catalog_rows
from ckptio._explore import html, tree
from ckptio._explore.overview import Overview, brief, detail, size
from ckptio._model.nodes import Node
from ckptio._model.sizes import format_size

_MOST_ROWS, _OPEN_ROWS, _MOST_LISTED, _LONGEST_LABEL = 300, 20, 100, 120
# Mid tones, which stand out from both a white and a black page.
_COLOURS = ("#3d8bd9", "#e0952b", "#3aa675", "#c964a8", "#8a7be0", "#d9604c", "#39aebd", "#8f9499")


def _shares(overview: Overview) -> str:
    shares = list(zip(overview.shares(), cycle(_COLOURS)))
    bar = "".join(f'<span style="width:{share:.2%};background:{c}"></span>' for (_, share, _), c in shares)
    keys = " ".join(
        f'<span class="ck-key"><i style="background:{colour}"></i> {dtype} '
        f'<span class="ck-dim">{html.text(text)}</span></span>'
        for (dtype, _, text), colour in shares
    )
    return f'<div class="ck-shares">{bar}</div><div>{keys}</div>' if shares else ""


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
    def element(row: tree.TreeRow) -> str:
        cells = (
            f"<span>{html.text(row.label, _LONGEST_LABEL)}</span> "
            f'<span class="ck-dim">{html.text(detail(row))}</span> <span class="ck-size">{size(row)}</span>'
            f'<span class="ck-bar"><i style="width:{overview.share(row):.1%}"></i></span>'
        )
        if not row.children:
            return f'<div class="ck-row">{cells}</div>'
        return (
            f'<details{" open" if id(row) in opened else ""}><summary class="ck-row">{cells}</summary>'
            f"<div>{_tree(overview, row.children, opened)}</div></details>"
        )

    return "".join(map(element, rows))


def _section(title: str, body: str, count: int | None = None, *, unfolded: bool = False) -> str:
    number = "" if count is None else f' <span class="ck-dim">{count:,}</span>'
    return (
        f'<details class="ck-section"{" open" if unfolded else ""}><summary>{title}{number}</summary>'
        f"{body}</details>"
    )


def _listed(title: str, items: Mapping[str, Any], *, unfolded: bool = False) -> str:
    rows = [(key, brief(value)) for key, value in islice(items.items(), _MOST_LISTED)]
    body = html.table((), rows) + html.more(len(items) - len(rows))
    return _section(title, body, len(items), unfolded=unfolded) if items else ""


def checkpoint_html(overview: Overview) -> str:
    top = tree.rows(overview.root, _MOST_ROWS)
    modules = f'<div class="ck-tree">{_tree(overview, top, _opened(top))}</div>'
    body = (
        _shares(overview),
        _section("Modules", modules, unfolded=True) if top else "",
        _listed("Tied", {name: f"= {first}" for name, first in overview.ties.items()}),
        _listed("Metadata", overview.metadata),
        _listed("Skipped", overview.skipped, unfolded=len(overview.skipped) <= 5),
    )
    return html.frame(overview.title, overview.facts, "".join(body))


def tensor_html(name: str, node: Node) -> str:
    (row,) = catalog_rows({name: node})
    facts = {
        "dtype": row.dtype,
        "shape": str(list(row.shape)),
        "values": f"{node.count:,}",
        "size": format_size(row.nbytes),
    }
    return html.card(row.name, facts | ({"file": row.file} if row.file else {}))
