"""Plots of tensors, statistics, diffs and runs. Each returns its axes, and draws on `ax` if given one."""

from ckptio._core.errors import missing_extra as _missing_extra

try:
    import matplotlib  # noqa: F401
except ImportError:
    raise _missing_extra("plot", "ckptio.plot") from None

from ckptio._api.plots import heatmap, histogram
from ckptio._api.table_plots import diff, layers, series

__all__ = ["diff", "heatmap", "histogram", "layers", "series"]
