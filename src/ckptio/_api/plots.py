"""What `ckptio.plot` draws."""

import re
from itertools import takewhile
from math import isfinite, isnan, nan
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ckptio._api.checkpoint import Checkpoint, from_model, model_of
from ckptio._api.tensor import Tensor, as_tensor, label_of
from ckptio._core.errors import ArgumentError, printable, quote
from ckptio._core.sizes import format_size, parse_size
from ckptio._explore import binning, theme
from ckptio._explore.columns import position
from ckptio._explore.layers import Parts, by_layer
from ckptio._explore.scan import sampled
from ckptio._explore.stats import SCHEMA as STATS_SCHEMA
from ckptio._ops.units import Array

# Otherwise matplotlib reads $names$ as formulas.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_LONGEST_LABEL, _MOST_LINES, _MOST_ROWS, _MOST_LAYER_TICKS = 60, 20, 50, 16
_NOT_FINITE, _RINGS_A_SIDE = "#00e676", 12
_BIAS = re.compile(r"bias$|(?<![^./])(b|beta)$")
_NORM = re.compile(r"norm|(?<![^./_])(ln|bn)_?\d*(?![^./_])|(scale(_inv)?|gamma)$", re.IGNORECASE)
_MEASURES = {
    "max_abs": "largest absolute difference",
    "rel_l2": "relative L2 difference",
    "cosine": "cosine similarity",
    "differing": "differing values",
}


def _label(name: str) -> str:
    """The end of a long name says most."""
    name = printable(name[-_LONGEST_LABEL - 1 :])
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]


def _axes(ax: Axes | None, title: str, facts: list[str], x: str, y: str, size: tuple[float, float]) -> Axes:
    if ax is None:
        theme.clear_background(ax := plt.subplots(figsize=size, layout="constrained")[1])
    ax.set_title("\n".join(filter(None, [title, "; ".join(facts)])), fontsize="medium", **_PLAIN)
    ax.set_xlabel(x, **_PLAIN)
    ax.set_ylabel(y, **_PLAIN)
    return ax


def _sample(tensor: Tensor, nbytes: int) -> Tensor:
    model = model_of(tensor)
    ((name, node),) = model.prepared().items()
    return from_model(model.with_tensors({name: sampled(node, nbytes)}))[name]


def _heading(tensor: Tensor) -> tuple[str, list[str]]:
    """A plot's title, and the first of its facts."""
    return _label(label_of(tensor)), [f"{tensor.dtype} {list(tensor.shape)}"]


def _quantity(tensor: Tensor) -> str:
    return "magnitude" if tensor.dtype.kind == "complex" else "value"


def histogram(
    tensor: Tensor | Array,
    *,
    bins: int = 128,
    log: bool = False,
    sample: int | str | None = None,
    memory: int | str = "512MiB",
    ax: Axes | None = None,
) -> Axes:
    """Draw the exact counts of a tensor's finite values, from one pass.

    Args:
        tensor: A lazy tensor or an array.
        bins: The most bins to use.
        log: Put the counts on a logarithmic scale, which shows rare values.
        sample: Read only this many bytes, such as "1MiB".
        memory: The most tensor data to hold at a time.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> ax = ckptio.plot.histogram(ckptio.open("model")["embed.weight"], log=True)
    >>> ax.get_yscale()
    'log'
    """
    if bins < 2:
        raise ArgumentError(f"a histogram needs at least 2 bins, not {bins}")
    title, facts = _heading(tensor := as_tensor(tensor, "array"))
    read = tensor
    if sample is not None and tensor.nbytes > parse_size(sample):
        read = _sample(tensor, parse_size(sample))
        facts.append(f"a sample of {format_size(read.nbytes)}")
    found = binning.histogram(model_of(read), bins, memory)
    if found.not_finite:
        facts.append(f"{found.not_finite:,} NaN or infinite, not shown")
    ax = _axes(ax, title, facts, _quantity(tensor), "count", (6.4, 3.6))
    if found.low == found.high:
        half = max(0.5, abs(found.low) / 100)
        ax.stairs(found.counts, [found.low - half / 20, found.low + half / 20], fill=True)
        ax.set_xlim(found.low - half, found.low + half)
    elif len(found.counts):
        is_integer = tensor.dtype.kind in ("bool", "int", "uint")
        ax.stairs(found.counts, found.edges - (0.5 if is_integer else 0), fill=True)
    if log and len(found.counts):
        ax.set_yscale("log")
        ax.set_ylim(bottom=0.5)
    return theme.finished(ax)


