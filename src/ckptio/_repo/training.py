"""The names that trainers give their own state, in a checkpoint beside the model."""

import re
from collections.abc import Iterable

WRAPPERS = ("module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# TRL holds the model in this attribute, beside a value head.
HOLDER = "pretrained_model"
INNER_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS[1:])})\.|^{HOLDER}\.")
NOT_LEARNT = re.compile(
    r"(^|\.)(\w*inv_freq|position_ids|masked_bias|num_batches_tracked|(attn|attention)\.bias)$"
)
"""Older transformers saved these buffers, and every loader makes them anew."""
OPTIMIZER = re.compile(r"(\w+_)?optim(i[sz]er)?s?(_?\d+|_[a-zA-Z]|_state\w*)?")
OPTIMIZER_KEY = f"{OPTIMIZER.pattern}|opt_state"
"""With Optax's."""
_OTHER_STATE = re.compile(
    r"(\w+_)?(opt|sched(uler)?s?|scaler|rng|random|seed|sampler|dataloader|dataset|data_loader|callbacks?|loops"
    r"|loss(es)?|criterion|metrics?|history|stats|epochs?|steps?|iter(ation)?s?|lr|amp|args|cfg|config|hparams"
    r"|hyper_parameters|meta|acc|swa|ema|timestamp|trainer|train|extra|client|param_groups)"
    r"(_?\d+|_(state|states|state_dict|scaler|history|hub))?|best_\w+|\w*[Pp]recision\w*|message_hub",
    re.IGNORECASE,
)


def unwrapped(name: str) -> str:
    """The name without the words that wrappers such as DDP and `torch.compile` add."""
    return INNER_WRAPPER.sub("", name).removeprefix("module.")


def is_training_state(key: str) -> bool:
    """Whether a model does without what is under this one level of a name."""
    return bool(OPTIMIZER.fullmatch(key) or _OTHER_STATE.fullmatch(key))


def wrapper_of(names: Iterable[str]) -> str | None:
    """The name of the wrapper that starts every one of the names, if there is one."""
    tops = {name.partition(".")[0] if "." in name else "" for name in names}
    return top if len(tops) == 1 and (top := tops.pop()) in (*WRAPPERS, HOLDER) else None
