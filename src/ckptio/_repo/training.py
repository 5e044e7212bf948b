"""The names that trainers give their own state, in a checkpoint beside the model."""

import re

OPTIMIZER = re.compile(r"(\w+_)?optim(i[sz]er)?s?(_?\d+|_[a-zA-Z]|_state\w*)?")
_OTHER_STATE = re.compile(
    r"(\w+_)?(opt|sched(uler)?s?|scaler|rng|random|seed|sampler|dataloader|dataset|data_loader|callbacks?|loops"
    r"|loss(es)?|criterion|metrics?|history|stats|epochs?|steps?|iter(ation)?s?|lr|amp|args|cfg|config|hparams"
    r"|hyper_parameters|meta|acc|swa|ema|timestamp|trainer|train|extra|client|param_groups)"
    r"(_?\d+|_(state|states|state_dict|scaler|history|hub))?|best_\w+|\w*[Pp]recision\w*|message_hub",
    re.IGNORECASE,
)


def is_training_state(key: str) -> bool:
    """Whether a model does without what is under this one level of a name."""
    return bool(OPTIMIZER.fullmatch(key) or _OTHER_STATE.fullmatch(key))
