"""The weighted mean of several models."""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce

from ckptio._core.errors import ArgumentError, PlanError, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._edits.combine import FACTOR, combine, labels_of
from ckptio._ops import arithmetic, casting
from ckptio._ops.table import as_arguments
from ckptio._repo.model import Model


def checked_weights(weights: Iterable[float | str] | None, count: int) -> list[float]:
    try:
        numbers = [1.0] * count if weights is None else list(map(float, weights))
    except (TypeError, ValueError):
        raise ArgumentError(f"the weights must be numbers, not {weights!r}") from None
    if len(numbers) != count or not count:
        raise ArgumentError(f"there are {count:,} checkpoints to average, and {len(numbers):,} weights")
    if not math.isfinite(sum(numbers)) or sum(numbers) == 0:
        raise ArgumentError("the weights must be finite, and must not add up to zero")
    return numbers


def _refuse_adapter(model: Model, label: str) -> None:
    in_factors = sum(node.count for name, node in model.stored.items() if FACTOR.search(name))
    is_mostly_factors = 2 * in_factors > sum(node.count for node in model.stored.values())
    if is_mostly_factors or "peft_type" in (model.config.readable or ()):
        raise PlanError(
            f"{label} is an adapter, and the mean of adapters' factors does not give the mean of their "
            "updates: merge each into its base with --adapter, and average those models"
        )


def _mean(name: str, nodes: Sequence[Node], weights: Sequence[float]) -> Node:
    """Dividing last keeps the average of equal tensors equal to them."""
    largest = max(map(abs, weights))
    terms = [
        node
        if weight == largest
        else arithmetic.elementwise("multiply", [node], as_arguments(weight / largest, 1))
        for node, weight in zip(nodes, weights)
        if weight
    ]
    total = reduce(partial(arithmetic.binary, "add"), terms)
    mean = arithmetic.elementwise("divide", [total], as_arguments(sum(weights) / largest, 1))
    return casting.cast(name, mean, nodes[0].dtype)


def averaged(models: Sequence[Model], weights: Sequence[float]) -> Model:
    """The mean, with the first model's metadata, config and other files."""
    for model, label in zip(models, labels_of(models)):
        _refuse_adapter(model, label)
    result, unequal = combine(models, partial(_mean, weights=weights))
    text = f"{quote_list(unequal)} differ, but are not floats, so the first checkpoint's are kept"
    return result.with_notes(noted("average-keeps-first", text, unequal)) if unequal else result
