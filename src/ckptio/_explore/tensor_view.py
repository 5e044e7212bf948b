"""A tensor as a notebook shows it."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from ckptio._core import html
from ckptio._core.dtypes import FLOAT32, Shape
from ckptio._core.errors import Error, UnsupportedError
from ckptio._core.nodes import sources
from ckptio._core.sizes import format_size
from ckptio._explore.catalog import rows as catalog_rows
from ckptio._explore.columns import position
from ckptio._explore.corners import Corners, ReadAllowance, corners
from ckptio._explore.overview import short_url
from ckptio._explore.values import has_values
from ckptio._ops.casting import dequantized
from ckptio._repo.model import Model
from ckptio._stream.pieces import Cache

_VECTOR_WIDTH = 8
# The colours of the heat map's two ends, faint enough to read through on a white and on a black page.
_POSITIVE, _NEGATIVE, _STRONGEST = "224,96,64", "61,139,217", 0.45


def _cell(value: Any, largest: float) -> str:
    if not np.isfinite(value):
        return html.cell(str(value).replace("nan", "NaN"), html.ALARM, right=True)
    shown = str(value) if isinstance(value, int) else f"{value:.4g}"
    colour = _NEGATIVE if value.real < 0 else _POSITIVE
    strength = _STRONGEST * min(1, abs(value / largest)) if largest else 0
    return html.cell(shown, f"background-color:rgba({colour},{strength:.2f})", right=True)


def _with_gaps(positions: Sequence[int], items: Sequence[Any], gap: Any) -> Iterator[Any]:
    """The items, with `gap` wherever their positions skip."""
    for at, item in enumerate(items):
        if at and positions[at] > positions[at - 1] + 1:
            yield gap
        yield item


def _label(text: str) -> str:
    return html.cell(text, html.DIM, right=True, tag="th")


def _values(found: Corners, shape: Shape) -> str:
    with np.errstate(all="ignore"):
        largest = float(abs(found.values[np.isfinite(found.values)] + 0.0).max(initial=0))
    cells = [[_cell(value, largest) for value in row] for row in found.values.tolist()]
    if not shape:
        return html.grid(cells)
    gap = _label("…")
    if prod(shape[:-1]) == 1 and len(found.columns) > _VECTOR_WIDTH:
        starts = range(0, len(found.columns), _VECTOR_WIDTH)
        lines = [[_label(f"{found.columns[at]}:"), *cells[0][at : at + _VECTOR_WIDTH]] for at in starts]
        return html.grid(_with_gaps([found.columns[at] // _VECTOR_WIDTH for at in starts], lines, [gap]))
    top = [_label(""), *_with_gaps(found.columns, [_label(str(at)) for at in found.columns], gap)]
    lines = [
        [_label(", ".join(map(str, position(row, shape[:-1])))), *_with_gaps(found.columns, line, gap)]
        for row, line in zip(found.rows, cells)
    ]
    return html.grid([top, *_with_gaps(found.rows, lines, [_label("⋮")] * len(top))])


def _body(model: Model, pieces: Cache | None) -> str:
    ((name, stored),), allowance = model.stored.items(), ReadAllowance(model)
    if not has_values(stored.dtype):
        raise UnsupportedError(f"ckptio cannot decode {stored.dtype}. Call .to_numpy(raw=True) for its bits")
    node = dequantized(name, stored, FLOAT32)
    return _values(corners(model.with_tensors({name: node}), pieces, allowance), node.shape)


def tensor_html(label: str, model: Model, pieces: Cache | None) -> str:
    """The display of the model's one tensor: its facts, and the values at its corners."""
    (row,) = catalog_rows(model.stored)
    facts = {
        "dtype": row.dtype,
        "shape": str(list(row.shape)),
        "values": f"{prod(row.shape):,}",
        "size": format_size(row.nbytes),
    }
    try:
        body = _body(model, pieces) if prod(row.shape) else ""
    except Error as error:
        body = html.note(f"The values are not shown: {error}")
    if row.file:
        others = len(sources(list(model.stored.values()))) - 1
        facts["file"] = short_url(row.file) + f" and {others:,} more" * (others > 0)
    return html.frame(label, facts, body)
