"""The methods of a tensor that reduce it to numpy values, in one streaming pass."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckptio._api.torch_words import refusing_keywords
from ckptio._core.errors import ArgumentError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._ops import arithmetic, layout

if TYPE_CHECKING:
    from ckptio._explore.ranking import Top

Axis = int | Sequence[int] | None


class Reducible:
    """The base of `Tensor`."""

    __slots__ = ("_limits", "_name", "_node")
    _limits: Limits
    _name: str
    _node: Node

    def _source(self) -> Node:
        """What to read."""
        raise NotImplementedError

    def _refusal(self, cause: str) -> ArgumentError:
        return ArgumentError(f"tensor {quote(self._name)}: {cause}")

    def _reduce(self, reduction: str, axis: Axis, node: Node | None = None, **keywords: Any) -> Any:
        """Reduce the tensor, or a `node` that is made from its source."""
        from ckptio._explore.reductions import reduce

        return reduce(self._name, node or self._source(), self._limits, reduction, axis, keywords)

    @refusing_keywords
    def sum(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """The sum of all values, or along `axis`. Floats give float64, and integers and booleans are exact.

        With `keepdims`, the result keeps each reduced axis, with a length of 1.

        >>> (w > 8).sum()
        np.int64(3)
        """
        return self._reduce("sum", axis, keepdims=keepdims)

    @refusing_keywords
    def mean(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """The mean in float64 or complex128, with the `axis` and `keepdims` of `sum`.

        >>> w.mean(0)
        array([4.5, 5.5, 6.5])
        """
        return self._reduce("mean", axis, keepdims=keepdims)

    @refusing_keywords
    def std(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
        """The standard deviation in float64, with the `axis`, `ddof` and `keepdims` of `var`.

        >>> w.std(1, ddof=1)
        array([1., 1., 1., 1.])
        """
        return self._reduce("std", axis, ddof=ddof, keepdims=keepdims)

    @refusing_keywords
    def var(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
        """The variance in float64, over the count less `ddof`, with the `axis` and `keepdims` of `sum`.

        >>> w.var(1, ddof=1)
        array([1., 1., 1., 1.])
        """
        return self._reduce("var", axis, ddof=ddof, keepdims=keepdims)

    @refusing_keywords
    def min(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """The least value, or NaN if any is, with the `axis` and `keepdims` of `sum`.

        >>> w.min(1)
        array([0., 3., 6., 9.])
        """
        return self._reduce("min", axis, keepdims=keepdims)

    @refusing_keywords
    def max(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """The greatest value, or NaN if any is, with the `axis` and `keepdims` of `sum`.

        >>> abs(w - 9).max(0)
        array([9., 8., 7.])
        """
        return self._reduce("max", axis, keepdims=keepdims)

    @refusing_keywords
    def norm(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """The Euclidean norm in float64, with the `axis` and `keepdims` of `sum`.

        >>> (w[1] - w[0])[:1].norm()
        np.float64(3.0)
        """
        return self._reduce("norm", axis, keepdims=keepdims)

    def _test(self, reduction: str, axis: Axis, keepdims: bool) -> Any:
        """The "min" or "max" of the values' truth."""
        with error_prefix(f"tensor {quote(self._name)}"):
            truth = arithmetic.truth(self._source())
        if truth.count:
            return self._reduce(reduction, axis, truth, keepdims=keepdims)
        zeros = self._reduce("sum", axis, truth, keepdims=keepdims)
        return zeros == 0 if reduction == "min" else zeros != 0

    @refusing_keywords
    def any(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Whether any value is other than zero, with the `axis` and `keepdims` of `sum`.

        >>> (w > 8).any(1)
        array([False, False, False,  True])
        """
        return self._test("max", axis, keepdims)

    @refusing_keywords
    def all(self, axis: Axis = None, *, keepdims: bool = False) -> Any:
        """Whether every value is other than zero, with the `axis` and `keepdims` of `sum`.

        >>> (w == w).all()
        np.True_
        """
        return self._test("min", axis, keepdims)

    def _position(self, reduction: str, axis: int | None, keepdims: bool) -> Any:
        node, shape = self._source(), self._node.shape
        is_flat = axis is None or (not shape and axis in (0, -1))
        node, along = (
            (layout.reshape(node, (node.count,)), 0) if is_flat else (node, operator.index(axis or 0))
        )
        if not -len(node.shape) <= along < len(node.shape):
            raise self._refusal(f"there is no axis {axis} in the shape {shape}")
        if not node.shape[along]:
            raise self._refusal(f"it is empty, so it has no {reduction}")
        if not node.count:  # There are no results, and a sum of booleans has their shape and their type.
            node, reduction = arithmetic.truth(node), "sum"
        found = self._reduce(reduction, along, node, keepdims=keepdims and not is_flat)
        return found.reshape((1,) * len(shape))[()] if keepdims and is_flat else found

    @refusing_keywords
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """The position of the first greatest value or NaN: along one `axis`, or in row-major order.

        `keepdims` is as for `sum`.

        >>> w.argmax(0)
        array([3, 3, 3])
        """
        return self._position("argmax", axis, keepdims)

    @refusing_keywords
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """The position of the first least value or NaN, with the `axis` and `keepdims` of `argmax`.

        >>> abs(w - 7).argmin()
        np.int64(7)
        """
        return self._position("argmin", axis, keepdims)

    @refusing_keywords
    def topk(self, k: int) -> "Top":
        """The `k` greatest values, greatest first, and their row-major positions. NaN counts as greatest.

        >>> w.topk(2)
        Top(values=array([11., 10.], dtype=float32), positions=array([11, 10]))
        """
        from ckptio._explore.ranking import top

        count, dtype = self._node.count, self._node.dtype
        if not 0 <= (k := operator.index(k)) <= count:
            raise self._refusal(f"it has {count:,} values, so it has no top {k:,}")
        if dtype.kind in ("complex", "bits"):
            raise self._refusal(f"{dtype} values have no order")
        return top(self._name, self._source(), self._limits, k)
