"""The arithmetic of each reduction: what to keep of some values, how to merge that, and the answer from it.

Floats accumulate in float64 and complex values in complex128. Sums of integers and booleans are exact.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ckptio._explore import moments
from ckptio._explore.moments import Axes
from ckptio._ops.units import Array

Partial = tuple[Array, ...]
"""Arrays with the axes of the values, of which the reduced ones have length 1."""

_HALF = 32
_LOW_BITS = (1 << _HALF) - 1


def _halves(values: Array) -> tuple[Array, Array]:
    """The high and low halves of 64-bit integers, whose sums and differences cannot overflow."""
    return (values >> _HALF).view(np.int64), (values & _LOW_BITS).view(np.int64)


class Accumulator(ABC):
    """One reduction: `measure` a block of values, `merge` the partial results, and give the `answer`."""

    wrapped = False
    """Whether the answer is an integer that was too large for its type."""

    @abstractmethod
    def measure(self, values: Array, axes: Axes) -> Partial: ...

    def merge(self, a: Partial, a_count: int, b: Partial, b_count: int) -> Partial:
        """Combine `a` with the `b` that follows it. The result may take the memory of `a`."""
        return (np.add(a[0], b[0], out=a[0]),)

    def answer(self, total: Partial, count: int) -> Array:
        return total[0]


class Sum(Accumulator):
    def measure(self, values: Array, axes: Axes) -> Partial:
        return (moments.total(values, axes),)


class Mean(Sum):
    def answer(self, total: Partial, count: int) -> Array:
        return total[0] / count


class ExactSum(Accumulator):
    """Sums integers without overflow, in 96 bits: a high part and 32 low bits."""

    def __init__(self, signed: bool) -> None:
        self._signed = signed

    @staticmethod
    def _carried(high: Array | int, low: Array) -> Partial:
        return high + (low >> _HALF), low & _LOW_BITS

    def measure(self, values: Array, axes: Axes) -> Partial:
        if values.itemsize < 8:
            return self._carried(0, values.sum(axes, np.int64, keepdims=True))
        return self._carried(*(half.sum(axes, keepdims=True) for half in _halves(values)))

    def merge(self, a: Partial, a_count: int, b: Partial, b_count: int) -> Partial:
        return self._carried(a[0] + b[0], a[1] + b[1])

    def answer(self, total: Partial, count: int) -> Array:
        high, low = total
        result: Array = (high << _HALF | low).view(np.int64 if self._signed else np.uint64)
        self.wrapped = bool((_halves(result)[0] != high).any())
        return result


class ExactMean(ExactSum):
    def answer(self, total: Partial, count: int) -> Array:
        return np.asarray((total[0] * float(1 << _HALF) + total[1]) / count)


class Norm(Accumulator):
    def measure(self, values: Array, axes: Axes) -> Partial:
        return (moments.squares(values, axes),)

    def answer(self, total: Partial, count: int) -> Array:
        return np.asarray(np.sqrt(total[0]))


class Extreme(Accumulator):
    def __init__(self, pick: np.ufunc) -> None:
        self._pick = pick

    def measure(self, values: Array, axes: Axes) -> Partial:
        return (self._pick.reduce(values, axes, keepdims=True),)

    def merge(self, a: Partial, a_count: int, b: Partial, b_count: int) -> Partial:
        return (self._pick(a[0], b[0], out=a[0]),)

    def answer(self, total: Partial, count: int) -> Array:
        return total[0].astype(np.float64) if total[0].dtype.kind == "f" else total[0]


class PositionOfExtreme(Accumulator):
    """Along one axis. Its partial result is the extreme and its position. The first NaN or equal wins."""

    def __init__(self, find: Any) -> None:
        self._find = find

    def measure(self, values: Array, axes: Axes) -> Partial:
        positions = self._find(values, axes[0], keepdims=True)
        return np.take_along_axis(values, positions, axes[0]), positions

    def merge(self, a: Partial, a_count: int, b: Partial, b_count: int) -> Partial:
        is_later = self._find(np.stack([a[0], b[0]], -1), -1) == 1
        return np.where(is_later, b[0], a[0]), np.where(is_later, b[1] + a_count, a[1])

    def answer(self, total: Partial, count: int) -> Array:
        return total[1]


def _gap(values: Array, origin: Array) -> Array:
    """`values - origin` in floats. Large integers are subtracted first, as float64 would round them."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        (high, low), (origin_high, origin_low) = _halves(values), _halves(origin)
        return np.asarray((high - origin_high) * float(1 << _HALF) + (low - origin_low))
    return np.asarray(np.subtract(values, origin, dtype=moments.wide_type(values)))


class Variance(Accumulator):
    """Its partial result is an origin, and the spread of the values' distances from that."""

    def __init__(self, ddof: float) -> None:
        self._ddof = ddof

    def measure(self, values: Array, axes: Axes) -> Partial:
        origin = values[tuple(slice(1 if axis in axes else None) for axis in range(values.ndim))].copy()
        if values.itemsize < 8:  # float64 has digits to spare for these, however far they lie from zero.
            origin[...] = 0
        spread = moments.spread(values if values.itemsize < 8 else _gap(values, origin), axes)
        return origin, *(np.asarray(each).reshape(origin.shape) for each in spread)

    def merge(self, a: Partial, a_count: int, b: Partial, b_count: int) -> Partial:
        moved = b[1] if b[0].itemsize < 8 else _gap(b[0], a[0]) + b[1], b[2]
        return a[0], *moments.pooled((a[1], a[2]), a_count, moved, b_count)

    def answer(self, total: Partial, count: int) -> Array:
        return np.asarray(total[2] / max(0, count - self._ddof))


class Deviation(Variance):
    def answer(self, total: Partial, count: int) -> Array:
        return np.asarray(np.sqrt(super().answer(total, count)))


_STATELESS = {
    "sum": Sum(),
    "mean": Mean(),
    "norm": Norm(),
    "min": Extreme(np.minimum),
    "max": Extreme(np.maximum),
    "argmin": PositionOfExtreme(np.argmin),
    "argmax": PositionOfExtreme(np.argmax),
}


def accumulator(reduction: str, kind: str, ddof: float = 0) -> Accumulator:
    """The accumulator for this reduction of a tensor whose dtype is of this `kind`."""
    if reduction in ("sum", "mean") and kind in ("bool", "int", "uint"):
        return (ExactSum if reduction == "sum" else ExactMean)(signed=kind != "uint")
    if reduction in ("std", "var"):
        return (Deviation if reduction == "std" else Variance)(ddof)
    return _STATELESS[reduction]
