"""The weighted mean of several models."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce

from ckptio._core.errors import ArgumentError, PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._edits.dequantize import refuse_quantized
from ckptio._edits.likeness import differences
from ckptio._ops import arithmetic, casting
from ckptio._ops.table import as_arguments
from ckptio._repo.model import Model

# The factors of a low-rank update, as PEFT, diffusers, kohya, LyCORIS and MLX name them.
_FACTOR = re.compile(
    r"(?<![a-z])(lora[._](embedding_|linear_layer.)?(a|b|up|down)|(hada|lokr)_w[12])(?![a-z])", re.IGNORECASE
)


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
    in_factors = sum(node.count for name, node in model.stored.items() if _FACTOR.search(name))
    is_mostly_factors = 2 * in_factors > sum(node.count for node in model.stored.values())
    if is_mostly_factors or "peft_type" in (model.config.readable or ()):
        raise PlanError(
            f"{label} is an adapter, and the mean of adapters' factors does not give the mean of their "
            "updates: merge each into its base with --adapter, and average those models"
        )


def _doubts(models: Sequence[Model], labels: Sequence[str]) -> Iterator[Note]:
    first = models[0]
    if factors := list(filter(_FACTOR.search, first.stored)):
        text = f"{quote_list(factors, 2)} are an adapter's factors, whose mean is not that of the updates"
        yield noted("factors-averaged", text, factors)
    for model, label in zip(models[1:], labels[1:]):
        if found := list(differences(first, model)):
            text = f"compared with the first model, {label} has {', and '.join(found)}"
            yield noted("unlike-models", text, [label])


def _check_alike(first: Model, other: Model, label: str) -> None:
    _refuse_adapter(other, label)
    refuse_quantized(other, label, "average its values")
    if other.skipped and other is not first:
        raise PlanError(f"{label} has tensors that cannot be read: {quote_list(list(other.skipped))}")
    for how, names in (
        ("lacks", first.stored.keys() - other.stored),
        ("adds", other.stored.keys() - first.stored),
    ):
        if names:
            raise PlanError(f"{label} {how} {quote_list(sorted(names))}, and names must agree to average")
    for name, node in other.stored.items():
        wanted = first.stored[name]
        if node.shape != wanted.shape or _is_averaged(node) != _is_averaged(wanted):
            raise PlanError(
                f"tensor {quote(name)} is {node.dtype} {list(node.shape)} in {label}, and {wanted.dtype} "
                f"{list(wanted.shape)} in the first"
            )


def _is_averaged(node: Node) -> bool:
    return node.dtype.kind in ("float", "complex")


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
    first = models[0]
    labels = [model.url or f"checkpoint {number}" for number, model in enumerate(models, 1)]
    for model, label in zip(models, labels):
        _check_alike(first, model, label)
    nodes = {
        name: _mean(name, [model.stored[name] for model in models], weights) if _is_averaged(node) else node
        for name, node in first.stored.items()
    }
    result = first.with_tensors(nodes).drawing_on(*models[1:]).with_notes(*_doubts(models, labels))
    # These are counters and indices, which are small, so it is cheap to compare them now.
    others = [name for name, node in nodes.items() if not _is_averaged(node)]
    digests = [each.with_tensors({n: each.stored[n] for n in others}).digests() for each in models if others]
    if differing := [name for name in others if any(each[name] != digests[0][name] for each in digests)]:
        note = f"{quote_list(differing)} differ, but are not floats, so the first checkpoint's are kept"
        return result.with_notes(noted("average-keeps-first", note, differing))
    return result
