"""Thread pools whose work stops promptly when its owner leaves."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from ckptio._core.errors import PlanError
from ckptio._core.log import log
from ckptio._core.process import PerProcess
from ckptio._storage import cgroups, watch

T = TypeVar("T")
R = TypeVar("R")

CORES = cgroups.cores()
# Each connection to an object store carries about 80 MB/s, and a core drives about a dozen.
CONNECTIONS = min(128, max(32, 8 * CORES))
# Header reads wait far more than they work.
HEADER_THREADS = 64
# Our own reads stop within a second. A call into another library may never, and is then left behind.
_EXIT_SECONDS = 3


class _ThreadSignals(threading.local):
    signals: tuple[threading.Event, ...] = ()
    """The stop signals of the pool that runs this thread, and of the pools above it."""


_thread = _ThreadSignals()


class Cancelled(BaseException):
    """Unwinds a worker whose result nobody wants."""


def check_cancelled() -> None:
    if any(signal.is_set() for signal in _thread.signals):
        raise Cancelled


@contextmanager
def uncancellable() -> Iterator[None]:
    """Ignore the stop signals for a while, so as to clean up after a cancellation."""
    signals, _thread.signals = _thread.signals, ()
    try:
        yield
    finally:
        _thread.signals = signals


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
        self._threads: list[threading.Thread] = []
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._stop = threading.Event()
        self._signals = (*_thread.signals, self._stop)
        self._log = watch.current.log

    def check_usable(self) -> None:
        """Raise, where waiting for a result would never end."""
        if self._process != os.getpid():
            raise PlanError(
                "this stream was started before a fork, and its threads stayed in the parent process: "
                "start a new stream in this one"
            )
        if self._stop.is_set():
            raise PlanError("this stream was stopped, since it was closed or Python is exiting")

    def submit(self, function: Callable[..., R], *args: Any) -> Future[R]:
        """Queue the call. Where the system grants no thread at all, it runs here and now."""
        self.check_usable()
        if len(self._threads) < self._most_threads and not self._idle.acquire(blocking=False):
            self._add_thread()
        future: Future[R] = Future()
        if self._threads:
            self._calls.put((future, partial(function, *args)))
        else:
            future.set_result(function(*args))
        return future

    def _add_thread(self) -> None:
        # Python waits for other kinds of thread before it runs the exit hook that would stop them.
        thread = threading.Thread(target=self._serve, name=f"ckptio_{len(self._threads)}", daemon=True)
        _open_pools().add(self)
        try:
            cgroups.check_address_space()
            thread.start()
        except (RuntimeError, MemoryError, OSError):
            log.info("cannot start a thread: going on with %d of %d", len(self._threads), self._most_threads)
            self._most_threads = len(self._threads)
        else:
            self._threads.append(thread)

    def _serve(self) -> None:
        _thread.signals = self._signals
        watch.current.log = self._log
        while call := self._calls.get():
            if self._stop.is_set():
                call[0].cancel()
            _settle(*call)
            del call  # An idle thread must not keep the last call's buffers alive.
            self._idle.release()
        self._calls.put(None)  # Each thread passes the end on to the next.

    def _signal(self) -> None:
        self._stop.set()
        self._calls.put(None)

    def _join(self, deadline: float | None = None) -> None:
        for thread in self._threads:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))

    def close(self) -> None:
        # A forked child has none of the threads, and the locks that they held stay locked in it.
        if self._stop.is_set() or self._process != os.getpid():
            return
        self._signal()
        # The garbage collector may close an abandoned stream from one of its own threads.
        if self._stop not in _thread.signals and threading.current_thread() not in self._threads:
            self._join()
        _open_pools().discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_open_pools = PerProcess(set[Workers])


@atexit.register
def _stop_open_pools() -> None:
    """Stop every pool: a thread in a native library's callback can crash Python as it finalises."""
    pools, deadline = _open_pools().copy(), time.monotonic() + _EXIT_SECONDS
    for pool in pools:
        pool._signal()
    for pool in pools:
        pool._join(deadline)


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
