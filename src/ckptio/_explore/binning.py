"""Histograms and heat maps of a model's one tensor, each from one streaming pass."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from math import floor, frexp, inf, ldexp, prod, ulp

import numpy as np

from ckptio._core.errors import ArgumentError, quote
from ckptio._core.progress import metered
from ckptio._explore.scan import Scan
from ckptio._explore.values import reals, require_values
from ckptio._ops.layout import in_boxes
from ckptio._ops.units import Array
from ckptio._repo.model import Model


def _strips(model: Model, scan: Scan) -> Iterator[Array]:
    """The one tensor's values as flat float64, in row-major order and a strip at a time."""
    ((name, tensor),) = model.stored.items()
    require_values(name, tensor.dtype)
    if 0 in tensor.shape:
        raise ArgumentError(f"tensor {quote(name)} is empty, so there is nothing to plot")
    with metered(None, "plot", tensor.nbytes) as meter, closing(scan.strips_of_one(model)) as strips:
        for _, units in strips:
            with np.errstate(all="ignore"):  # from signalling NaNs and infinite scales
                values = reals(units, tensor.dtype).astype(np.float64)
            yield values
            meter.add(units.nbytes)


@dataclass
class Histogram:
    """Counts values exactly with no range known first: the bins' width is a power of two, and doubles."""

    most_bins: int
    width: float
    low: float = inf
    high: float = -inf
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    not_finite: int = 0

    @property
    def first(self) -> int:
        return floor(self.low / self.width)

    @property
    def edges(self) -> Array:
        return (self.first + np.arange(len(self.counts) + 1.0)) * self.width

    def add(self, strip: Array) -> None:
        values = strip[np.isfinite(strip)]
        self.not_finite += len(strip) - len(values)
        if not len(values):
            return
        starts = self.edges[:-1] if len(self.counts) else values[:0]
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        self.width = max(self.width, ulp(max(-self.low, self.high)))
        if (least := self.high / self.most_bins - self.low / self.most_bins) > self.width:
            self.width = ldexp(0.5, frexp(least)[1])
        while (bins := floor(self.high / self.width) - self.first + 1) > self.most_bins:
            self.width *= 2
        counts = np.bincount(self._bin(values), minlength=bins)
        np.add.at(counts, self._bin(starts), self.counts)
        self.counts = counts

    def _bin(self, values: Array) -> Array:
        return np.floor(values / self.width).astype(np.int64) - self.first


def histogram(model: Model, most_bins: int, scan: Scan) -> Histogram:
    (tensor,) = model.stored.values()
    result = Histogram(most_bins, 1.0 if tensor.dtype.kind in ("bool", "int", "uint") else ulp(0))
    for strip in _strips(model, scan):
        result.add(strip)
    return result


@dataclass
class Grid:
    """A matrix of `shape` in cells of `step`. A cell is NaN if any value in it is not finite."""

    shape: tuple[int, int]
    step: tuple[int, int]
    cells: Array
    not_finite: int
    first: tuple[int, float] | None
    """The row-major position and the value of the first NaN, or failing that of the first infinity."""


def _cuts(start: int, length: int, step: int) -> Array:
    """Where each cell begins, within a stretch that may begin inside one."""
    return np.maximum(0, np.arange(-(start % step), length, step))


def grid(model: Model, most_cells: int, scan: Scan, *, absmax: bool) -> Grid:
    """The tensor as a matrix of cells: its values if they fit, or else each cell's RMS or `absmax`."""
    (shape,) = (node.shape for node in model.stored.values())
    rows, columns = (shape[0], prod(shape[1:])) if len(shape) > 1 else (1, prod(shape))
    down, across = (max(1, -(-extent // most_cells)) for extent in (rows, columns))
    sums, offset = np.zeros((-(-rows // down), -(-columns // across))), 0
    reduced, not_finite = down * across > 1, 0
    each, together = (np.abs, np.maximum) if reduced and absmax else (np.square, np.add)
    firsts: dict[bool, tuple[int, float]] = {}
    with np.errstate(all="ignore"):
        for strip in _strips(model, scan):
            for box, block in in_boxes(each(strip) if reduced else strip, (rows, columns), offset):
                row, column = box[0].start, box[1].start
                block = together.reduceat(block, _cuts(column, block.shape[1], across), axis=1)
                block = together.reduceat(block, _cuts(row, block.shape[0], down), axis=0)
                cells = sums[row // down :, column // across :][: block.shape[0], : block.shape[1]]
                together(cells, block, out=cells)
            if count := len(strip) - int(np.count_nonzero(finite := np.isfinite(strip))):
                not_finite += count
                at = int(nans.argmax() if (nans := np.isnan(strip)).any() else finite.argmin())
                firsts.setdefault(bool(nans[at]), (offset + at, float(strip[at])))
            offset += len(strip)
    if reduced and not absmax:
        sizes = (np.diff(_cuts(0, n, step), append=n) for n, step in [(rows, down), (columns, across)])
        sums = np.sqrt(sums / np.outer(*sizes))
    cells = np.where(np.isfinite(sums), sums, np.nan)
    return Grid((rows, columns), (down, across), cells, not_finite, firsts.get(True) or firsts.get(False))
