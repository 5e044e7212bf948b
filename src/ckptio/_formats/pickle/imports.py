"""The globals that a file's pickles name, which a loader would import. The file itself keeps the record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, LimitError, UnsupportedError
from ckptio._core.sizes import KIB

_NOT_READ = "<not read: "
_REQUEST_BYTES = 16 * KIB


def not_read(what: str) -> str:
    """What stands among the names for a pickle that may import anything."""
    return f"{_NOT_READ}{what}>"


def what_was_not_read(name: str) -> str | None:
    return name[len(_NOT_READ) : -1] if name.startswith(_NOT_READ) else None


def cost_of(nbytes: int) -> int:
    """Even the shortest pickle may take a request."""
    return max(nbytes, _REQUEST_BYTES)


class Pending(NamedTuple):
    """Pickles that lie among a file's data, where listing does not go."""

    cost: float
    """About how many bytes it takes to read them."""
    read: Callable[[Source], object]
    """Given the file, it reads them with a `Machine` for that file."""


@dataclass
class Pickles:
    imports: set[str] = field(default_factory=set)
    pending: dict[str, Pending] = field(default_factory=dict)
    """By what a message calls them."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A file travels with each of its tensors, so it takes only the names along."""
        return Pickles, (self.names(),)

    def names(self) -> set[str]:
        return self.imports | set(map(not_read, list(self.pending)))

    def read(self, source: Source, what: str) -> None:
        """Read what is pending under this name. A failure of the store leaves it pending."""
        if pending := self.pending.get(what):
            try:
                pending.read(source)
            except (FormatError, LimitError, UnsupportedError):
                self.imports.add(not_read(what))
            self.pending.pop(what, None)


def pickles_of(source: Source) -> Pickles:
    if source.pickles is None:
        source.pickles = Pickles()
    found: Pickles = source.pickles
    return found


def defer(source: Source, what: str, cost: float, read: Callable[[Source], object]) -> None:
    """Record that the file has pickles which were not read."""
    pickles_of(source).pending[f"{what} in {source.name}"] = Pending(cost, read)
