"""The default engine: worker processes on this machine.

They are not multiprocessing's, whose children import the user's script again and whose pool fails as a whole
when one of them dies.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from ckptio._convert.bulk.engine import Lost, unfit_workers
from ckptio._storage.workers import CORES, Cancelled, Workers

# Ctrl-C reaches every process of the terminal, and is the driver's to act on.
_BOOT = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[2:]; "
    f"from {__name__} import serve; serve(int(sys.argv[1]))"
)
_CLEAN_UP_SECONDS = 15


def serve(descriptor: int) -> None:
    """A worker's life. When the driver hangs up or dies, work in progress is abandoned cleanly."""
    driver = Connection(descriptor)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    def answer(function: Callable[..., object], args: tuple[object, ...]) -> None:
        try:
            driver.send((function(*args), None))
        except Cancelled:
            raise
        except BaseException as error:
            driver.send((None, f"{type(error).__name__}: {error}"))

    with suppress(EOFError, OSError), Workers(1) as thread:
        while True:
            thread.submit(answer, *driver.recv())


class _Worker:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs, ExitStack() as stack:
            # The child inherits this, which covers it until it can ignore Ctrl-C for itself.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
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
    def __init__(self, workers: int | None) -> None:
        self._width = workers or CORES
        self._idle: list[_Worker] = []
        self._busy: dict[Connection, _Worker] = {}

    def width(self) -> int:
        return self._width

    def submit(self, function: Callable[..., object], *args: object) -> Hashable:
        worker = self._idle.pop() if self._idle else _Worker()
        self._busy[worker.connection] = worker
        with suppress(OSError):  # `wait` will find it dead
            worker.connection.send((function, args))
        return worker.connection

    def _result(self, worker: _Worker) -> Any:
        try:
            result, error = worker.connection.recv()
        except (EOFError, OSError):
            return Lost(self._busy.pop(worker.connection).reap())
        self._idle.append(self._busy.pop(worker.connection))
        if error:
            raise unfit_workers(error)
        return result

    def wait(self) -> list[tuple[Hashable, Any]]:
        ready = wait(list(self._busy))
        return [(key, self._result(worker)) for key, worker in list(self._busy.items()) if key in ready]

    def cancel(self) -> None:
        workers, self._idle, self._busy = [*self._idle, *self._busy.values()], [], {}
        for worker in workers:
            worker.connection.close()
        for worker in workers:
            worker.reap()
