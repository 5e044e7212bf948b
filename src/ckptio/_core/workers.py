"""Thread pools whose work stops promptly when its owner leaves."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from ckptio._core import cgroups, watch
from ckptio._core.errors import PlanError
from ckptio._core.log import log
from ckptio._core.threads import borrow, wait_for_loans

T = TypeVar("T")
R = TypeVar("R")

CORES = cgroups.cores()
# Each connection to an object store carries about 80 MB/s, and a core drives about a dozen.
CONNECTIONS = min(128, max(32, 8 * CORES))
# Header reads wait far more than they work.
HEADER_THREADS = 64


class _ThreadPools(threading.local):
    pools: "tuple[Workers, ...]" = ()
    """The pool that runs this thread, and the pools above it."""


_thread = _ThreadPools()


class Cancelled(BaseException):
    """Unwinds a worker whose result nobody wants."""


def check_cancelled() -> None:
    for pool in _thread.pools:
        if pool._stopped:
            raise Cancelled


@contextmanager
def uncancellable() -> Iterator[None]:
    """Ignore the stop signals for a while, so as to clean up after a cancellation."""
    pools, _thread.pools = _thread.pools, ()
    try:
        yield
    finally:
        _thread.pools = pools


def pause(seconds: float, check: Callable[[], None] = check_cancelled) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check()
        time.sleep(min(left, 0.1))


def _settle(future: Future[R], call: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
            # The error's traceback holds this frame, and a cycle would keep the call's buffers alive.
            del future, call


class Workers:
    """Runs calls in the order given. Leaving the `with` block cancels what is left, and waits for it.

    It is not a `ThreadPoolExecutor`, which finishes all its work before any exit hook could stop it, and
    loses a call's future when a thread cannot start.
    """

    def __init__(self, threads: int) -> None:
        self._most_threads, self._process = threads, os.getpid()
        self._loans: list[threading.Lock] = []
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._waiting: list[None] = []
        self._stopped, self._outer, self._log = False, _thread.pools, watch.current.log

    def check_usable(self) -> None:
        """Raise, where waiting for a result would never end."""
        if self._process != os.getpid():
            raise PlanError(
                "this stream was started before a fork, and its threads stayed in the parent process: "
                "start a new stream in this one"
            )
        if self._stopped:
            raise PlanError("this stream was stopped, since it was closed or Python is exiting")

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        """Queue the call. Where the system grants no thread at all, it runs here and now."""
        self.check_usable()
        if self._waiting:
            self._waiting.pop()
        elif len(self._loans) < self._most_threads:
            if loan := self._borrow():
                self._loans.append(loan)
            else:
                log.info("cannot start a thread: going on with %d", len(self._loans))
                self._most_threads = len(self._loans)
        future: Future[R] = Future()
        if self._loans:
            self._calls.put((future, partial(function, *args)))
        else:
            future.set_result(function(*args))
        return future

    def _borrow(self) -> "threading.Lock | None":
        return borrow(self._serve, self._stop, cgroups.check_address_space, surely=not self._loans)

    def _serve(self) -> None:
        _thread.pools, watch.current.log = (*self._outer, self), self._log
        while call := self._calls.get():
            if self._stopped:
                call[0].cancel()
            _settle(*call)
            del call  # An idle thread must not keep the last call's buffers alive.
            self._waiting.append(None)
        self.finish()  # Each thread passes the end on to the next.
        _thread.pools, watch.current.log = (), None

    def finish(self) -> None:
        """Let the threads go once the queued calls have run, without waiting for that."""
        self._calls.put(None)

    def _stop(self) -> None:
        self._stopped = True
        self.finish()

    def close(self, *, waits: bool = True) -> None:
        # A forked child has none of the threads, and the locks that they held stay locked in it.
        if not self._stopped and self._process == os.getpid():
            self._stop()
            if waits and self not in _thread.pools:
                wait_for_loans(self._loans)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        # The collector closes an abandoned generator in any thread, which may hold a lock that ours need.
        self.close(waits=kind is not GeneratorExit)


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