def _ring_the_gaps(ax: Axes, grid: binning.Grid) -> None:
    """A cell may be smaller than a pixel. Where there are many, one ring in each district is enough."""
    cells = np.argwhere(np.isnan(grid.cells))
    districts = cells * _RINGS_A_SIDE // grid.cells.shape
    cells = cells[np.unique(districts, axis=0, return_index=True)[1]]
    y, x = np.minimum((cells + 0.5) * grid.step - 0.5, np.subtract(grid.shape, 1)).T
    for colour, width in [("black", 4), (_NOT_FINITE, 2)] if len(cells) else ():
        ax.scatter(x, y, 160, facecolors="none", edgecolors=colour, linewidths=width, clip_on=False, zorder=3)


def heatmap(
    tensor: Tensor | Array, *, size: int = 256, memory: int | str = "512MiB", ax: Axes | None = None
) -> Axes:
    """Draw a tensor as a matrix: its first axis against the others. NaNs and infinities get a green ring.

    Args:
        tensor: A lazy tensor or an array.
        size: The most cells a side. A cell of several values shows their root mean square.
        memory: The most tensor data to hold at a time.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> print(ckptio.plot.heatmap(np.array([[1, 2], [np.nan, 4]])).get_title())
    array
    float64 [2, 2]; green: one NaN at [1, 0]
    """
    if size < 1:
        raise ArgumentError(f"a heat map needs at least 1 cell a side, not {size}")
    title, facts = _heading(tensor := as_tensor(tensor, "array"))
    grid = binning.grid(model_of(tensor), size, memory)
    (rows, columns), (down, across) = grid.shape, grid.step
    finite = grid.cells[np.isfinite(grid.cells)]
    if grid.first:
        what, where = "NaN" if isnan(grid.first[1]) else "infinity", position(grid.first[0], tensor.shape)
        several = f"{grid.not_finite:,} NaN or infinite, the first " if grid.not_finite > 1 else "one "
        facts.append(f"green: {several}{what} at {where}")
    x = {0: "index", 1: "index", 2: "axis 1"}.get(tensor.ndim, f"axes 1 to {tensor.ndim - 1}, flattened")
    flat = tensor.ndim < 2
    ax = _axes(ax, title, facts, x, "" if flat else "axis 0", (6.4, 2.4 if flat else 4.8))
    # A few outliers must not wash out the rest: they take the colour at the end of the scale.
    top = float(np.quantile(abs(finite), 0.995, method="higher") or abs(finite).max()) if finite.size else 0
    signed = bool(finite.size and finite.min() < 0)
    image = ax.imshow(
        grid.cells,
        plt.get_cmap(theme.diverging(ax) if signed else "magma").with_extremes(bad=_NOT_FINITE),
        vmin=-top if signed else None if top else 0,
        vmax=top or 1,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, grid.cells.shape[1] * across - 0.5, grid.cells.shape[0] * down - 0.5, -0.5),
    )
    _ring_the_gaps(ax, grid)
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    if flat:
        ax.set_yticks([])
    quantity = _quantity(tensor) if down * across == 1 else f"RMS of {down} × {across} values"
    clipped = "neither" if (abs(finite) <= top).all() else "both" if signed else "max"
    ax.figure.colorbar(image, ax=ax, label=quantity, extend=clipped)
    return theme.finished(ax)


def _check_column(column: str, schema: pa.Schema) -> None:
    numeric = [f.name for f in schema if pa.types.is_floating(f.type) or pa.types.is_integer(f.type)]
    if "name" not in schema.names:
        raise ArgumentError("the table has no column 'name': give the result of stats() or of diff()")
    if column not in numeric:
        raise ArgumentError(f"{quote(column)} is not a column of numbers: choose from {', '.join(numeric)}")


def _values(table: pa.Table, column: str) -> list[tuple[str, float]]:
    _check_column(column, table.schema)
    pairs = zip(table["name"].to_pylist(), table[column].to_pylist())
    return [(name, value) for name, value in pairs if value is not None and isfinite(value)]


def _rank(part: str) -> int:
    """A table of statistics has no shapes, so the names must tell the matrices from norms and biases."""
    return 2 if _BIAS.search(part) else 1 if _NORM.search(part) else 0


