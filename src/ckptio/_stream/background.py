"""Reads that start before anybody wants their bytes."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from ckptio._core.workers import Workers, check_cancelled

R = TypeVar("R")


def in_background(function: Callable[..., R], *args: Any) -> Future[R]:
    """Start a call that nobody need wait for."""
    future = (workers := Workers(1)).submit(function, *args)
    workers.finish()
    return future


def succeeds(future: Future[Any]) -> bool:
    """Wait for a call. Only an error that comes meanwhile is raised, as an older one may have passed."""
    was_running = not future.done()
    while not future.done():
        check_cancelled()
        wait([future], 0.1)
    if was_running and not future.cancelled() and isinstance(error := future.exception(), Exception):
        raise error
    return not future.cancelled() and future.exception() is None
