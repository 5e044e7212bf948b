"""What one piece of work asks of its stores, in whichever threads it runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Dependencies:
    """Every answer that the stores gave about what they hold."""

    listings: list[tuple[Any, Any]] = field(default_factory=list)
    """Each folder's `Location` with its `Listing`, or with None if it cannot be listed."""
    files: list[tuple[Any, Any]] = field(default_factory=list)
    """Each file's `Location` with its `FileVersion`, or with None if it is not there."""
    has_gaps: bool = False
    """Whether some question got an error for its answer."""


class RequestLog:
    def __init__(self) -> None:
        self.requests = self.retries = 0
        self.seen: Dependencies | None = None
        self.lock = threading.Lock()


class _ThreadLog(threading.local):
    log: RequestLog | None = None
    """A pool's threads have that of whoever made the pool."""


current = _ThreadLog()


def count(requests: int = 0, retries: int = 0) -> None:
    if log := current.log:
        with log.lock:
            log.requests += requests
            log.retries += retries


def seen() -> Dependencies:
    """Where to note an answer. If nobody wants it noted, that is a record which nobody keeps."""
    return (current.log.seen if current.log else None) or Dependencies()


@contextmanager
def watching() -> Iterator[RequestLog]:
    outer, log = current.log, RequestLog()
    current.log = log
    try:
        yield log
    finally:
        current.log = outer
        count(log.requests, log.retries)


@contextmanager
def noting() -> Iterator[Dependencies]:
    with watching() as log:
        log.seen = Dependencies()
        yield log.seen
