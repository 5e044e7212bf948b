"""The plots of one tensor."""

from math import isnan
from typing import Literal

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ckptio._api.checkpoint import from_model, model_of
from ckptio._api.tensor import Tensor, as_tensor, title_of
from ckptio._core.errors import ArgumentError
from ckptio._core.sizes import format_size, parse_size
from ckptio._explore import binning, drawing, theme
from ckptio._explore.columns import position
from ckptio._explore.sampling import sampled
from ckptio._explore.scan import Scan
from ckptio._ops.units import Array

_RINGS_A_SIDE = 12
_REDUCTIONS = {"rms": "RMS", "absmax": "largest magnitude"}


def _sample(tensor: Tensor, nbytes: int) -> Tensor:
    model = model_of(tensor)
    ((name, node),) = model.prepared().items()
    return from_model(model.with_tensors({name: sampled(node, nbytes)}))[name]


def _heading(tensor: Tensor, label: str | None) -> tuple[str, list[str]]:
    """A plot's title, and the first of its facts."""
    return drawing.short(title_of(tensor) if label is None else str(label)), [
        f"{tensor.dtype} {list(tensor.shape)}"
    ]


def _quantity(tensor: Tensor) -> str:
    return "magnitude" if tensor.dtype.kind == "complex" else "value"


def histogram(
    tensor: Tensor | Array,
    *,
    bins: int = 128,
    log: bool = False,
    label: str | None = None,
    sample: int | str | None = None,
    memory: int | str = "512MiB",
    ax: Axes | None = None,
) -> Axes:
    """Draw the exact counts of a tensor's finite values, from one pass.

    Args:
        tensor: A lazy tensor or an array.
        bins: The most bins to use.
        log: Put the counts on a logarithmic scale, which shows rare values.
        label: What a legend calls the tensor, to tell it from others on the same axes.
        sample: Read only about this many bytes, such as "1MiB".
        memory: The most tensor data to hold at a time.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> ax = ckptio.plot.histogram(ckptio.open("model")["embed.weight"], log=True)
    >>> ax.get_yscale()
    'log'
    """
    if bins < 2:
        raise ArgumentError(f"a histogram needs at least 2 bins, not {bins}")
    title, facts = _heading(tensor := as_tensor(tensor, "array"), label)
    read = tensor
    if sample is not None and (read := _sample(tensor, parse_size(sample))).size < tensor.size:
        facts.append(f"a sample of {format_size(read.nbytes)}")
    found = binning.histogram(model_of(read), bins, Scan(memory, is_sample=sample is not None))
    if found.not_finite:
        facts.append(f"{found.not_finite:,} NaN or infinite, not shown")
    heading = [title, "; ".join(facts)]
    if label is not None:
        # The title is for all that share the axes, so what holds for this tensor alone is in the legend.
        name = drawing.short(title_of(tensor))
        heading = [name if ax is None or ax.get_title() in ("", name) else "several tensors"]
    ax = drawing.axes(ax, heading, _quantity(tensor), "count", (6.4, 3.6))
    if found.low == found.high:
        half = max(0.5, abs(found.low) / 100)
        edges = found.low + np.array([-half, half]) / 20
        ax.update_datalim([(found.low - half, 0), (found.low + half, 0)])
    elif len(found.counts):
        edges = found.edges - (0.5 if tensor.dtype.kind in ("bool", "int", "uint") else 0)
    else:
        edges = np.zeros(1)
        ax.text(0.5, 0.5, "no finite values", ha="center", color=drawing.NOT_FINITE, transform=ax.transAxes)
    bars = ax.stairs(found.counts, edges, fill=True, alpha=None if label is None else 0.55)
    if label is not None:
        drawing.add_to_legend(ax, {bars: title + (f" ({'; '.join(facts[1:])})" if facts[1:] else "")})
    if log and len(found.counts):
        ax.set_yscale("log")
        ax.set_ylim(bottom=0.5)
    return theme.finished(ax)


