"""The plots of a table of statistics or of differences."""

import re
from itertools import groupby, takewhile
from math import inf, isnan, nan
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from ckptio._api.checkpoint import Checkpoint
from ckptio._core.errors import ArgumentError, quote
from ckptio._explore import drawing, theme
from ckptio._explore.layers import Parts, by_layer
from ckptio._explore.measures import Measure, check_column, folded, measures, rises
from ckptio._explore.stats import SCHEMA as STATS_SCHEMA
from ckptio._ops.units import Array

_MOST_LINES, _MOST_ROWS, _MOST_THIN_ROWS, _MOST_TICKS = 20, 50, 400, 16
_SUDDEN_RISE = 10
_BIAS = re.compile(r"bias$|(?<![^./])(b|beta)$")
_NORM = re.compile(r"norm|(?<![^./_])(ln|bn)_?\d*(?![^./_])|(scale(_inv)?|gamma)$", re.IGNORECASE)
_UP_TO_LAYER = re.compile(r"\D*\d+|[^./]*")
_MEASURES = {
    "max_abs": "largest absolute difference",
    "rel_l2": "relative L2 difference",
    "cosine": "cosine similarity",
    "differing": "differing values",
}


def _titled(label: str | None, title: str) -> str:
    return title if label is None else f"{drawing.short(str(label))}: {title}"


def _estimated(table: pa.Table) -> list[str]:
    is_estimate = "sampled" in table.schema.names and any(table["sampled"].to_pylist())
    return ["estimated from samples"] if is_estimate else []


def _of_one_step(table: pa.Table, column: str) -> list[Measure]:
    found = measures(table, column)
    if len({each.step for each in found}) > 1:
        raise ArgumentError("the table has several steps: draw it with plot.series, or keep the rows of one")
    return found


def _green(spoiled: list[Measure], column: str, where: str = "") -> str:
    """The line of a title that explains the marks. The first is named."""
    if not spoiled:
        return ""
    others = f" and {len(spoiled) - 1:,} more" if spoiled[1:] else ""
    return f"green: NaN, infinity or no {column}{where} in {drawing.short(spoiled[0].name)}{others}"


def _rank(part: str) -> int:
    """A table of statistics has no shapes, so the names must tell the matrices from norms and biases."""
    return 2 if _BIAS.search(part) else 1 if _NORM.search(part) else 0


def _parts(found: list[Measure], most: int, facts: list[str], *, lines: bool) -> tuple[Parts, Parts]:
    """At most `most` parts, and where each is spoiled. What it takes to get there is added to `facts`.

    `lines` need a layer's number, and put the weight matrices first.
    """
    parts = by_layer([(each.name, each.value) for each in found], most)
    spoiled = by_layer([(each.name, each.is_spoiled) for each in found], most)
    if sum(map(len, parts.values())) < len(found):
        facts.append("averaged over the later *")
    rank = _rank if lines else lambda part: 0
    parts = {part: parts[part] for part in sorted(parts, key=rank) if not lines or None not in parts[part]}
    if len(parts) <= most:
        return parts, spoiled

    def importance(part: str) -> tuple[int, float]:
        return (
            (-1, -inf) if any(spoiled[part].values()) else (rank(part), -max(map(abs, parts[part].values())))
        )

    facts.append(f"the {most} largest of {len(parts):,} parts" + ", matrices first" * any(map(rank, parts)))
    kept = set(sorted(parts, key=importance)[:most])
    return {part: values for part, values in parts.items() if part in kept}, spoiled


def _shortened(names: list[str]) -> tuple[str, list[str]]:
    """The modules that all the names begin with, and the rest of each name."""
    levels = zip(*(name.split(".")[:-1] for name in names))
    stem = "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return drawing.short(stem[:-1]), [drawing.short(name[len(stem) :]) for name in names]


