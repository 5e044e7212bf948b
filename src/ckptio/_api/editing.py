"""The models that a user's own tensors and functions make, for `Checkpoint` to wrap."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ckptio._api.tensor import Tensor, as_tensor
from ckptio._api.weight import Weight
from ckptio._core.collector import collector_paused
from ckptio._core.json import strict
from ckptio._core.layer_order import LayerOrder
from ckptio._core.limits import DEFAULT_LIMITS
from ckptio._core.nodes import Node, first_names
from ckptio._core.notes import warn_of
from ckptio._edits import naming, replacing
from ckptio._repo.config import Config
from ckptio._repo.model import Model
from ckptio._repo.prepare import stores_of

T = TypeVar("T")
Json = Mapping[str, Any]


def _check_names(names: Iterable[object]) -> None:
    if not all(isinstance(name, str) for name in names):
        raise TypeError("the names of tensors must be strings")


def in_file_order(tensors: Mapping[str, T], *orders: LayerOrder) -> Mapping[str, T]:
    """What a loop over a checkpoint collected, in the order of that checkpoint's files."""
    given = [each._order for each in tensors.values() if isinstance(each, Tensor)]
    for order in dict.fromkeys([*orders, *given]):
        if order is not None and order.differs:
            origins = {n: t._name for n, t in tensors.items() if isinstance(t, Tensor) and t._order is order}
            tensors = order.restored(tensors, origins)
    return tensors


def _model_from(tensors: Mapping[str, Any]) -> Model:
    _check_names(tensors)
    with collector_paused():
        given = [as_tensor(value, name) for name, value in tensors.items()]
        nodes = {name: tensor._node for name, tensor in zip(tensors, given)}
    others = (tensor._limits for tensor in given if tensor._limits is not DEFAULT_LIMITS)
    limits = next((each for each in others if each != DEFAULT_LIMITS), DEFAULT_LIMITS)
    untouched = {tensor._node: tensor._codes for tensor in given if tensor._codes}
    return Model(nodes, limits, stores_of(list(nodes.values())), untouched=untouched)


def warning_of_doubts(result: Model, *sources: Model) -> Model:
    """An edit's result. Its new doubts warn now, and stop whatever writes it or loads it into a module."""
    known = {note for source in sources for note in source.notes}
    warn_of(note for note in result.notes if note.level == "doubt" and note not in known)
    return result


def built(tensors: Mapping[str, Any], metadata: Json | None, config: Json | None) -> Model:
    model = _model_from(in_file_order(tensors))
    model = model if metadata is None else model.with_metadata(strict(metadata))
    given = Config() if config is None else Config().replaced(strict(config, is_config=True))
    return replacing.without_false_scheme(model.with_config(given))


def replaced(
    model: Model,
    values: object,
    tensors: Mapping[str, Any] | None,
    metadata: Json | None,
    config: Json | None,
) -> Model:
    """A `Weight` that came from these `values` is the model's own, and keeps its codes."""
    model = model.for_user()
    if metadata is not None:
        model = model.with_metadata(strict(metadata))
    if tensors is not None:
        _check_names(tensors)
        own = {n: t._name if type(t) is Weight and t._values is values else None for n, t in tensors.items()}
        new = _model_from({name: tensors[name] for name, old in own.items() if old is None})
        model = replacing.with_tensors_of(model, new.with_scales_found(), own)
    if config is not None:
        model = model.with_config(model.config.replaced(strict(config, is_config=True)))
        return model if model.as_stored else replacing.without_false_scheme(model)
    return model if tensors is None else model.with_scales_found()


def mapped(
    model: Model,
    tensors: Mapping[str, Tensor],
    function: Callable[[Tensor], Any],
    globs: Sequence[str],
    exclude: str | Iterable[str],
) -> Model:
    """`tensors` are the model's, as the function is to get them."""
    if not callable(function):
        raise TypeError(f"map takes a function of a tensor first, not a {type(function).__name__}")
    names = model.values.names
    chosen = naming.weights_matching(model, globs) if globs else set(names)
    chosen -= naming.weights_matching(model, exclude)
    given = {name: tensors[name] for name in names if name in chosen}
    tied = first_names({name: model.values.codes(name) for name in given})
    results = {name: function(tensor) for name, tensor in given.items() if name not in tied}
    changed = {name: result for name, result in results.items() if result is not given[name]}
    new = _model_from(changed)
    nodes = new.stored | {name: new.stored[first] for name, first in tied.items() if first in changed}
    edited = replacing.with_weights(model, {name: nodes.get(name, name) for name in names})
    return edited.drawing_on(new).with_scales_found()


def combined(function: Callable[..., Tensor], models: list[Model]) -> Model:
    from ckptio._edits.combine import computed

    def compute(name: str, nodes: Iterable[Node]) -> Node:
        return function(*(Tensor(node, name, models[0].limits) for node in nodes))._node

    return warning_of_doubts(computed(models, compute), *models)
