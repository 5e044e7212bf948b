"""Bounds on what a file or a server may ask of us."""

import math
import sys
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ckptio._core.errors import ArgumentError, LimitError
from ckptio._core.sizes import GIB, MIB

# Over eleven days stands for no limit. JSON has no infinity, and the timers of sockets and locks overflow
# at little more than twice this.
_MOST_SECONDS = 1e6


def _usable(setting: str, value: Any) -> float:
    """The value as a plain, finite number of the setting's type."""
    if not issubclass(type(value), Real):
        raise TypeError(f"the limit {setting} must be a number, not a {type(value).__name__}")
    if setting == "stall_seconds" and not value > 0:
        raise ArgumentError(f"the limit {setting} must be more than zero, not {value}")
    if not value >= 0:
        raise ArgumentError(f"the limit {setting} must be zero or more, not {value}")
    if setting.endswith("_seconds"):
        return float(min(value, _MOST_SECONDS))
    return sys.maxsize if value == math.inf else int(value)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Caps on untrusted input. Each refusal names the setting that lifts it.

    Args:
        max_file_tensors, max_tensors: The tensors in one file, and in a checkpoint.
        max_header_bytes, max_json_bytes, max_gguf_header_bytes: The size of a header, an index or a config.
        max_pickle_bytes, max_pickle_opcodes, max_pickle_memory, max_pickle_nodes: What a pickle may take.
        max_array_items, max_depth, max_zip_members: The length of an array, nesting, and a zip's members.
        max_rank, max_name_bytes: A tensor's axes, and the length of its name.
        max_expansion: How many times their stored size tensors may always be, once they are read.
        max_expanded_tensor_bytes, max_expanded_bytes: Beyond that, the size of one tensor, and of all.
        retry_seconds, stall_seconds: How long to retry a failing request, and to wait for a silent one.

    >>> len(ckptio.open("model", limits=ckptio.Limits(max_tensors=100, retry_seconds=600)))
    2
    """

    max_file_tensors: int = 1_000_000
    max_tensors: int = 4_000_000
    max_header_bytes: int = 100_000_000
    max_json_bytes: int = 512 * MIB
    max_gguf_header_bytes: int = 256 * MIB
    max_array_items: int = 16_000_000
    max_pickle_bytes: int = 256 * MIB
    max_pickle_opcodes: int = 50_000_000
    max_pickle_memory: int = 2 * GIB
    max_pickle_nodes: int = 10_000_000
    max_depth: int = 100
    max_rank: int = 32
    max_name_bytes: int = 64 * 1024
    max_zip_members: int = 2_000_000
    max_expansion: int = 64
    max_expanded_tensor_bytes: int = GIB
    max_expanded_bytes: int = 4 * GIB
    retry_seconds: float = 60.0
    stall_seconds: float = 25.0

    def __post_init__(self) -> None:
        for setting in Limits.__annotations__:
            value = getattr(self, setting)
            # Most values need no closer look, and one `Limits` may be made for each tensor.
            if type(value) is not int or value < 0 or setting.endswith("_seconds"):
                object.__setattr__(self, setting, _usable(setting, value))

    def check(self, setting: str, value: int, what: str) -> None:
        """Raise `LimitError` if `value`, which measures `what`, is over the named `setting`.

        >>> ckptio.Limits().check("max_rank", 99, "the rank")
        Traceback (most recent call last):
        LimitError: the rank is 99, over the limit of 32. ...
        """
        limit = getattr(self, setting)
        if value > limit:
            shown = f"{value:,}" if value < 1 << 128 else "over 2**128"
            raise LimitError(
                f"{what} is {shown}, over the limit of {limit:,}. If you trust the file, raise it with "
                f"Limits({setting}=...) or --limit {setting}=N"
            )


DEFAULT_LIMITS = Limits()
