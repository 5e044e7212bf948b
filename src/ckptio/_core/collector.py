"""Keeping Python's cycle collector out of the loops that make an object for each tensor."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ckptio._core.process import PerProcess


class _Collector:
    """It is off while some thread parses and none waits for the network, and always ends as it began."""

    def __init__(self) -> None:
        self.parses, self.waits = set[object](), set[object]()
        self.is_held = False
        self._lock = PerProcess(threading.RLock)

    def settle(self) -> None:
        with self._lock():
            if self.parses and not self.waits:
                self.is_held |= gc.isenabled()
                gc.disable()
            elif self.is_held:
                gc.enable()
                self.is_held = False

    def among(self, members: set[object]) -> Iterator[None]:
        member = object()
        try:
            members.add(member)
            self.settle()
            yield
        finally:
            members.discard(member)
            self.settle()

    def forget_threads(self) -> None:
        self.parses.clear()
        self.waits.clear()
        self.settle()


_collector = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_collector.forget_threads)


@contextmanager
def collector_paused() -> Iterator[None]:
    """For a parse, which makes millions of objects. Collections that free none would double its time."""
    yield from _collector.among(_collector.parses)


@contextmanager
def collector_running() -> Iterator[None]:
    """For a wait on the network, which may be long, while the program's other threads make garbage."""
    yield from _collector.among(_collector.waits)
