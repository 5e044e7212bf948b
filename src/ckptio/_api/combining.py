"""The public functions that make one lazy tensor of several."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ckptio._api.tensor import Tensor, as_tensor, label_of, required_operand
from ckptio._api.torch_words import refusing_keywords
from ckptio._core.errors import ArgumentError
from ckptio._ops import arithmetic, layout

if TYPE_CHECKING:
    from ckptio._ops.units import Array


@refusing_keywords
def concat(tensors: "Iterable[Tensor | Array]", axis: int = 0) -> Tensor:
    """Join `tensors` of one dtype along an existing `axis`, lazily.

    >>> w = ckptio.open("model")["embed.weight"]
    >>> ckptio.concat([w, w[:1]]).shape
    (5, 3)
    """
    parts = [as_tensor(tensor, "array") for tensor in tensors]
    if not parts:
        raise ArgumentError("concat needs at least one tensor")
    first = parts[0]
    if not -first.ndim <= axis < first.ndim:
        raise ArgumentError(f"there is no axis {axis} in the shape {first.shape}")
    node = layout.concat([part._node for part in parts], axis % first.ndim)
    return first._with(node, f"concat({label_of(first)}, …)")


@refusing_keywords
def stack(tensors: "Iterable[Tensor | Array]", axis: int = 0) -> Tensor:
    """Join `tensors` of one shape and dtype along a new `axis`, lazily.

    >>> w = ckptio.open("model")["embed.weight"]
    >>> ckptio.stack([w, -w]).shape
    (2, 4, 3)
    """
    parts = [as_tensor(tensor, "array") for tensor in tensors]
    if not parts:
        raise ArgumentError("stack needs at least one tensor")
    first = parts[0]
    if not -first.ndim - 1 <= axis <= first.ndim:
        raise ArgumentError(f"there is no axis {axis} in a stack of the shape {first.shape}")
    for part in parts:
        if part.shape != first.shape or part.dtype is not first.dtype:
            raise ArgumentError(f"cannot stack {first!r} and {part!r}: they need one shape and one dtype")
    axis %= first.ndim + 1
    joined = concat([part.reshape(*first.shape[:axis], 1, *first.shape[axis:]) for part in parts], axis)
    return joined._with(joined._node, f"stack({label_of(first)}, …)")


def where(condition: "Tensor | Array", x: Any, y: Any) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere, lazily. Each is a tensor, an array or a number.

    A tensor keeps its dtype, bfloat16 too, unless the other choice needs a wider one.

    >>> w = ckptio.open("model")["embed.weight"]
    >>> ckptio.where(w < 2, 0, w)[0].to_numpy()
    array([0., 0., 2.], dtype=float32)
    """
    choice = next((each for each in (x, y) if isinstance(each, Tensor)), None)
    if not isinstance(condition, Tensor):
        import numpy as np

        condition = as_tensor(np.asarray(condition).astype(bool), "array")
    beside = None if choice is None else choice._node
    (first, x_label), (second, y_label) = (required_operand("where", each, beside) for each in (x, y))
    lead = condition if choice is None else choice
    node = lead._built(arithmetic.where, condition._node, first, second)
    return lead._with(node, f"where({label_of(condition)}, {x_label}, {y_label})")