def _ring(ax: Axes, grid: binning.Grid, chosen: Array, colour: str) -> None:
    """A cell may be smaller than a pixel. Where there are many, one ring in each district is enough."""
    cells = np.argwhere(chosen)
    districts = cells * _RINGS_A_SIDE // grid.cells.shape
    cells = cells[np.unique(districts, axis=0, return_index=True)[1]]
    y, x = np.minimum((cells + 0.5) * grid.step - 0.5, np.subtract(grid.shape, 1)).T
    if len(cells):
        drawing.ring(ax, x, y, colour)


def heatmap(
    tensor: Tensor | Array,
    *,
    size: int = 256,
    reduce: Literal["rms", "absmax"] = "rms",
    log: bool = False,
    label: str | None = None,
    memory: int | str = "512MiB",
    ax: Axes | None = None,
) -> Axes:
    """Draw a tensor as a matrix: its first axis against the others. NaNs and infinities get a green ring.

    Args:
        tensor: A lazy tensor or an array.
        size: The most cells a side.
        reduce: What a cell of several values shows: "rms" for their root mean square, or "absmax" for the
            largest magnitude, in which a single outlier shows.
        log: Put the colours on a logarithmic scale.
        label: What the title calls the tensor.
        memory: The most tensor data to hold at a time.
        ax: The matplotlib axes to draw on. By default, those of a new figure.

    >>> print(ckptio.plot.heatmap(np.array([[1, 2], [np.nan, 4]])).get_title())
    array
    float64 [2, 2]; green: one NaN at [1, 0]
    """
    if size < 1:
        raise ArgumentError(f"a heat map needs at least 1 cell a side, not {size}")
    if reduce not in _REDUCTIONS:
        raise ArgumentError(f"reduce is 'rms' or 'absmax', not {reduce!r}")
    title, facts = _heading(tensor := as_tensor(tensor, "array"), label)
    grid = binning.grid(model_of(tensor), size, Scan(memory), absmax=reduce == "absmax")
    (rows, columns), (down, across) = grid.shape, grid.step
    finite = grid.cells[np.isfinite(grid.cells)]
    if grid.first:
        what, where = "NaN" if isnan(grid.first[1]) else "infinity", position(grid.first[0], tensor.shape)
        several = f"{grid.not_finite:,} NaN or infinite, the first " if grid.not_finite > 1 else "one "
        facts.append(f"green: {several}{what} at {where}")
    x = {0: "index", 1: "index", 2: "axis 1"}.get(tensor.ndim, f"axes 1 to {tensor.ndim - 1}, flattened")
    flat = tensor.ndim < 2
    top = float(abs(finite).max(initial=0))
    facts += [f"white: the largest, {top:.4g}"] if top and reduce == "absmax" else []
    ax = drawing.axes(ax, [title, "; ".join(facts)], x, "" if flat else "axis 0", (6.4, 2.4 if flat else 4.8))
    if top and reduce == "rms" and not log:
        # A few outliers must not wash out the rest: they take the colour at the end of the scale.
        top = float(np.quantile(abs(finite), 0.995, method="higher")) or top
    signed = bool(finite.size and finite.min() < 0)
    low = -top if signed else float(finite.min()) if top and finite.min() < top else 0
    image = ax.imshow(
        grid.cells,
        plt.get_cmap(theme.diverging(ax) if signed else "magma").with_extremes(bad=drawing.NOT_FINITE),
        drawing.colour_scale(finite, low, top or 1, log=log),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, grid.cells.shape[1] * across - 0.5, grid.cells.shape[0] * down - 0.5, -0.5),
    )
    _ring(ax, grid, np.isnan(grid.cells), drawing.NOT_FINITE)
    if top and reduce == "absmax":
        _ring(ax, grid, abs(grid.cells) == top, "white")
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    if flat:
        ax.set_yticks([])
    quantity = (
        _quantity(tensor) if down * across == 1 else f"{_REDUCTIONS[reduce]} of {down} × {across} values"
    )
    clipped = "neither" if (abs(finite) <= top).all() else "both" if signed else "max"
    ax.figure.colorbar(image, ax=ax, label=quantity, extend=clipped)
    return theme.finished(ax)
