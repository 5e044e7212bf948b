"""A user's function, as the argument of a `map_rows` node."""

from collections.abc import Callable, Iterable
from typing import Any

from ckptio._core.nodes import Map, Node, Stored, walk


class UserFunction:
    """A fingerprint has only its `name` and its `revision`, since nothing can tell what code will do."""

    __slots__ = ("function", "name", "revision")

    def __init__(self, function: Callable[[Any], Any], revision: int | str | None) -> None:
        self.function, self.revision = function, revision
        self.name: str = getattr(function, "__qualname__", type(function).__qualname__)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, UserFunction)
            and self.function is other.function
            and self.revision == other.revision
        )

    def __hash__(self) -> int:
        return id(self.function)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # pickle itself refuses a lambda

        return _unpickled, (cloudpickle.dumps(self.function), self.revision)


def _unpickled(pickled: bytes, revision: int | str | None) -> UserFunction:
    import pickle

    return UserFunction(pickle.loads(pickled), revision)


def is_repeatable(nodes: Iterable[Node]) -> bool:
    """Whether equal fingerprints prove equal values: not so for a function that has no revision."""
    return not any(
        isinstance(each, UserFunction) and each.revision is None
        for node in walk(node for node in nodes if type(node) is not Stored)
        if type(node) is Map
        for each in node.args
    )
