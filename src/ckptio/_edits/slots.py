"""Training state in other frameworks' checkpoints, where no one prefix parts it from the model.

Dropping a weight is worse than keeping a slot, so a name that a layer could have too is never enough.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from ckptio._core.nodes import Node

_LEVEL, _VALUE = r"(?:^|[/\\.])", r"/\.ATTRIBUTES/VARIABLE_VALUE"
_WEIGHTS = re.compile(r"(^|\.)(params|target|batch_stats)\..*", re.S)
_STATE = re.compile(
    rf"{_LEVEL}(optimizer(_weights|_\d+)?[/\\]|(\w+_)?opt_state\.|optimizer\.state\.|param_states\.)"
    r"|/\.OPTIMIZER_SLOT/"
    # A layer may be called "metrics" too, but its variables have names.
    r"|(^|keras_api/|[/\\]_)(metrics|compile_metrics|loss_tracker)[/\\].*(vars/\d+|VARIABLE_VALUE)$"
    # TensorFlow 1 names a slot after its optimizer's class, below its weight.
    r"|/\w*(Ada(m|grad|delta|factor)|Nadam|Ftrl|Momentum|RMSProp|LAMB|adam_[mv])\w*$"
    rf"|{_LEVEL}beta\d_power(_\d+)?({_VALUE})?$"
)
# An optimizer of any name counts its updates: in TensorFlow 2, in Keras, and in Optax.
_UPDATES = re.compile(
    rf"(?P<tracked>.+/)(_iterations|iter){_VALUE}|(?P<keras>(.*/)?\w*opt\w*/vars/)0"
    r"|(?P<optax>(.+\.)?\d+\.)count"
)
_LEARNING_RATES = [
    f"{name}/.ATTRIBUTES/VARIABLE_VALUE" for name in ("learning_rate", "_learning_rate", "decay")
]
_OF_OPTAX = ("count", "mu.", "nu.", "v.", "v_row.", "v_col.")
_COUNTER = re.compile(rf"{_LEVEL}(global_step|step|epoch|save_counter)(_\d+)?({_VALUE})?$")


def _is_count(node: Node) -> bool:
    return node.count == 1 and node.dtype.kind != "float"


def _before_weights(name: str) -> str:
    """The part of a name that can say that it is no weight's."""
    if ".OPTIMIZER_SLOT" in name:
        return name
    # An optimizer refers to the weights that it trains, and TensorFlow may save them by that path.
    return "" if "/_trainable_variables/" in name else _WEIGHTS.sub(".", name)


def _optimizers(nodes: Mapping[str, Node]) -> Iterator[str]:
    """What the names of each optimizer's tensors start with."""
    for name, node in nodes.items():
        if _is_count(node) and (match := _UPDATES.fullmatch(_before_weights(name))):
            if match["optax"]:
                yield from (match["optax"] + each for each in _OF_OPTAX)
            elif match["keras"] or any(match["tracked"] + each in nodes for each in _LEARNING_RATES):
                yield match["keras"] or match["tracked"]


def optimizer_state(nodes: Mapping[str, Node], skipped: Iterable[str] = ()) -> list[str]:
    """The names of the optimizers' slots and of the metrics."""
    starts = tuple(_optimizers(nodes))
    told = ((name, _before_weights(name)) for name in (*nodes, *skipped))
    return [name for name, part in told if part.startswith(starts) or _STATE.search(part)]


def counters(nodes: Mapping[str, Node]) -> list[str]:
    return [
        name for name, node in nodes.items() if _is_count(node) and _COUNTER.search(_before_weights(name))
    ]
