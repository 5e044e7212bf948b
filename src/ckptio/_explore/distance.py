"""How far two tensors are apart, in sums that can be measured in pieces and merged."""

from dataclasses import dataclass
from itertools import repeat
from math import inf, isfinite, sqrt

import numpy as np

from ckptio._core.dtypes import DType
from ckptio._explore.moments import inner
from ckptio._explore.values import has_values, numbers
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
    has_finite: bool = True

    def add(self, other: "Difference") -> None:
        self.differing += other.differing
        self.not_finite += other.not_finite
        self.largest = max(self.largest, other.largest)
        self.gap_squares += other.gap_squares
        self.a_squares += other.a_squares
        self.b_squares += other.b_squares
        self.product += other.product
        self.has_finite |= other.has_finite

    @property
    def is_measured(self) -> bool:
        """False if no position is finite, or if the finite ones would call a damaged tensor unchanged."""
        return self.has_finite and bool(self.differing > self.not_finite or not self.not_finite)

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
        return min(max(self.product / sqrt(self.a_squares) / sqrt(self.b_squares), -1.0), 1.0)


def _inner(a: Array, b: Array) -> list[float]:
    return inner(a, b, (1,)).ravel().tolist()


def _count(marks: Array) -> list[int]:
    return [int(np.count_nonzero(marks))] if len(marks) == 1 else marks.sum(1).tolist()


def _where_finite(a: Array, b: Array, atol: float) -> Difference | None:
    """The difference of two flat arrays, if either has a NaN or an infinity."""
    if (finite := np.isfinite(a) & np.isfinite(b)).all():
        return None
    result = (
        _between(a[None, finite], b[None, finite], atol)[0] if finite.any() else Difference(has_finite=False)
    )
    result.not_finite = int(np.count_nonzero(~(finite | (a == b) | (np.isnan(a) & np.isnan(b)))))
    result.differing += result.not_finite
    return result


def _between(a: Array, b: Array, atol: float, gaps: Array | None = None) -> list[Difference]:
    """The difference of each row. `gaps` is `abs(a - b)`, if the caller has a more exact one."""
    a_squares = _inner(a, a)
    if a is b:
        found = [Difference(0, 0, 0.0, 0.0, each, each, each) for each in a_squares]
    else:
        if gaps is None:
            gaps = abs(np.subtract(a, b, dtype=np.result_type(a, b, np.float64)))
        sums = _inner(gaps, gaps), a_squares, _inner(b, b), _inner(a, b)
        found = list(map(Difference, _count(gaps > atol), repeat(0), gaps.max(1).tolist(), *sums))
    return [
        each if isfinite(each.a_squares + each.b_squares) else _where_finite(a[row], b[row], atol) or each
        for row, each in enumerate(found)
    ]


def compare(a: Array, a_dtype: DType, b: Array, b_dtype: DType, atol: float) -> list[Difference]:
    """Compare two matrices of units, row by row. Types without values must be the same."""
    if not has_values(a_dtype):
        return list(map(Difference, _count(a != b)))
    left = numbers(a.reshape(-1), a_dtype).reshape(len(a), -1)
    if a_dtype is b_dtype and np.array_equal(a.view(np.uint8), b.view(np.uint8)):
        return _between(left, left, atol)
    gaps = None
    if a_dtype is b_dtype and a_dtype in ("int64", "uint64"):
        # float64 cannot tell neighbours apart above 2**53. The wrapped difference is exact as unsigned.
        x, y = a.view(str(a_dtype)), b.view(str(b_dtype))
        gaps = (np.maximum(x, y) - np.minimum(x, y)).view(np.uint64).astype(np.float64)
    return _between(left, numbers(b.reshape(-1), b_dtype).reshape(left.shape), atol, gaps)
