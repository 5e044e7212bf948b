"""The Ray engine: each call is one Ray Core task."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from itertools import count
from typing import Any

from ckptio._bulk.engine import ClusterLost, Lost, default_workers, unfit_workers
from ckptio._core.errors import ArgumentError, PlanError, missing_extra
from ckptio._core.log import log
from ckptio._core.sizes import MIB, format_size
from ckptio._core.verbose import print_log
from ckptio._core.workers import Workers

try:
    import ray
    from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
except ImportError:
    raise missing_extra("ray", "the Ray engine") from None

# Only plans and receipts pass through it.
_OBJECT_STORE_BYTES = 256 * MIB
# What Ray's own processes take when it starts on this machine.
_RAY_BYTES = 512 * MIB
_WATCH_SECONDS = 1
_CANCEL_SECONDS = 10


def _connect(address: str | None, workers: int | None, memory: int) -> None:
    if address:
        host, _, port = address.rpartition("://")[2].rpartition(":")
        if port.isdigit():  # Ray itself would retry a mistyped address for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
        ray.init(address=address, logging_level="ERROR")
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(
        address="local",
        num_cpus=workers or default_workers(memory, _RAY_BYTES + _OBJECT_STORE_BYTES),
        num_gpus=0,
        include_dashboard=False,
        logging_level="ERROR",
        _node_ip_address="127.0.0.1",
        object_store_memory=_OBJECT_STORE_BYTES,
    )


def _call(ticket: bytes, log_level: int, scripts: str, function: Callable[..., object], *args: object) -> Any:
    # Without its dashboard, Ray does not tell where a task runs.
    _internal_kv_put(ticket, ray.get_runtime_context().get_node_id())
    if scripts not in sys.path:  # A recipe may be in a module beside the user's script.
        sys.path.append(scripts)
    if log_level <= logging.INFO:
        print_log(log_level)  # Ray relays what a worker prints to the driver.
    # Ray cancels a task by a simulated SIGINT, which may be set to be ignored and wakes no sleeping thread.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Workers(1) as thread:
        call = thread.submit(function, *args)
        while not wait([call], timeout=_WATCH_SECONDS).done:
            pass
    return call.result()


def _last_line(error: object) -> str:
    return str(error).strip().rpartition("\n")[2]


def _dead_nodes() -> set[bytes]:
    return {node["NodeID"].encode() for node in ray.nodes() if not node["Alive"]}


class Cluster:
    """It uses this process's connection to Ray. One that it makes lasts until the process ends."""

    def __init__(self, workers: int | None, memory: int, address: str | None) -> None:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS")
            try:
                _connect(address, workers, memory)
            except Exception as error:
                ray.shutdown()
                what = f"reach the Ray cluster at {address}" if address else "start Ray"
                flag = "--address" if address else "--workers" if workers else None
                raise ClusterLost(f"cannot {what}: {error}{f'. Check {flag}' if flag else ''}") from None
        elif address:
            raise ArgumentError("this process is already connected to Ray: leave out the address to use that")
        self._check_fits(memory)
        self._task = ray.remote(num_cpus=1, memory=memory, max_retries=0)(_call).options(name="ckptio")
        self._workers, self._dead = workers, _dead_nodes()
        self._run, self._numbers = f"ckptio/{os.urandom(8).hex()}/".encode(), count()
        self._in_flight: dict[Any, bytes] = {}
        """Each task's ticket, which is also the key under which it names its node."""

    def _check_fits(self, memory: int) -> None:
        """Ray would keep a task that fits nowhere pending for ever."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        largest = max((node.get("memory", 0) for node in nodes if node.get("CPU")), default=memory)
        if memory > largest:
            raise PlanError(
                f"each worker is to have {format_size(memory)}, and the cluster's largest node has "
                f"{format_size(largest)}: lower --memory"
            )

    def width(self) -> int:
        return self._workers or max(1, int(ray.cluster_resources().get("CPU", 0)))

    def submit(self, function: Callable[..., object], *args: object) -> Hashable:
        ticket = b"%s%d" % (self._run, next(self._numbers))
        task = self._task.remote(ticket, log.getEffectiveLevel(), sys.path[0], function, *args)
        self._in_flight[task] = ticket
        return ticket

    def _result(self, task: Any) -> Any:
        try:
            return ray.get(task)
        except ray.exceptions.RayTaskError as error:
            raise unfit_workers(_last_line(error.cause)) from None
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise unfit_workers(_last_line(error)) from None
        except ray.exceptions.RayError as error:
            return Lost(f"Ray's {type(error).__name__}")

    def _stranded(self) -> list[tuple[Hashable, Any]]:
        """Give up the tasks of nodes that have died. Ray waits for those that closed no connection."""
        known, self._dead = self._dead, _dead_nodes()
        if self._dead <= known:
            return []
        # A task that has not started may be on its way to such a node.
        tasks = [
            task for task, key in self._in_flight.items() if _internal_kv_get(key) in {None, *self._dead}
        ]
        for task in tasks:
            ray.cancel(task)
        return [(self._in_flight.pop(task), Lost("its node stopped answering")) for task in tasks]

    def wait(self) -> list[tuple[Hashable, Any]]:
        ready, _ = ray.wait(list(self._in_flight), timeout=_WATCH_SECONDS)
        return [(self._in_flight.pop(task), self._result(task)) for task in ready] or self._stranded()

    def cancel(self) -> None:
        tasks, self._in_flight = list(self._in_flight), {}
        for task in tasks:
            ray.cancel(task)
        if tasks:  # a cancelled task aborts its uploads, given a moment
            ray.wait(tasks, num_returns=len(tasks), timeout=_CANCEL_SECONDS)
        _internal_kv_del(self._run, del_by_prefix=True)
