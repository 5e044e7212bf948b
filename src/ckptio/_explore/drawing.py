"""What the plots share: titles, legends, logarithmic scales, and the marks of values that are not finite."""

from math import floor, log10
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, SymLogNorm

from ckptio._core.errors import printable
from ckptio._explore import theme
from ckptio._ops.units import Array

# Otherwise matplotlib reads $names$ as formulas.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
NOT_FINITE = "#00e676"
"""A green that none of our colour maps has."""
_LONGEST_LABEL, _MOST_DECADES = 60, 30
_NAMED = "ckptio-named"


def short(name: str) -> str:
    """The end of a long name says most."""
    name = printable(name[-_LONGEST_LABEL - 1 :])
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]


def axes(ax: Axes | None, title: list[str], x: str, y: str, size: tuple[float, float]) -> Axes:
    """The user's axes or new ones, under the lines of a `title`."""
    if ax is None:
        theme.clear_background(ax := plt.subplots(figsize=size, layout="constrained")[1])
    ax.set_title("\n".join(filter(None, title)), fontsize="medium", **PLAIN)
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)
    return ax


def add_to_legend(ax: Axes, labels: dict[Artist, str], **placing: Any) -> None:
    """Draw the legend anew, with these entries after those of earlier plots on the same axes."""
    for artist, label in labels.items():
        artist.set(label=label, gid=_NAMED)
    named = [each for each in ax.get_children() if each.get_gid() == _NAMED]
    legend = ax.legend(named, ["?"] * len(named), frameon=False, **placing)
    # Set afterwards, since a legend drops the labels that begin with an underscore.
    for text, artist in zip(legend.get_texts(), named):
        text.set(text=artist.get_label(), fontsize="small", **PLAIN)


def linear_below(finite: Array, share: float = 0.01) -> float | None:
    """Zero and negative values have no logarithm, so their scale is linear for the smallest `share`."""
    if finite.size and finite.min() > 0:
        return None
    sizes = abs(finite[finite != 0])
    if not sizes.size:
        return 1
    least = max(np.quantile(sizes, share, method="lower"), sizes.max() / 10.0**_MOST_DECADES, 1e-300)
    return 10.0 ** floor(log10(least))


def colour_scale(finite: Array, low: float, high: float, *, log: bool) -> Normalize:
    """From `low` to `high`. On a logarithmic scale, values that are all positive start at their least."""
    if not log:
        return Normalize(low, high)
    if linear := linear_below(finite, 0.5 if low < 0 < high else 0.01):
        return SymLogNorm(linear, vmin=low, vmax=high)
    return LogNorm(finite.min() if finite.min() < high else high / 10, high)


def ring(ax: Axes, x: Any, y: Any, colour: str) -> None:
    """Circle cells, which may be smaller than a pixel, so that they show on any background."""
    for edge, width in [("black", 4), (colour, 2)]:
        ax.scatter(x, y, 160, facecolors="none", edgecolors=edge, linewidths=width, clip_on=False, zorder=3)
