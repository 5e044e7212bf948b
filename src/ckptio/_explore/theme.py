"""Plots that suit a light and a dark page alike. A kernel cannot know which of them the reader has."""

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, to_rgb, to_rgba
from matplotlib.text import Text

# Jupyter puts a backdrop behind a clear figure whose tick labels are all light or all dark. These two greys
# look the same, and lie on either side of where it draws that line.
_GREY, _OTHER_GREY = "#7e7e7e", "#818181"
_BLUE, _RED = "#1f78e0", "#e5412a"
_CLEAR = "ckptio-clear"


def clear_background(ax: Axes) -> None:
    """Make our own figure transparent in a notebook, unless the user's style has other colours."""
    if "inline" in matplotlib.get_backend() and to_rgb(ax.get_facecolor()) == (1, 1, 1):
        ax.figure.patch.set_facecolor("none")
        ax.figure.set_gid(_CLEAR)


def diverging(ax: Axes) -> str | Colormap:
    """A colour map in which zero has the colour of the page, so that the large values stand out."""
    if ax.figure.get_gid() == _CLEAR:
        return LinearSegmentedColormap.from_list(
            "clear",
            [(0.0, to_rgba(_BLUE)), (0.5, to_rgba(_BLUE, 0)), (0.5, to_rgba(_RED, 0)), (1.0, to_rgba(_RED))],
        )
    if sum(to_rgb(ax.get_facecolor())) > 1.5:
        return "RdBu_r"
    return LinearSegmentedColormap.from_list("dark", ["#a6d4ff", _BLUE, "#161616", _RED, "#ffc4a8"])


def finished(ax: Axes) -> Axes:
    """Where `clear_background` has made the figure clear, give its text and lines a grey that shows."""
    if ax.figure.get_gid() == _CLEAR:
        for each in ax.figure.axes:
            each.set_facecolor("none")
            each.tick_params("x", which="both", colors=_GREY)
            each.tick_params("y", which="both", colors=_OTHER_GREY)
            each.spines[:].set_edgecolor(_GREY)
            legend = each.get_legend()
            texts: list[Text] = [each.title, each.xaxis.label, each.yaxis.label]
            for text in [*texts, *(legend.get_texts() if legend else ())]:
                text.set_color(_GREY)
    return ax
