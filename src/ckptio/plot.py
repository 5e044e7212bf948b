"""Plots of tensors, statistics and diffs. Each returns its axes, and draws on `ax` if it is given one."""

from ckptio._core.errors import missing_extra as _missing_extra

try:
    import matplotlib  # noqa: F401
except ImportError:
    raise _missing_extra("plot", "ckptio.plot") from None

from ckptio._api.plots import diff, heatmap, histogram, layers

__all__ = ["diff", "heatmap", "histogram", "layers"]
