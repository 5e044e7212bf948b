"""What a bulk run needs from whatever runs its work."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from ckptio._core import cgroups
from ckptio._core.errors import PlanError
from ckptio._core.sizes import MIB
from ckptio._core.workers import CORES

# What a process takes beside its tensor data: Python, numpy, pyarrow and a store's client.
_INTERPRETER_BYTES = 192 * MIB


class Lost(NamedTuple):
    """In place of a result: the worker died, perhaps after doing some or all of the work."""

    cause: str


class ClusterLost(PlanError):
    """The cluster cannot be reached, through no fault of any job."""


class Engine(Protocol):
    """Runs each call once, in a process of its own. Retrying is the caller's business."""

    def width(self) -> int:
        """How many calls to have in flight."""

    def submit(self, function: Callable[..., object], *args: object) -> Hashable: ...

    def wait(self) -> list[tuple[Hashable, Any]]:
        """Wait a while, and give the calls that have ended: each one's ticket, and its result or `Lost`."""

    def cancel(self) -> None:
        """Stop whatever is in flight, and give the workers back."""


def default_workers(memory: int, reserved: int = 0) -> int:
    """One a core, or as many as fit in memory beside the driver and the engine's `reserved` bytes."""
    limit = cgroups.memory()
    if limit is None:
        return CORES
    return max(1, min(CORES, (limit - reserved - _INTERPRETER_BYTES) // (memory + _INTERPRETER_BYTES)))


def unfit_workers(cause: object) -> PlanError:
    """A job's own errors come back as values, so an exception means that no job could run."""
    return PlanError(
        f"the workers cannot run the conversion ({cause}). They need the same ckptio as this process, and "
        "the modules that a recipe uses"
    )
