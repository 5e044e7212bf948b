"""How far two tensors are apart, in sums that can be measured in pieces and merged."""

from dataclasses import dataclass
from math import inf, isfinite, sqrt

import numpy as np

from ckptio._core.dtypes import DType
from ckptio._explore.values import dot, has_values, numbers
from ckptio._ops.units import Array


@dataclass(slots=True)
class Difference:
    """Sums that compare two tensors. They and `largest` are over the positions where both are finite."""

    differing: int = 0
    not_finite: int = 0
    """How many of the differing positions hold a NaN or an infinity."""
    largest: float = 0.0
    gap_squares: float = 0.0
    a_squares: float = 0.0
    b_squares: float = 0.0
    product: float = 0.0

    def add(self, other: "Difference") -> None:
        self.differing += other.differing
        self.not_finite += other.not_finite
        self.largest = max(self.largest, other.largest)
        self.gap_squares += other.gap_squares
        self.a_squares += other.a_squares
        self.b_squares += other.b_squares
        self.product += other.product

    @property
    def relative(self) -> float:
        if not self.largest:
            return 0.0
        return sqrt(self.gap_squares) / sqrt(self.a_squares) if self.a_squares else inf

    @property
    def cosine(self) -> float | None:
        if not (self.a_squares and self.b_squares):
            return None
        if not self.largest:
            return 1.0
        return float(np.clip(self.product / sqrt(self.a_squares) / sqrt(self.b_squares), -1, 1))


def _between(a: Array, b: Array, atol: float, gaps: Array | None = None) -> Difference:
    """The difference of two flat arrays. `gaps` is `abs(a - b)`, if the caller has a more exact one."""
    a_squares, b_squares = dot(a, a), dot(b, b)
    if not isfinite(a_squares + b_squares) and not (finite := np.isfinite(a) & np.isfinite(b)).all():
        result = _between(a[finite], b[finite], atol) if finite.any() else Difference()
        result.not_finite = int(np.count_nonzero(~(finite | (a == b) | (np.isnan(a) & np.isnan(b)))))
        result.differing += result.not_finite
        return result
    if gaps is None:
        gaps = abs(np.subtract(a, b, dtype=np.result_type(a, b, np.float64)))
    differing = int(np.count_nonzero(gaps > atol))
    return Difference(differing, 0, float(gaps.max()), dot(gaps, gaps), a_squares, b_squares, dot(a, b))


def compare(a: Array, a_dtype: DType, b: Array, b_dtype: DType, atol: float) -> Difference:
    """Compare equally many units. Types without values must be the same, and are compared unit by unit."""
    if not has_values(a_dtype):
        return Difference(int(np.count_nonzero(a != b)))
    left = numbers(a, a_dtype)
    if a_dtype is b_dtype and np.array_equal(a.view(np.uint8), b.view(np.uint8)):
        if isfinite(squares := dot(left, left)):
            return Difference(a_squares=squares, b_squares=squares, product=squares)
        return _between(left, left, atol)
    gaps = None
    if a_dtype is b_dtype and a_dtype in ("int64", "uint64"):
        # float64 cannot tell neighbours apart above 2**53. The wrapped difference is exact as unsigned.
        x, y = a.view(str(a_dtype)), b.view(str(b_dtype))
        gaps = (np.maximum(x, y) - np.minimum(x, y)).view(np.uint64).astype(np.float64)
    return _between(left, numbers(b, b_dtype), atol, gaps)