def _parts(values: list[tuple[str, float]], most: int, facts: list[str], *, lines: bool) -> Parts:
    """At most `most` parts. What it takes to get there is added to `facts`.

    `lines` need a layer's number, and put the weight matrices first.
    """
    parts = by_layer(values, most)
    if sum(map(len, parts.values())) < len(values):
        facts.append("averaged over the later *")
    rank = _rank if lines else lambda part: 0
    parts = {part: parts[part] for part in sorted(parts, key=rank) if not lines or None not in parts[part]}
    if len(parts) <= most:
        return parts
    facts.append(f"the {most} largest of {len(parts):,} parts" + ", matrices first" * any(map(rank, parts)))
    kept = set(sorted(parts, key=lambda part: (rank(part), -max(map(abs, parts[part].values()))))[:most])
    return {part: values for part, values in parts.items() if part in kept}


def _shortened(names: list[str]) -> tuple[str, list[str]]:
    """The modules that all the names begin with, and the rest of each name."""
    levels = zip(*(name.split(".")[:-1] for name in names))
    stem = "".join(f"{level[0]}." for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return _label(stem[:-1]), [_label(name[len(stem) :]) for name in names]


def layers(stats: Any, column: str = "std", *, ax: Axes | None = None) -> Axes:
    """Draw a statistic from layer to layer, with a line for each part of a layer, the matrices first.

    Args:
        stats: The result of `Checkpoint.stats()` as a table or a data frame, or a checkpoint to read.
        column: The statistic to draw.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> ckptio.plot.layers(ckptio.open("model").stats(), "max").get_title()
    'max by layer of layers.*.q_proj'
    """
    if isinstance(stats, Checkpoint):
        _check_column(column, STATS_SCHEMA)
        stats = stats.stats()
    table = pa.table(stats)
    is_estimate = "sampled" in table.schema.names and any(table["sampled"].to_pylist())
    facts = ["estimated from samples"] if is_estimate else []
    parts = _parts(_values(table, column), _MOST_LINES, facts, lines=True)
    if not parts:
        raise ArgumentError(f"no tensor has both a {column} and a layer number, as in 'layers.3.mlp.weight'")
    stem, labels = _shortened(list(parts))
    ax = _axes(ax, f"{column} by layer" + (stem and f" of {stem}"), facts, "layer", column, (9, 4.8))
    lines = [
        ax.plot(*zip(*sorted(values.items())), "o-" if n < 10 else "s--", color=f"C{n % 10}", markersize=4)[0]
        for n, values in enumerate(parts.values())
    ]
    ax.xaxis.set_major_locator(MaxNLocator(_MOST_LAYER_TICKS, integer=True, min_n_ticks=1))
    ax.grid(alpha=0.3)
    legend = ax.legend(lines, ["?"] * len(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    # Set afterwards, since a legend drops the labels that begin with an underscore.
    for text, label in zip(legend.get_texts(), labels):
        text.set(text=label, fontsize="small", **_PLAIN)
    return theme.finished(ax)


def diff(table: Any, column: str = "rel_l2", *, ax: Axes | None = None) -> Axes:
    """Draw the result of `ckptio.diff` as a grid: a column for each layer, and a row for each part of one.

    Args:
        table: That result, as a table or a data frame.
        column: The measure to draw.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> ckptio.plot.diff(ckptio.diff("model", "tuned"), "max_abs").get_title()
    'largest absolute difference by layer'
    """
    table = pa.table(table)
    values = _values(table, column)
    if not values:
        raise ArgumentError(f"no tensor has a {column}: compare the data of tensors that both sides have")
    facts = [f"{len(values):,} of {len(table):,} tensors have a value"] if len(values) < len(table) else []
    parts = _parts(values, _MOST_ROWS, facts, lines=False)
    found = {layer for each in parts.values() for layer in each}
    across = sorted(found, key=lambda layer: -1 if layer is None else layer)
    measure = _MEASURES.get(column, column)
    stem, labels = _shortened(list(parts))
    size = 9, max(3, 1.4 + 0.22 * len(parts))
    ax = _axes(ax, f"{measure} by layer", facts, "layer", "tensor" + (stem and f" in {stem}"), size)
    cells = [[each.get(layer, nan) for layer in across] for each in parts.values()]
    colours, low = ("viridis_r", None) if column == "cosine" else ("viridis", 0)
    top = max(value for each in parts.values() for value in each.values()) or 1
    image = ax.imshow(cells, colours, vmin=low, vmax=top, aspect="auto", interpolation="nearest")
    ticks = range(0, len(across), -(-len(across) // _MOST_LAYER_TICKS))
    ax.set_xticks(ticks, ["none" if across[at] is None else str(across[at]) for at in ticks])
    ax.set_yticks(range(len(parts)), labels, fontsize="small", **_PLAIN)
    ax.figure.colorbar(image, ax=ax, label=measure)
    return theme.finished(ax)
