"""The Ray engine, kept in a process of its own.

Ray takes over the process that connects to it: there is one connection for all runs, it replaces the handler
of SIGTERM, and it ends the process on the spot when the cluster's head is lost.
"""

import os
import sys
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

from ckptio._bulk.engine import ClusterLost, Engine
from ckptio._bulk.processes import Child, can_have_children
from ckptio._core.errors import Error, PlanError, missing_extra
from ckptio._core.log import log


def _patience() -> float:
    """The seconds to wait for an answer. Ray gives a head time to restart, but waits on for a silent one."""
    return float(os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", 60)) + 15  # noqa: SIM112


def _lost(cause: object) -> ClusterLost:
    return ClusterLost(f"lost the Ray cluster ({cause}). Once it is back, the same command goes on from here")


def serve(descriptor: int, log_level: int) -> None:
    """Call a `Cluster`'s methods for the driver. When that hangs up or dies, its tasks are cancelled."""
    driver = Connection(descriptor)
    log.setLevel(log_level)
    with suppress(Exception), ExitStack() as stack:
        try:
            from ckptio._bulk.cluster import Cluster

            cluster = Cluster(*driver.recv())
            stack.callback(cluster.cancel)
            driver.send(None)
            while True:
                method, *args = driver.recv()
                driver.send(getattr(cluster, method)(*args))
        except Exception as error:
            driver.send(error if isinstance(error, Error) else _lost(f"{type(error).__name__}: {error}"))


class Detached:
    def __init__(self, workers: int | None, memory: int, address: str | None) -> None:
        try:
            self._child = Child(serve)
        except OSError as error:
            raise PlanError(f"cannot start a process for Ray: {error.strerror}") from None
        try:
            self._ask(workers, memory, address, may_take_long=True)
        except BaseException:
            self.cancel()
            raise

    def _ask(self, *request: object, may_take_long: bool = False) -> Any:
        connection = self._child.connection
        try:
            connection.send(request)
            if not connection.poll(None if may_take_long else _patience()):
                self._child.process.kill()
                raise _lost("its head does not answer")
            answer = connection.recv()
        except (EOFError, OSError):
            raise _lost(f"Ray's driver ended with {self._child.reap()}") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    def width(self) -> int:
        return int(self._ask("width"))

    def submit(self, function: Callable[..., object], *args: object) -> Hashable:
        return bytes(self._ask("submit", function, *args))

    def wait(self) -> list[tuple[Hashable, Any]]:
        return list(self._ask("wait"))

    def cancel(self) -> None:
        self._child.reap()


def ray_engine(workers: int | None, memory: int, address: str | None) -> Callable[[], Engine]:
    """What starts the engine. A program that has connected to Ray keeps its own connection."""
    if not find_spec("ray"):
        raise missing_extra("ray", "the Ray engine")

    def start() -> Engine:
        if can_have_children() and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            return Detached(workers, memory, address)
        from ckptio._bulk.cluster import Cluster

        return Cluster(workers, memory, address)

    return start
