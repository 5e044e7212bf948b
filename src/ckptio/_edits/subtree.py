"""`--subtree auto`: finding the model in a training checkpoint."""

import re

from ckptio._checkpoint.checkpoint import Checkpoint, state_of
from ckptio._model.errors import quote, quote_list
from ckptio._model.sizes import counted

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
)
_OPTIMIZER = re.compile(r"(\w+_)?optim(i[sz]er)?s?(_?\d+|_[a-zA-Z]|_state\w*)?")
_WRAPPERS = ("module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_INNER_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(_WRAPPERS[1:])})\.")


def wrapper_of(checkpoint: Checkpoint) -> str | None:
    tops = {name.partition(".")[0] if "." in name else "" for name in checkpoint}
    return top if len(tops) == 1 and (top := tops.pop()) in _WRAPPERS else None


def _container(checkpoint: Checkpoint, tops: set[str], in_training: bool) -> str | None:
    model = state_of(checkpoint).models.get("")
    # In a flat state dict, "model." is only the start of a name.
    nested = tops if in_training else tops & {*_ALWAYS_CONTAINERS, *(model.containers if model else ())}
    if "state" in nested and any(name.startswith("state.model.") for name in checkpoint):  # Composer's
        return "state.model"
    return next((key for key in _CONTAINERS if key in nested), None)


def pick_model(checkpoint: Checkpoint) -> tuple[Checkpoint, str | None]:
    """The model in a training checkpoint, and a sentence on what was done, if anything."""
    tops = {name.partition(".")[0] for name in checkpoint if "." in name}
    in_training = any(map(_OPTIMIZER.fullmatch, tops))
    container = _container(checkpoint, tops, in_training)
    if in_training and container is None:
        return (
            checkpoint,
            f"subtree auto cannot tell which of {quote_list(sorted(tops))} is the model, and keeps all",
        )
    path = [container] if container else []
    picked = checkpoint.subtree(path[0]) if path else checkpoint
    while wrapper := wrapper_of(picked):
        picked = picked.subtree(wrapper)
        path.append(wrapper)
    done = [f"chose {quote('.'.join(path))}"] if path else []
    if len(picked) < len(checkpoint):
        others = {name.partition(".")[0] for name in checkpoint if not name.startswith(f"{container}.")}
        done.append(
            f"left out {counted(len(checkpoint) - len(picked), 'tensor')} of {quote_list(sorted(others))}"
        )
    if any(map(_INNER_WRAPPER.search, picked)):
        picked = picked.rename(lambda name: _INNER_WRAPPER.sub("", name))
        done.append("removed wrappers from inside the names")
    return picked, f"subtree auto {' and '.join(done)}" if done else None
