"""Training state in other frameworks' checkpoints, where no one prefix parts it from the model."""

import re
from collections.abc import Mapping

from ckptio._core.nodes import Node

_LEVEL = r"(?:^|[/\\.])"
_STATE = re.compile(
    # An optimizer also refers to the weights that it trains, and they may be saved under that name.
    rf"{_LEVEL}(\w+_)?(optimizer|optimizer_weights|opt_state|param_states)(_\d+)?[/\\.]"
    r"(?!_trainable_variables|target\.)"
    r"|/\.OPTIMIZER_SLOT/"
    # A layer may be called "metrics" too, but its variables have names.
    r"|(^|keras_api/|[/\\]_)(metrics|compile_metrics|loss_tracker)[/\\].*(vars/\d+|VARIABLE_VALUE)$"
)
_COUNTER = re.compile(
    rf"{_LEVEL}(global_step|step|epoch|save_counter|beta\d_power)(_\d+)?(/\.ATTRIBUTES/VARIABLE_VALUE)?$"
)
_OPTIMIZER_OF_SLOT = re.compile(r"\w*(ada(m|grad|delta|factor)|ftrl|momentum|rmsprop|lamb(?!da))\w*", re.I)


def _is_slot(name: str, nodes: Mapping[str, Node]) -> bool:
    """Whether TensorFlow 1 named it below a weight, perhaps inside a scope of the optimizer's."""
    weight, _, last = name.rpartition("/")
    if _OPTIMIZER_OF_SLOT.fullmatch(last):
        return any(weight.split("/", scopes)[-1] in nodes for scopes in range(4))
    return weight in nodes and nodes[weight].shape == nodes[name].shape


def optimizer_state(nodes: Mapping[str, Node]) -> list[str]:
    """The names of the optimizers' slots and of the metrics."""
    return [name for name in nodes if _STATE.search(name) or _is_slot(name, nodes)]


def counters(nodes: Mapping[str, Node]) -> list[str]:
    return [name for name, node in nodes.items() if node.count == 1 and _COUNTER.search(name)]
