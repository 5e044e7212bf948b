"""What transformers calls a model's tensors once it has loaded them."""

from collections.abc import Callable
from functools import cache

from ckptio._quant.scheme import nested_configs
from ckptio._repo.architectures import architecture_of, layouts
from ckptio._repo.config import Json


def model_types(config: Json) -> list[str]:
    """That of the whole model first, and then those of the models inside it."""
    stated = (part.get("model_type") for part in nested_configs(config))
    return [kind for kind in stated if isinstance(kind, str)]


class Naming:
    """What transformers calls the tensors of a model with this config. Of an unknown one, it changes none."""

    def __init__(self, config: Json) -> None:
        self.table = architecture_of(config, needs_head=True, takes_any_class=True)
        self.types = model_types(config)
        self.in_memory: Callable[[str], str] = str if self.table is None else cache(self.table.in_memory)

    def key(self, name: str) -> str:
        """It is the same for all the names of one tensor."""
        return name if self.table is None else self.table.stripped(self.in_memory(name))

    def has_inputs_first(self, module: str) -> bool | None:
        """Whether this linear layer is one of GPT-2's kind. None for an unknown model."""
        words = [word for kind in self.types for word in layouts().conv1d.get(kind, ())]
        return module.rpartition(".")[2] in words if words or self.table is not None else None
