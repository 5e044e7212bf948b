"""Moments of finite values, in float64, that can be measured in pieces and merged."""

from dataclasses import dataclass
from math import inf, isfinite

import numkong
import numpy as np

from ckptio._explore.values import dot
from ckptio._ops.units import Array

# Subtracting the squared mean loses as many digits as this has, at most.
_MOST_CANCELLED = 1e-3


@dataclass(slots=True)
class Moments:
    finite: int = 0
    low: float = inf
    high: float = -inf
    mean: float = 0.0
    deviations: float = 0.0
    """The sum of squared distances from the mean."""
    squares: float = 0.0
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    first_nan: int | None = None
    """Its position among all the values."""

    def add(self, other: "Moments") -> None:
        """Merge in the moments of the values that follow these, by Chan, Golub and LeVeque's update."""
        if self.first_nan is None and other.first_nan is not None:
            self.first_nan = self.finite + self.infs + other.first_nan
        if other.finite:
            share, step = other.finite / (self.finite + other.finite), other.mean - self.mean
            self.deviations += other.deviations + self.finite * share * step * step
            self.mean += step * share
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.finite += other.finite
        self.squares += other.squares
        self.zeros += other.zeros
        self.nans += other.nans
        self.infs += other.infs


def measure(values: Array) -> Moments:
    """The moments of flat float32 or float64 values."""
    if not (count := len(values)):
        return Moments()
    low, high = float(values.min()), float(values.max())
    if not (isfinite(low) and isfinite(high)):
        moments = measure(values[np.isfinite(values)])
        moments.nans = int(np.count_nonzero(nans := np.isnan(values)))
        moments.first_nan = int(nans.argmax()) if moments.nans else None
        moments.infs = count - moments.finite - moments.nans
        return moments
    if low == high:
        return Moments(count, low, high, low, 0.0, count * low * low, 0 if low else count)
    if values.dtype == np.float32:
        total, squares = numkong.moments(values)
    else:
        total, squares = float(values.sum()), dot(values, values)
    mean = total / count
    deviations = squares - total * mean
    if not deviations > squares * _MOST_CANCELLED:
        centred = np.subtract(values, mean, dtype=np.float64)
        deviations = dot(centred, centred)
    zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    return Moments(count, low, high, mean, deviations, squares, zeros)
