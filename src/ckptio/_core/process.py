"""State that belongs to one process, and that neither a fork nor a pickle may take along."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


# Asking the system each time would cost a small read several calls to it.
_process = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_process=os.getpid()))


class PerProcess(Generic[T]):
    """Call it for this process's value, which `create` makes on first use.

    A child keeps its parent's value alive without using it, since freeing it could close a shared connection.
    """

    def __init__(self, create: Callable[[], T]) -> None:
        self._create = create
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        if _process not in self._values:
            self._values.setdefault(_process, self._create())
        return self._values[_process]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._create,)


def _new_lock() -> threading.Lock:
    return threading.Lock()


def process_lock() -> PerProcess[threading.Lock]:
    """A plain lock that some thread holds during a fork would stay locked in the child for ever."""
    return PerProcess(_new_lock)
