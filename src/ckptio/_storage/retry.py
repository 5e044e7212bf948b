"""Retrying faults that may pass."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from ckptio._model.errors import StorageError, warn
from ckptio._storage.store import Store
from ckptio._storage.workers import pause

R = TypeVar("R")

# The Hub counts requests in windows of five minutes.
_LONGEST_RATE_LIMIT = 310.0


class Fault(Exception):
    """A failed attempt that another might not meet."""

    def __init__(self, cause: str, *, wait: float = 0.0, tries: int = 0, rate_limit: bool = False) -> None:
        """`wait` is what the server asked for. `tries` caps the attempts where patience seldom helps."""
        super().__init__(cause)
        self.wait, self.tries, self.rate_limit = wait, tries, rate_limit


class Retry:
    """Tries until `Limits.retry_seconds` have passed without progress."""

    def __init__(self, store: Store, action: str, url: str) -> None:
        self._store, self._failure = store, f"cannot {action} {url}"
        self._sat_out_rate_limit = False
        self.progressed()

    def progressed(self) -> None:
        self.failures = 0
        self._deadline = time.monotonic() + self._store.limits.retry_seconds

    def run(self, attempt: Callable[[], R]) -> R:
        while True:
            self._store.check_open()
            try:
                return attempt()
            except Fault as fault:
                self._store.check_open()
                wait = self._wait_after(fault)
            pause(wait, self._store.check_open)

    def _wait_after(self, fault: Fault) -> float:
        self.failures += 1
        if fault.rate_limit and fault.wait <= _LONGEST_RATE_LIMIT and not self._sat_out_rate_limit:
            if fault.wait > 5:
                self._sat_out_rate_limit = True
                self._deadline += fault.wait
                warn("the Hub's rate limit is reached: waiting for it to reset. A token (HF_TOKEN) raises it")
        left = self._deadline - time.monotonic()
        if self.failures == fault.tries:
            raise StorageError(f"{self._failure}: {fault} (tried {self.failures} times)") from None
        if left <= fault.wait:
            asked = f", and it asks us to wait {fault.wait:.0f} s" if fault.wait else ""
            raise StorageError(
                f"{self._failure}: {fault}{asked} (tries: {self.failures}). Run it again later, or wait longer "
                "with Limits(retry_seconds=...) or --limit retry_seconds=N"
            ) from None
        backoff = min(8.0, 0.05 * 2 ** min(self.failures - 1, 10)) * random.uniform(0.5, 1)
        return min(left, fault.wait + backoff)
