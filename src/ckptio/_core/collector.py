"""Keeping Python's cycle collector out of the loops that make an object for each tensor."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A parse makes millions of short-lived objects, and collections that free none would double its time.

    Of parses that overlap, the one that turned the collector off turns it on, so it always ends as it began.
    """
    enabled = gc.isenabled()
    if enabled:
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
