"""`--subtree auto`: finding the model in a training checkpoint."""

import re
from collections.abc import Mapping, Set
from itertools import chain

from ckptio._checkpoint.checkpoint import Checkpoint, state_of
from ckptio._model.doubts import Doubt
from ckptio._model.errors import quote, quote_list
from ckptio._model.nodes import Node
from ckptio._model.sizes import counted
from ckptio._repo.training import OPTIMIZER, is_training_state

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
_HEAD = re.compile(r"\w*head|score|classifier|proj_out|output|final_logits_bias")
_WRAPPERS = ("module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_INNER_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(_WRAPPERS[1:])})\.")


def wrapper_of(checkpoint: Checkpoint) -> str | None:
    tops = {name.partition(".")[0] if "." in name else "" for name in checkpoint}
    return top if len(tops) == 1 and (top := tops.pop()) in _WRAPPERS else None


def _container(checkpoint: Checkpoint, tops: set[str], nested: Set[str], in_training: bool) -> str | None:
    for outer in filter(tops.__contains__, _OUTER):
        inner = {name.split(".")[1] for name in checkpoint if name.startswith(f"{outer}.")}
        is_nested = outer in nested or in_training or any(map(OPTIMIZER.fullmatch, inner))
        if is_nested and (key := next((key for key in _CONTAINERS if key in inner), None)):
            return f"{outer}.{key}"
    # In a flat state dict, "model." is only the start of a name.
    candidates = tops if in_training else tops & {*_ALWAYS_CONTAINERS, *nested}
    is_alone = len(tops) == 1 and tops <= nested and all("." in name for name in checkpoint)
    return next((key for key in _CONTAINERS if key in candidates), min(tops) if is_alone else None)


def _beside(checkpoint: Checkpoint, container: str) -> dict[str, list[str]]:
    """The other tensors' names, by the key that they are under."""
    outer = container.rpartition(".")[0]
    groups: dict[str, list[str]] = {}
    for name in checkpoint:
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
    return all(_unwrapped(name.removeprefix(f"{key}.")) in model for name in names)


def _unwrapped(name: str) -> str:
    return _INNER_WRAPPER.sub("", name).removeprefix("module.")


def pick_model(checkpoint: Checkpoint, notes: list[str]) -> Checkpoint:
    """The model in a training checkpoint. `notes` gets what was done, and a doubt about what was dropped."""
    state = state_of(checkpoint)
    nested = state.models[""].containers if "" in state.models else frozenset()
    tops = {name.partition(".")[0] for name in checkpoint if "." in name}
    in_training = any(map(OPTIMIZER.fullmatch, tops))
    container = _container(checkpoint, tops, nested, in_training)
    others = _beside(checkpoint, container) if container else {}
    picked, path = checkpoint, []
    if in_training and container is None and nested and all(map(is_training_state, nested)):
        # The model's own names are at the top, beside the trainer's containers.
        others = {key: names for key, names in _beside(checkpoint, "").items() if key in nested}
        picked = checkpoint.select(exclude=chain.from_iterable(others.values())) or checkpoint
    if in_training and container is None and picked is checkpoint:
        listed = quote_list(sorted(tops))
        notes.append(Doubt(f"subtree auto cannot tell which of {listed} is the model, and keeps all"))
        return checkpoint
    if container:
        picked, path = checkpoint.subtree(container), [container]
        own = set(map(_unwrapped, picked))
        unknown = [key for key, names in others.items() if not _is_dispensable(key, names, state.nodes, own)]
        # Then the container is only the model's trunk, and its name is part of the model's names.
        is_flat = container not in {*nested, *_ALWAYS_CONTAINERS} and "." not in container
        if unknown and (is_flat or (container == "model" and all(map(_HEAD.fullmatch, unknown)))):
            others = {key: names for key, names in others.items() if key not in unknown}
            picked, path = checkpoint.select(exclude=chain.from_iterable(others.values())), []
        elif unknown:
            notes.append(
                Doubt(
                    f"subtree auto left out {quote_list(sorted(unknown))}, which the model may need: if it "
                    f"does not, give --subtree {container}"
                )
            )
    while wrapper := wrapper_of(picked):
        picked = picked.subtree(wrapper)
        path.append(wrapper)
    done = [f"chose {quote('.'.join(path))}"] if path else []
    if others:
        done.append(
            f"left out {counted(len(checkpoint) - len(picked), 'tensor')} of {quote_list(sorted(others))}"
        )
    if any(map(_INNER_WRAPPER.search, picked)):
        picked = picked.rename(lambda name: _INNER_WRAPPER.sub("", name))
        done.append("removed wrappers from inside the names")
    notes += [f"subtree auto {' and '.join(done)}"] if done else []
    return picked
