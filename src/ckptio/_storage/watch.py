"""What one piece of work asks of its stores, in whichever threads it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

_thread = threading.local()


@dataclass
class Seen:
    """Every answer that the stores gave about what they hold."""

    listings: list[tuple[Any, Any]] = field(default_factory=list)
    """Each folder's `Location` with its `Listing`, or with None if it cannot be listed."""
    files: list[tuple[Any, Any]] = field(default_factory=list)
    """Each file's `Location` with its `Info`, or with None if it is not there."""
    has_gaps: bool = False
    """Whether some question got an error for its answer."""


class RequestLog:
    def __init__(self) -> None:
        self.requests = self.retries = 0
        self.seen: Seen | None = None
        self._lock = threading.Lock()

    def count(self, requests: int = 0, retries: int = 0) -> None:
        with self._lock:
            self.requests += requests
            self.retries += retries


def current() -> RequestLog | None:
    watch: RequestLog | None = getattr(_thread, "watch", None)
    return watch


def adopt(watch: RequestLog | None) -> None:
    """A pool's threads work for whoever made the pool."""
    _thread.watch = watch


def count(requests: int = 0, retries: int = 0) -> None:
    if watch := current():
        watch.count(requests, retries)


def seen() -> Seen | None:
    """Where to note an answer, if anybody wants it noted."""
    watch = current()
    return watch.seen if watch else None


@contextmanager
def watching() -> Iterator[RequestLog]:
    outer, watch = current(), RequestLog()
    adopt(watch)
    try:
        yield watch
    finally:
        adopt(outer)
        count(watch.requests, watch.retries)


@contextmanager
def noting() -> Iterator[Seen]:
    with watching() as watch:
        watch.seen = Seen()
        yield watch.seen
