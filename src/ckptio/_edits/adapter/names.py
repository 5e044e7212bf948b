"""From an adapter's names, which are paths in the loaded model, to those in the base's files."""

from collections.abc import Callable, Iterable
from functools import cache

from ckptio._core.errors import PlanError, quote
from ckptio._quant.scheme import nested_configs
from ckptio._repo.architectures import architecture_of, layouts
from ckptio._repo.config import Json

# A run may have loaded the base as another class, or as its own code, which nests it otherwise.
_LOOSE_WORDS = ("model", "transformer", "language_model", "vision_model")


class Naming:
    """What transformers calls the tensors of a model with this config. Of an unknown one, it changes none."""

    def __init__(self, config: Json) -> None:
        self.table = architecture_of(config, needs_head=True, takes_any_class=True)
        self.types = {str(each.get("model_type")) for each in nested_configs(config)}
        self.in_memory: Callable[[str], str] = str if self.table is None else cache(self.table.in_memory)

    def key(self, name: str) -> str:
        """It is the same for all the names of one tensor."""
        return name if self.table is None else self.table.stripped(self.in_memory(name))

    def has_inputs_first(self, module: str) -> bool | None:
        """Whether this linear layer is one of GPT-2's kind. None for an unknown model."""
        words = [word for kind in self.types for word in layouts().conv1d.get(kind, ())]
        return module.rpartition(".")[2] in words if words or self.table is not None else None


class BaseNames:
    def __init__(self, names: Iterable[str], naming: Naming) -> None:
        self._names, self._naming = set(names), naming
        self._indexes: dict[Callable[[str], str], dict[str, list[str]]] = {}

    def _loosened(self, name: str) -> str:
        return ".".join(word for word in self._naming.key(name).split(".") if word not in _LOOSE_WORDS)

    def _with(self, key: Callable[[str], str], wanted: str) -> list[str]:
        if key not in self._indexes:
            self._indexes[key] = index = dict[str, list[str]]()
            for name in self._names:
                index.setdefault(key(name), []).append(name)
        return self._indexes[key].get(wanted, [])

    def find(self, path: str) -> str | None:
        """The stored name for a path of today's transformers, or of an older one."""
        naming, is_stored = self._naming, path in self._names
        if is_stored and naming.in_memory(path) == path:
            return path
        found = (
            self._with(naming.in_memory, path)
            or [path] * is_stored
            or self._with(naming.key, naming.key(path))
            or self._with(self._loosened, self._loosened(path))
            # A base that was saved without its head lacks the first word, such as `bert.`.
            or [name for name in [path.partition(".")[2]] if naming.table is None and name in self._names]
        )
        if len(found) > 1:
            raise PlanError(f"{quote(path)} could be the base's {' or '.join(map(quote, sorted(found)))}")
        return found[0] if found else None
