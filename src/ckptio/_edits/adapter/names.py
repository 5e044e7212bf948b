"""From an adapter's names, which are paths in the loaded model, to those in the base's files."""

import re
from collections.abc import Iterable, Mapping

from ckptio._core.errors import PlanError, quote
from ckptio._core.nodes import Node

_PREFIX = "base_model.model."
_ROLE = re.compile(
    r"(?P<module>.+?)\.(?P<role>lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|(token_adapter\.)?(base_layer\.(weight|bias)|trainable_tokens_delta))(?P<old>\.weight)?"
)
# transformers adds, drops and reorders these as it loads a model.
_LOOSE_WORDS = ("model", "transformer", "language_model", "vision_model")
_SYNONYMS = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "embed_out": "lm_head",
}


def by_module(tensors: Mapping[str, Node]) -> dict[str, dict[str, Node]]:
    """Each module's tensors, by their role. A tensor that was saved whole has its last word for one."""
    modules: dict[str, dict[str, Node]] = {}
    for name, node in tensors.items():
        path = name.removeprefix(_PREFIX)
        match = _ROLE.fullmatch(path)
        module, role = (match["module"], match["role"]) if match else path.rpartition(".")[::2]
        modules.setdefault(module, {})[role.removeprefix("token_adapter.")] = node
    return modules


def _key(name: str) -> str:
    return ".".join(_SYNONYMS.get(word, word) for word in name.split(".") if word not in _LOOSE_WORDS)


class BaseNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._loose: dict[str, list[str]] = {}
        for name in self._exact:
            self._loose.setdefault(_key(name), []).append(name)

    def find(self, path: str) -> str | None:
        if path in self._exact:
            return path
        # A base that was saved without its head lacks the first word, such as `bert.`.
        found = self._loose.get(_key(path)) or [
            name for name in [path.partition(".")[2]] if name in self._exact
        ]
        if len(found) > 1:
            raise PlanError(f"{quote(path)} could be the base's {' or '.join(map(quote, sorted(found)))}")
        return found[0] if found else None
