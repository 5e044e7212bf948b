"""Thread pools whose work stops promptly when its owner leaves."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Each connection to an object store carries about 80 MB/s, and a core drives about a dozen.
CONNECTIONS = min(128, max(32, 8 * CORES))
# Header reads wait far more than they work.
HEADER_THREADS = 64

_thread = threading.local()


class Cancelled(BaseException):
    """Unwinds a worker whose result nobody wants."""


def stop_signals() -> tuple[threading.Event, ...]:
    """The signals of the pool that runs this thread, and of the pools above it."""
    signals: tuple[threading.Event, ...] = getattr(_thread, "signals", ())
    return signals


def check_cancelled() -> None:
    if any(signal.is_set() for signal in stop_signals()):
        raise Cancelled


@contextmanager
def uncancellable() -> Iterator[None]:
    """For cleaning up after a cancellation."""
    signals, _thread.signals = stop_signals(), ()
    try:
        yield
    finally:
        _thread.signals = signals


def pause(seconds: float, check: Callable[[], None] = check_cancelled) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check()
        time.sleep(min(left, 0.1))


class Workers:
    """Runs calls in the order given. Leaving the `with` block cancels what is left, and waits for it."""

    def __init__(self, threads: int) -> None:
        self._stop = threading.Event()
        signals = (*stop_signals(), self._stop)
        self._pool = ThreadPoolExecutor(threads, "ckptio", setattr, (_thread, "signals", signals))

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        return self._pool.submit(function, *args)

    def close(self) -> None:
        self._stop.set()
        # The garbage collector may close an abandoned stream from one of its own threads.
        self._pool.shutdown(wait=self._stop not in stop_signals(), cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def gather(futures: list[Future[R]]) -> list[R]:
    """Every result in order; but a failure is raised at once, without waiting for the others."""
    done, _ = wait(futures, return_when=FIRST_EXCEPTION)
    for future in futures:
        if future in done:
            future.result()
    return [future.result() for future in futures]


def parallel_map(function: Callable[[T], R], items: Iterable[T], threads: int = HEADER_THREADS) -> list[R]:
    items = list(items)
    if len(items) < 2 or threads < 2:
        return [function(item) for item in items]
    with Workers(threads) as workers:
        return gather([workers.submit(function, item) for item in items])