def layers(
    stats: Any, column: str = "std", *, log: bool = False, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a statistic from layer to layer, with a line for each part of a layer, the matrices first.

    A layer in which a tensor has NaNs, infinities or no value gets a green band.

    Args:
        stats: The result of `Checkpoint.stats()` as a table or a data frame, or a checkpoint to read.
        column: The statistic to draw.
        log: Put the statistic on a logarithmic scale.
        label: What the legend calls the model, to tell it from others on the same axes.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> ckptio.plot.layers(ckptio.open("model").stats(), "max").get_title()
    'max by layer of layers.*.q_proj'
    """
    if isinstance(stats, Checkpoint):
        check_column(column, STATS_SCHEMA)
        stats = stats.stats()
    found = _of_one_step(table := pa.table(stats), column)
    parts, spoiled = _parts(found, _MOST_LINES, facts := _estimated(table), lines=True)
    if not parts:
        raise ArgumentError("no tensor has a layer number, as in 'layers.3.mlp.weight'")
    stem, names = _shortened(list(parts))
    green = _green([each for each in found if each.is_spoiled], column)
    title = [f"{column} by layer" + (stem and f" of {stem}"), "; ".join(facts), green]
    ax = drawing.axes(ax, title, "layer", column, (9, 4.8))
    lines: dict[Artist, str] = {}
    for n, (values, name) in enumerate(zip(parts.values(), names), len(ax.lines)):
        style = "o-" if n % 20 < 10 else "s--"
        (line,) = ax.plot(*zip(*sorted(values.items())), style, color=f"C{n % 10}", markersize=4)
        lines[line] = _titled(label, name)
    for layer in {n for each in spoiled.values() for n, share in each.items() if share and n is not None}:
        ax.axvspan(layer - 0.4, layer + 0.4, color=drawing.NOT_FINITE, alpha=0.45, linewidth=0)
    if log:
        drawn = np.concatenate([np.asarray(line.get_ydata(), float) for line in ax.lines])
        linear = drawing.linear_below(drawn[np.isfinite(drawn)])
        ax.set_yscale("symlog" if linear else "log", **({"linthresh": linear} if linear else {}))
    ax.xaxis.set_major_locator(MaxNLocator(_MOST_TICKS, integer=True, min_n_ticks=1))
    ax.grid(alpha=0.3)
    drawing.add_to_legend(ax, lines, loc="upper left", bbox_to_anchor=(1, 1))
    return theme.finished(ax)


def _paint(ax: Axes, cells: Array, spoiled: Array, column: str, across: list[str], *, log: bool) -> None:
    """Draw a grid. Where it is `spoiled`, a cell with no value is green, and one with a value has a dot."""
    finite = cells[np.isfinite(cells)]
    low, top = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
    if column != "cosine" or low == top:
        low, top = min(low, 0), max(top, 0) or (0 if low else 1)
    scale = drawing.colour_scale(finite, low, top, log=log)
    colours = "plasma_r" if column == "cosine" else "plasma"
    image = ax.imshow(cells, colours, scale, aspect="auto", interpolation="nearest")
    if (empty := spoiled & np.isnan(cells)).any():
        green = ListedColormap([drawing.NOT_FINITE])
        ax.imshow(np.where(empty, 0, nan), green, aspect="auto", interpolation="nearest")
    if (dots := np.nonzero(spoiled & ~empty))[0].size:
        size = 30 if len(cells) <= _MOST_ROWS else 9
        ax.scatter(dots[1], dots[0], size, drawing.NOT_FINITE, edgecolors="black", linewidths=0.3)
    most = min(_MOST_TICKS, 70 // (max(map(len, across)) + 2)) or 1
    ticks = range(0, len(across), -(-len(across) // most))
    ax.set_xticks(ticks, [across[at] for at in ticks], **drawing.PLAIN)
    ax.figure.colorbar(image, ax=ax).set_label(_MEASURES.get(column, column), **drawing.PLAIN)


def diff(
    table: Any, column: str = "rel_l2", *, log: bool = False, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the result of `ckptio.diff` as a grid: a column for each layer, and a row for each part of one.

    A tensor with no value is green, and one whose value leaves out NaNs or infinities has a green dot.

    Args:
        table: That result, as a table or a data frame.
        column: The measure to draw.
        log: Put the colours on a logarithmic scale.
        label: What the title calls the comparison.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> ckptio.plot.diff(ckptio.diff("model", "tuned"), "max_abs").get_title()
    'largest absolute difference by layer'
    """
    found = _of_one_step(table := pa.table(table), column)
    # Values were compared if any were counted, even where none was left to measure.
    counted = "differing" in table.schema.names and table["differing"].null_count < len(table)
    if not counted and all(isnan(each.value) for each in found):
        raise ArgumentError(f"no tensor has a {column}: compare the data of tensors that both sides have")
    facts: list[str] = []
    parts, spoiled = _parts(found, _MOST_ROWS, facts, lines=False)
    across = sorted({n for each in parts.values() for n in each}, key=lambda n: -1 if n is None else n)
    stem, names = _shortened(list(parts))
    green = _green([each for each in found if each.is_spoiled], column)
    title = [_titled(label, f"{_MEASURES.get(column, column)} by layer"), "; ".join(facts), green]
    size = 9, max(3, 1.6 + 0.22 * len(parts))
    ax = drawing.axes(ax, title, "layer", "tensor" + (stem and f" in {stem}"), size)
    cells = np.array([[each.get(layer, nan) for layer in across] for each in parts.values()])
    marks = np.array([[spoiled[part].get(layer, 0) > 0 for layer in across] for part in parts])
    _paint(ax, cells, marks, column, ["none" if n is None else str(n) for n in across], log=log)
    ax.set_yticks(range(len(parts)), names, fontsize="small", **drawing.PLAIN)
    return theme.finished(ax)


def _name_rows(ax: Axes, names: list[str], fold: int) -> None:
    """Name every row if there is room. Otherwise name the layers, and rule a line between them."""
    if len(names) > _MOST_ROWS:
        names = [_UP_TO_LAYER.match(name)[0] for name in names]  # type: ignore[index]
    groups = [(name, [row for row, _ in rows]) for name, rows in groupby(enumerate(names), itemgetter(1))]
    ticks: dict[float, str] = {}
    # Where two names would overlap, that of more tensors wins.
    for name, rows in sorted(groups, key=lambda group: -len(group[1])):
        middle = (rows[0] + rows[-1] + 1) / 2
        if all(abs(middle - other) >= len(names) / _MOST_ROWS for other in ticks):
            ticks[middle] = name
    ticks = {middle / fold - 0.5: name for middle, name in sorted(ticks.items())}
    ax.set_yticks(list(ticks), list(ticks.values()), fontsize="small", **drawing.PLAIN)
    for _, rows in groups[1:] if len(groups) <= _MOST_ROWS < len(names) else ():
        ax.axhline(rows[0] / fold - 0.5, color="black", linewidth=0.5)


def series(
    table: Any, column: str = "max", *, log: bool = False, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a run as a grid: a column for each step, and a row for each tensor.

    The title names the step and the tensor of the first tenfold rise, of the largest rise, and of the first
    NaN or infinity. Each of those is circled. Rising to the median of the other tensors counts for nothing.

    Args:
        table: A table or a data frame with the columns `step` and `name`, as a run's `stats` and `diff` give.
        column: The measure to draw.
        log: Put the colours on a logarithmic scale.
        label: What the title calls the run.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> table = {"step": [10, 20, 30], "name": ["layers.7.w"] * 3, "max": [0.5, 0.4, 80.0]}
    >>> print(ckptio.plot.series(table, "max", log=True).get_title())
    max by step
    largest rise: 0.4 to 80 at step 30 in layers.7.w
    """
    found = measures(table := pa.table(table), column)
    if not found or any(each.step is None for each in found):
        raise ArgumentError("the table needs rows that each have a 'step': give a run's stats() or diff()")
    names, steps = list(dict.fromkeys(each.name for each in found)), sorted({each.step for each in found})
    rows, columns = ({key: at for at, key in enumerate(keys)} for keys in (names, steps))
    cells, marks = np.full((len(names), len(steps)), nan), np.zeros((len(names), len(steps)), bool)
    seen = set()
    for each in found:
        if (cell := (rows[each.name], columns[each.step])) in seen:
            raise ArgumentError(f"the table has {quote(each.name)} twice at step {each.step}: draw one run")
        seen.add(cell)
        cells[cell], marks[cell] = each.value, each.is_spoiled
    fold, facts = -(-len(names) // _MOST_THIN_ROWS), _estimated(table)
    facts += [f"a row shows the largest of {fold} tensors"] if fold > 1 else []
    title = [_titled(label, f"{_MEASURES.get(column, column)} by step"), "; ".join(facts)]
    rings = []
    for kind, (row, at) in zip(["largest", "first tenfold"], rises(cells, _SUDDEN_RISE)[::-1]):
        place = f"at step {steps[at]} in {drawing.short(names[row])}"
        title.insert(2, f"{kind} rise: {cells[row, at - 1]:.2g} to {cells[row, at]:.2g} {place}")
        rings.append((at, row // fold, "white"))
    if marks.any():
        first = int(marks.any(axis=0).argmax())
        spoiled = [each for each in found if each.is_spoiled and each.step == steps[first]]
        title.append(_green(spoiled, column, f", first at step {steps[first]}"))
        rings.append((first, rows[spoiled[0].name] // fold, drawing.NOT_FINITE))
    stem, names = _shortened(names)
    size = 10, max(3, 2 + 0.18 * min(len(names), 38))
    ax = drawing.axes(ax, title, "step", "tensor" + (stem and f" in {stem}"), size)
    marks = np.logical_or.reduceat(marks, np.arange(0, len(marks), fold))
    _paint(ax, folded(cells, fold), marks, column, [drawing.short(str(step)) for step in steps], log=log)
    for x, y, colour in rings:
        drawing.ring(ax, x, y, colour)
    _name_rows(ax, names, fold)
    return theme.finished(ax)
