"""Retrying faults that may pass."""

import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ckptio._core import watch
from ckptio._core.collector import collector_running
from ckptio._core.errors import Error, StorageError, warn
from ckptio._core.log import log
from ckptio._core.workers import pause
from ckptio._storage.store import Store

R = TypeVar("R")

# The Hub counts requests in windows of five minutes.
_LONGEST_RATE_LIMIT = 310.0
MAX_BAD_REPLIES = 4


class RetryableError(Exception):
    """A failed attempt that another might not meet."""

    def __init__(
        self, cause: str | Error, *, wait: float = 0.0, tries: int = 0, rate_limit: bool = False
    ) -> None:
        """`wait` is what the server asked for. `tries` caps the attempts where patience seldom helps.

        If `cause` is an error, it is what the last attempt raises.
        """
        super().__init__(cause)
        self.cause, self.wait, self.tries, self.rate_limit = cause, wait, tries, rate_limit


class BadReplyError(RetryableError):
    """A wrong answer, as opposed to a busy or a broken one. It is asked for again only a few times."""

    def __init__(self, cause: str | Error) -> None:
        super().__init__(cause, tries=MAX_BAD_REPLIES)


def is_busy(status: int) -> bool:
    """Whether an HTTP status says to come back later."""
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 507))


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it. Libraries wrap a failure of the network in errors of their own."""
    for _ in range(20):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def status_of(error: BaseException) -> int:
    """The HTTP status that a library's error carries, or 0."""
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((each for each in found if type(each) is int), 0)


def is_passing(error: BaseException) -> bool:
    """Whether a library's error is of a kind that passes."""
    is_marked = getattr(error, "retryable", None) is True
    return is_marked or is_busy(status_of(error)) or isinstance(error, ConnectionError | TimeoutError)


class Retry:
    """Tries until `Limits.retry_seconds` have passed without progress."""

    def __init__(self, store: Store, action: str, url: str, *, cleanup: bool = False) -> None:
        """A `cleanup` follows a failure, so it must not wait long for a store that is down."""
        self._store, self._failure, self._cleanup = store, f"cannot {action} {url}", cleanup
        self._sat_out_rate_limit = False
        self.progressed()

    def progressed(self) -> None:
        self.failures = self.bad_replies = 0
        self._deadline = time.monotonic() + self._store.limits.retry_seconds

    def extend(self, seconds: float) -> None:
        self._deadline += seconds

    @collector_running()
    def run(self, attempt: Callable[[], R]) -> R:
        while True:
            self._store.check_open()
            try:
                return attempt()
            except RetryableError as error:
                self._store.check_open()
                wait = self._wait_after(RetryableError(error.cause, tries=2) if self._cleanup else error)
                watch.count(retries=1)
                log.info("%s: trying again in %.2f s", self._describe(error), wait)
            pause(wait, self._store.check_open)

    def _wait_after(self, error: RetryableError) -> float:
        self.failures += 1
        self.bad_replies += bool(error.tries)
        if error.rate_limit and 5 < error.wait <= _LONGEST_RATE_LIMIT and not self._sat_out_rate_limit:
            self._sat_out_rate_limit = True
            self.extend(error.wait)
            warn(
                "the server's rate limit is reached: waiting for it to reset. On the Hub, HF_TOKEN raises it"
            )
        left = max(0.0, self._deadline - time.monotonic())
        # A long transfer may use up the time by itself, and still deserves a second try.
        out_of_time = left < error.wait or (not left and self.failures > 1)
        if 0 < error.tries <= self.bad_replies or out_of_time:
            raise self._giving_up(error, out_of_time) from None
        backoff = min(8.0, 0.05 * 2 ** min(self.failures - 1, 10)) * random.uniform(0.5, 1)
        return min(left, error.wait + backoff)

    def _describe(self, error: RetryableError) -> str:
        return str(error) if isinstance(error.cause, Error) else f"{self._failure}: {error}"

    def _giving_up(self, error: RetryableError, out_of_time: bool) -> Error:
        if isinstance(error.cause, Error):
            return error.cause
        asked = f", and it asks us to wait {error.wait:.0f} s" if error.wait else ""
        remedy = (
            ". Run it again later, or wait longer with Limits(retry_seconds=...) or --limit retry_seconds=N"
        )
        return StorageError(
            f"{self._describe(error)}{asked} (tries: {self.failures}){remedy if out_of_time else ''}"
        )
