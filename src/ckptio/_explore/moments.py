"""Sums, means and spreads in float64, which can be measured in pieces and merged."""

from dataclasses import dataclass
from math import inf, isfinite, prod, sqrt
from typing import Any

import numkong
import numpy as np

from ckptio._ops.units import Array

Axes = tuple[int, ...]
Spread = tuple[Any, Any]
"""A mean and the sum of squared distances from it: two numbers, or two arrays of them."""

# Subtracting the squared mean loses as many digits as this has, at most.
_MOST_CANCELLED = 1e-3
# numkong takes several times as long as numpy over shorter rows.
_LEAST_SIMD_ROW = 64


def wide_type(values: Array) -> Any:
    return np.complex128 if values.dtype.kind == "c" else np.float64


def _simd_rows(values: Array, axes: Axes) -> Any:
    """The values with a row for each result, if numkong can add those up. It does so in float64."""
    first = values.ndim - len(axes)
    if values.dtype != np.float32 or not values.flags.c_contiguous or min(axes, default=-1) != first:
        return None
    length = prod(values.shape[first:])
    return values.reshape(-1, length) if length >= _LEAST_SIMD_ROW else None


def _per_row(results: Any, values: Array, axes: Axes) -> Array:
    return np.asarray(results).reshape(values.shape[: -len(axes)] + (1,) * len(axes))


def total(values: Array, axes: Axes) -> Array:
    """The sum over `axes`, each of which keeps a length of 1."""
    if (rows := _simd_rows(values, axes)) is not None:
        return _per_row(numkong.sum(rows, axis=1), values, axes)
    if all(values.shape[axis] == 1 for axis in axes):  # as for a part of one long row
        return values.astype(wide_type(values))
    return np.asarray(np.add.reduce(values, axes, wide_type(values), keepdims=True))


def inner(a: Array, b: Array, axes: Axes) -> Array:
    """The real part of the inner product over `axes`, shaped as a `total` is.

    BLAS could do it, but its own threads would fight with ours.
    """
    if a.dtype.kind == "c" or b.dtype.kind == "c":
        return np.asarray(inner(a.real, b.real, axes) + inner(a.imag, b.imag, axes))
    if (rows := _simd_rows(a, axes)) is not None:
        others = rows if b is a else _simd_rows(b, axes)
        if others is not None:
            return _per_row(numkong.dot(rows, others), a, axes)
    every = list(range(a.ndim))
    kept = [axis for axis in every if axis not in axes]
    shape = [1 if axis in axes else extent for axis, extent in enumerate(a.shape)]
    return np.asarray(np.einsum(a, every, b, every, kept, dtype=np.float64)).reshape(shape)


def squares(values: Array, axes: Axes) -> Array:
    return inner(values, values, axes)


def spread(values: Array, axes: Axes) -> Spread:
    """The spread over `axes`: arrays as from `total`, or numbers where those are all of the axes."""
    is_whole = len(axes) == values.ndim
    if is_whole and values.dtype == np.float32:
        summed, squared = numkong.moments(values.reshape(-1))
        mean = summed / values.size
        if (deviations := squared - summed * mean) > squared * _MOST_CANCELLED:
            return mean, deviations
    means = total(values, axes)
    means /= prod(values.shape[axis] for axis in axes)
    centred = squares(np.subtract(values, means, dtype=means.dtype), axes)
    return (means.item(), centred.item()) if is_whole else (means, centred)


def pooled(a: Spread, a_count: int, b: Spread, b_count: int) -> Spread:
    """The spread of two sets of values together, by Chan, Golub and LeVeque's update."""
    step, share = b[0] - a[0], b_count / (a_count + b_count)
    deviations = (step * (a_count * share) * step.conjugate()).real
    deviations += a[1]
    deviations += b[1]
    step *= share
    step += a[0]
    return step, deviations


@dataclass(slots=True)
class Moments:
    """The range and the spread of a tensor's finite values, and how many of the others it has."""

    finite: int = 0
    low: float = inf
    high: float = -inf
    spread: Spread = (0.0, 0.0)
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    first_nan: int | None = None
    """Its position among all the values."""

    @property
    def mean(self) -> float:
        return float(self.spread[0])

    @property
    def std(self) -> float:
        return sqrt(self.spread[1] / self.finite)

    @property
    def norm(self) -> float:
        mean, deviations = self.spread
        return sqrt(deviations + self.finite * mean * mean) if isfinite(mean) else inf

    def add(self, other: "Moments") -> None:
        """Merge in the moments of the values that follow these."""
        if self.first_nan is None and other.first_nan is not None:
            self.first_nan = self.finite + self.infs + other.first_nan
        if other.finite:
            self.spread = pooled(self.spread, self.finite, other.spread, other.finite)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.finite += other.finite
        self.zeros += other.zeros
        self.nans += other.nans
        self.infs += other.infs


def measure(values: Array) -> Moments:
    """The moments of flat float32 or float64 values."""
    if not (count := len(values)):
        return Moments()
    low, high = float(np.minimum.reduce(values)), float(np.maximum.reduce(values))
    if not (isfinite(low) and isfinite(high)):
        moments = measure(values[np.isfinite(values)])
        moments.nans = int(np.count_nonzero(nans := np.isnan(values)))
        moments.first_nan = int(nans.argmax()) if moments.nans else None
        moments.infs = count - moments.finite - moments.nans
        return moments
    if low == high:
        return Moments(count, low, high, (low, 0.0), 0 if low else count)
    zeros = int(np.count_nonzero(values == 0)) if low <= 0 <= high else 0
    return Moments(count, low, high, spread(values, (0,)), zeros)
