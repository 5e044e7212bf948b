"""From an adapter's names, which are paths in the loaded model, to those in the base's files."""

from collections.abc import Callable, Iterable

from ckptio._core.errors import PlanError, quote
from ckptio._repo.module_names import Naming

# A run may have loaded the base as another class, or as its own code, which nests it otherwise.
_LOOSE_WORDS = ("model", "transformer", "language_model", "vision_model")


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
