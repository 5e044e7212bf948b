"""`--subtree auto`: finding the model in a training checkpoint."""

import re
from collections.abc import Collection, Mapping, Set
from itertools import chain

from ckptio._core.errors import quote, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._core.sizes import counted
from ckptio._edits import naming, slots
from ckptio._repo.model import Model
from ckptio._repo.training import INNER_WRAPPER, OPTIMIZER, is_training_state, unwrapped, wrapper_of

# In order of preference. The first ones are never the name of a layer.
_ALWAYS_CONTAINERS = ("state_dict", "model_state_dict", "model_state")
_CONTAINERS = (
    *_ALWAYS_CONTAINERS,
    "model",
    "module",
    "net",
    "network",
    "weights",
    "params",
    "ema",
    "model_ema",
    "params_ema",
    "state_dict_ema",
    "ema_state_dict",
)
# Composer and the usual wrappers for distributed checkpoints put a container and the optimizer under these.
_OUTER = ("state", "app", "app_state", "train_state", "training_state", "checkpoint")
_FLAX_CONTAINER = "params"
_HEAD = re.compile(r"\w*head|score|classifier|proj_out|output|final_logits_bias")


def _container(names: Collection[str], tops: set[str], nested: Set[str], in_training: bool) -> str | None:
    for outer in filter(tops.__contains__, _OUTER):
        inner = {name.split(".")[1] for name in names if name.startswith(f"{outer}.")}
        is_nested = outer in nested or in_training or any(map(OPTIMIZER.fullmatch, inner))
        if is_nested and (key := next((key for key in _CONTAINERS if key in inner), None)):
            return f"{outer}.{key}"
    # In a flat state dict, "model." is only the start of a name.
    candidates = tops if in_training else tops & {*_ALWAYS_CONTAINERS, *nested}
    is_alone = len(tops) == 1 and tops <= nested and all("." in name for name in names)
    return next((key for key in _CONTAINERS if key in candidates), min(tops) if is_alone else None)


def _beside(names: Collection[str], container: str) -> dict[str, list[str]]:
    """The other tensors' names, by the key that they are under."""
    outer = container.rpartition(".")[0]
    groups: dict[str, list[str]] = {}
    for name in names:
        if not name.startswith(f"{container}."):
            depth = 2 if outer and name.startswith(f"{outer}.") else 1
            groups.setdefault(".".join(name.split(".")[:depth]), []).append(name)
    return groups


def _is_dispensable(key: str, names: list[str], nodes: Mapping[str, Node], model: Set[str]) -> bool:
    """Whether these tensors are training state, or the `model`'s again, as an average or a teacher is."""
    if is_training_state(key.rpartition(".")[2]):
        return True
    if names == [key]:  # a counter, a score or a generator's state
        is_learnt = any(word in key for word in ("scale", "temperature", "bias"))
        return nodes[key].dtype.kind != "float" or (nodes[key].count == 1 and not is_learnt)
    return all(unwrapped(name.removeprefix(f"{key}.")) in model for name in names)


def is_foreign(model: Model) -> bool:
    return bool(model.source and next(iter(model.source.weights.values())).foreign_format)


def _without_slots(model: Model) -> Model:
    """Another framework's model. Its names stay whole, as they may be a translation's input."""
    dropped = {*slots.optimizer_state(model.stored, model.skipped), *slots.counters(model.stored)}
    if dropped.issuperset(model.stored):
        text = "subtree auto finds only an optimizer's state, and keeps all"
        return model.with_notes(noted("subtree-unsure", text))
    picked = naming.selected(model, exclude=dropped) if dropped else model
    count, names = counted(len(dropped), "tensor"), sorted(dropped)
    done = [f"left out {count} of training state ({quote_list(names, 3)})"] if dropped else []
    if all(name.startswith(f"{_FLAX_CONTAINER}.") for name in picked.stored):
        picked = naming.under(picked, _FLAX_CONTAINER)
        done.insert(0, f"chose {quote(_FLAX_CONTAINER)}")
    return (
        picked.with_notes(noted("subtree-chosen", f"subtree auto {' and '.join(done)}", names))
        if done
        else model
    )


def pick_model(model: Model) -> Model:
    """The model in a training checkpoint, with a note of what was done and a doubt about what was dropped."""
    if model.stored and is_foreign(model):
        return _without_slots(model)
    names, stored, notes = model.stored, model.components[""].stored, list[Note]()
    nested = stored.contents.containers if stored else frozenset()
    tops = {name.partition(".")[0] for name in names if "." in name}
    in_training = any(map(OPTIMIZER.fullmatch, tops))
    container = _container(names, tops, nested, in_training)
    others = _beside(names, container) if container else {}
    picked, path = model, []
    if in_training and container is None and nested and all(map(is_training_state, nested)):
        # The model's own names are at the top, beside the trainer's containers.
        others = {key: below for key, below in _beside(names, "").items() if key in nested}
        picked = naming.selected(model, exclude=chain.from_iterable(others.values()))
    if in_training and container is None and (picked is model or not picked.stored):
        text = f"subtree auto cannot tell which of {quote_list(sorted(tops))} is the model, and keeps all"
        return model.with_notes(noted("subtree-unsure", text, sorted(tops)))
    if container:
        picked, path = naming.under(model, container), [container]
        own = set(map(unwrapped, picked.stored))
        unknown = sorted(key for key, below in others.items() if not _is_dispensable(key, below, names, own))
        # Then the container is only the model's trunk, and its name is part of the model's names.
        is_flat = container not in {*nested, *_ALWAYS_CONTAINERS} and "." not in container
        if unknown and (is_flat or (container == "model" and all(map(_HEAD.fullmatch, unknown)))):
            others = {key: below for key, below in others.items() if key not in unknown}
            picked, path = naming.selected(model, exclude=chain.from_iterable(others.values())), []
        elif unknown:
            text = f"subtree auto left out {quote_list(unknown)}, which the model may need"
            remedy = f"if it does not, give --subtree {container}"
            notes.append(noted("subtree-unsure", text, unknown, remedy))
    while wrapper := wrapper_of(picked.stored):
        picked = naming.under(picked, wrapper)
        path.append(wrapper)
    done = [f"chose {quote('.'.join(path))}"] if path else []
    if others:
        count = counted(len(names) - len(picked.stored), "tensor")
        done.append(f"left out {count} of {quote_list(sorted(others))}")
    if any(map(INNER_WRAPPER.search, picked.stored)):
        picked = naming.renamed(picked, lambda name: INNER_WRAPPER.sub("", name))
        done.append("removed wrappers from inside the names")
    notes += [noted("subtree-chosen", f"subtree auto {' and '.join(done)}")] if done else []
    return picked.with_notes(*notes)


def subtree(model: Model, prefix: str) -> Model:
    """The module called `prefix`. "auto" finds the model, unless a module has that very name."""
    is_auto = prefix == "auto" and not any(name.startswith("auto.") for name in model.stored)
    return pick_model(model) if is_auto else naming.under(model, prefix)
