"""Computing one model from several, tensor by tensor: for arithmetic on checkpoints, and for averages."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._edits.dequantize import dense, refuse_quantized
from ckptio._edits.likeness import differences
from ckptio._repo.model import Model

Function = Callable[[str, Sequence[Node]], Node]
"""From a tensor's name and its node in each model, to that of the result."""
FACTOR = re.compile(
    r"(?<![a-z])(lora[._](embedding_|linear_layer.)?(a|b|up|down)|(hada|lokr)_w[12])(?![a-z])", re.IGNORECASE
)
"""The factors of a low-rank update, as PEFT, diffusers, kohya, LyCORIS and MLX name them."""


def labels_of(models: Sequence[Model]) -> list[str]:
    urls = [model.url for model in models]
    return [url if url and urls.count(url) == 1 else f"checkpoint {at}" for at, url in enumerate(urls, 1)]


def _is_computed(node: Node) -> bool:
    return node.dtype.kind in ("float", "complex")


def _check_alike(first: Model, other: Model, label: str) -> None:
    if other.skipped:
        raise PlanError(f"{label} has tensors that cannot be read: {quote_list(list(other.skipped))}")
    ours, theirs = first.stored, other.stored
    for how, names in (("lacks", ours.keys() - theirs), ("adds", theirs.keys() - ours)):
        if names:
            raise PlanError(f"{label} {how} {quote_list(sorted(names))}, and the names must agree")
    for name, node in theirs.items():
        wanted = ours[name]
        if node.shape != wanted.shape or _is_computed(node) != _is_computed(wanted):
            raise PlanError(
                f"tensor {quote(name)} is {node.dtype} {list(node.shape)} in {label}, and {wanted.dtype} "
                f"{list(wanted.shape)} in the first"
            )


def _doubts(models: Sequence[Model], labels: Sequence[str]) -> Iterator[Note]:
    first = models[0]
    if len(models) > 1 and (factors := list(filter(FACTOR.search, first.stored))):
        text = f"{quote_list(factors, 2)} are an adapter's factors, whose sum is not that of the updates"
        yield noted("factors-averaged", text, factors)
    for model, label in zip(models[1:], labels[1:]):
        if found := list(differences(first, model)):
            text = f"compared with the first model, {label} has {', and '.join(found)}"
            yield noted("unlike-models", text, [label])


def _unequal(models: Sequence[Model]) -> list[str]:
    """The tensors that are not floats, and differ. They are counters and indices, so this reads little."""
    others = {name: node for name, node in models[0].stored.items() if not _is_computed(node)}
    names = [name for name, node in others.items() if any(each.stored[name] != node for each in models)]
    digests = [each.with_tensors({n: each.stored[n] for n in names}).digests() for each in models if names]
    return [name for name in names if any(each[name] != digests[0][name] for each in digests)]


def combine(models: Sequence[Model], function: Function) -> tuple[Model, list[str]]:
    """The first model, with the `function` of all the models' values for each of its float tensors.

    Its other tensors pass through. The names of those that are not equal in all the models come second.
    """
    labels, models = labels_of(models), list(map(dense, models))
    first = models[0]
    for model, label in zip(models, labels):
        if model.as_stored:
            refuse_quantized(model, label, "compute with its values, or leave out `.stored`")
        if model is not first:
            _check_alike(first, model, label)
    nodes = {
        name: function(name, [model.stored[name] for model in models]) if _is_computed(node) else node
        for name, node in first.stored.items()
    }
    result = first.with_tensors(nodes).drawing_on(*models[1:]).with_notes(*_doubts(models, labels))
    return result, _unequal(models)


def computed(models: Sequence[Model], function: Function) -> Model:
    """The result of arithmetic, in whatever types that gives."""
    result, unequal = combine(models, function)
    if unequal:
        raise PlanError(
            f"{quote_list(unequal)} differ, and only floats are computed: leave them out with "
            "select(exclude=…), or give both checkpoints the same with replace"
        )
    return replace(result, dtype=None)
