"""The default engine: worker processes on this machine.

They are not multiprocessing's, whose children import the user's script again and whose pool fails as a whole
when one of them dies.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from ckptio._bulk.engine import Lost, unfit_workers
from ckptio._core.errors import PlanError, UnsupportedError
from ckptio._core.log import log
from ckptio._core.workers import Cancelled, Workers

# Ctrl-C reaches every process of the terminal, and is the driver's to act on. SIG_IGN would be inherited by
# Ray's workers, whose tasks could then not be cancelled.
_BOOT = (
    "import signal, sys; signal.signal(signal.SIGINT, lambda *_: None); sys.path[:] = sys.argv[3:]; "
    "from {0.__module__} import {0.__name__} as main; main(*map(int, sys.argv[1:3]))"
)
_CLEAN_UP_SECONDS = 15


def can_have_children() -> bool:
    """A `Child` inherits a socket and a signal mask, and Windows can pass on neither."""
    return hasattr(signal, "pthread_sigmask")


def check_platform() -> None:
    if not can_have_children():
        raise UnsupportedError(
            "bulk runs on local processes need Linux or macOS: on Windows, convert each checkpoint by itself"
        )


class _Outbox(logging.Handler):
    """A worker's way to the driver, for results and log records from any thread."""

    def __init__(self, driver: Connection) -> None:
        super().__init__()
        self._driver, self._turn = driver, threading.Lock()

    def send(self, message: object) -> None:
        # If the driver has hung up, the main thread will notice.
        with self._turn, suppress(OSError):
            self._driver.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        # The message goes as text, since its arguments may not pickle.
        plain = {"msg": self.format(record), "args": None, "exc_info": None, "exc_text": None}
        self.send(logging.makeLogRecord(vars(record) | plain))


def serve(descriptor: int, log_level: int) -> None:
    """A worker's life. When the driver hangs up or dies, work in progress is abandoned cleanly."""
    driver = Connection(descriptor)
    outbox = _Outbox(driver)
    log.setLevel(log_level)
    log.propagate = False
    log.addHandler(outbox)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    def answer(function: Callable[..., object], args: tuple[object, ...]) -> None:
        try:
            outbox.send((function(*args), None))
        except Cancelled:
            raise
        except BaseException as error:
            outbox.send((None, f"{type(error).__name__}: {error}"))

    with suppress(EOFError, OSError), Workers(1) as thread:
        while True:
            thread.submit(answer, *driver.recv())


class Child:
    """A process that runs `main`, with the descriptor of its end of `connection` and the log's level."""

    def __init__(self, main: Callable[[int, int], None]) -> None:
        self.connection, theirs = Pipe()
        with theirs, ExitStack() as stack:
            # The child inherits this, which covers it until it can ignore Ctrl-C for itself.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            # Level 0 would mean "as the root logger" in the worker, where here it means everything.
            arguments = [theirs.fileno(), max(1, log.getEffectiveLevel()), *sys.path]
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT.format(main), *map(str, arguments)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a recipe prints is not one of our results
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )

    def reap(self) -> str:
        """How it ended."""
        self.connection.close()
        try:
            status = self.process.wait(_CLEAN_UP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = self.process.wait()
        return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"


class Processes:
    def __init__(self, workers: int) -> None:
        self._width = workers
        self._idle: list[Child] = []
        self._busy: dict[Connection, Child] = {}

    def width(self) -> int:
        return self._width

    def submit(self, function: Callable[..., object], *args: object) -> Hashable:
        try:
            worker = self._idle.pop() if self._idle else Child(serve)
        except OSError as error:
            raise PlanError(
                f"cannot start worker {len(self._busy) + 1:,}: {error.strerror}. Lower --workers"
            ) from None
        self._busy[worker.connection] = worker
        with suppress(OSError):  # `wait` will find it dead
            worker.connection.send((function, args))
        return worker.connection

    def _receive(self, worker: Child) -> list[tuple[Hashable, Any]]:
        """The call that has ended, or nothing if the worker only logged."""
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            return [(worker.connection, Lost(self._busy.pop(worker.connection).reap()))]
        if isinstance(message, logging.LogRecord):
            log.handle(message)
            return []
        self._idle.append(self._busy.pop(worker.connection))
        result, error = message
        if error:
            raise unfit_workers(error)
        return [(worker.connection, result)]

    def wait(self) -> list[tuple[Hashable, Any]]:
        ended: list[tuple[Hashable, Any]] = []
        while not ended:
            ready = wait(list(self._busy))
            for worker in [worker for key, worker in self._busy.items() if key in ready]:
                ended += self._receive(worker)
        return ended

    def cancel(self) -> None:
        workers, self._idle, self._busy = [*self._idle, *self._busy.values()], [], {}
        for worker in workers:
            worker.connection.close()
        for worker in workers:
            worker.reap()
