"""The Ray engine: each call is one Ray Core task."""

import logging
import os
import socket
from collections.abc import Callable, Hashable
from typing import Any

from ckptio._bulk.engine import Lost, default_workers, unfit_workers
from ckptio._core.errors import ArgumentError, PlanError, missing_extra
from ckptio._core.log import log
from ckptio._core.sizes import MIB, format_size
from ckptio._core.verbose import print_log

try:
    import ray
except ImportError:
    raise missing_extra("ray", "the Ray engine") from None

# Only plans and receipts pass through it.
_OBJECT_STORE_BYTES = 256 * MIB
# What Ray's own processes take when it starts on this machine.
_RAY_BYTES = 512 * MIB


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


def _call(log_level: int, function: Callable[..., object], *args: object) -> object:
    if log_level <= logging.INFO:
        print_log(log_level)  # Ray relays what a worker prints to the driver.
    return function(*args)


def _last_line(error: object) -> str:
    return str(error).strip().rpartition("\n")[2]


class Cluster:
    def __init__(self, workers: int | None, memory: int, address: str | None) -> None:
        self._workers, self._in_flight = workers, set[Any]()
        self._ours = not ray.is_initialized()
        if self._ours:
            address = address or os.environ.get("RAY_ADDRESS")
            try:
                _connect(address, workers, memory)
            except Exception as error:
                ray.shutdown()
                what = f"reach the Ray cluster at {address}" if address else "start Ray"
                flag = "--address" if address else "--workers" if workers else None
                raise PlanError(f"cannot {what}: {error}{f'. Check {flag}' if flag else ''}") from None
        elif address:
            raise ArgumentError("this process is already connected to Ray: leave out the address to use that")
        self._check_fits(memory)
        self._task = ray.remote(num_cpus=1, memory=memory, max_retries=0)(_call)

    def _check_fits(self, memory: int) -> None:
        """Ray would keep a task that fits nowhere pending for ever."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        largest = max((node.get("memory", 0) for node in nodes if node.get("CPU")), default=memory)
        if memory > largest:
            self.cancel()
            raise PlanError(
                f"each worker is to have {format_size(memory)}, and the cluster's largest node has "
                f"{format_size(largest)}: lower --memory"
            )

    def width(self) -> int:
        return self._workers or max(1, int(ray.cluster_resources().get("CPU", 0)))

    def submit(self, function: Callable[..., object], *args: object) -> Hashable:
        ticket: Hashable = self._task.options(name="ckptio").remote(log.getEffectiveLevel(), function, *args)
        self._in_flight.add(ticket)
        return ticket

    def _result(self, ticket: Hashable) -> Any:
        self._in_flight.remove(ticket)
        try:
            return ray.get(ticket)
        except ray.exceptions.RayTaskError as error:
            raise unfit_workers(_last_line(error.cause)) from None
        except ray.exceptions.RuntimeEnvSetupError as error:
            raise unfit_workers(_last_line(error)) from None
        except ray.exceptions.RayError as error:
            return Lost(f"Ray's {type(error).__name__}")

    def wait(self) -> list[tuple[Hashable, Any]]:
        ready, _ = ray.wait(list(self._in_flight))
        return [(ticket, self._result(ticket)) for ticket in ready]

    def cancel(self) -> None:
        tickets, self._in_flight = list(self._in_flight), set()
        for ticket in tickets:
            ray.cancel(ticket)
        if tickets:  # a cancelled task aborts its uploads, given a moment
            ray.wait(tickets, num_returns=len(tickets), timeout=15)
        if self._ours:
            ray.shutdown()
