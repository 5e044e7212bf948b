"""Sharing a client, which is costly to make, between the calls that give the very same settings."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

from ckptio._core.process import PerProcess, process_lock

T = TypeVar("T")

# A service may bring other credentials for each of its callers.
_MOST_CLIENTS = 64


class _ByIdentity:
    """Equal only for the same object, which it keeps alive so that no later one gets its address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self._value is other._value


def _frozen(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((name, _frozen(each)) for name, each in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return (type(value), value) if isinstance(value, Hashable) else _ByIdentity(value)


class Clients(Generic[T]):
    """The clients that this process has used last, by their settings."""

    def __init__(self) -> None:
        self._known = PerProcess(OrderedDict[Hashable, T])
        self._lock = process_lock()

    def get(self, settings: object, create: Callable[[], T], *, anew: bool) -> T:
        key, known = _frozen(settings), self._known()
        with self._lock():
            if anew or key not in known:
                known[key] = create()
            known.move_to_end(key)
            if len(known) > _MOST_CLIENTS:
                known.popitem(last=False)
            return known[key]
