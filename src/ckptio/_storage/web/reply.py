"""A server's reply: its status and headers, and where its body goes."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from http.client import responses

from ckptio._storage.retry import RetryableError, is_busy


@dataclass(repr=False)
class Reply:
    url: str
    """It may hold a signature."""
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    """By lower-case name."""
    body: bytearray = field(default_factory=bytearray)
    """Empty if a receiver took it. Of an error's, only the start is kept."""
    received: int = 0
    stalled: bool = False
    flowing_seconds: float = 0.0
    """For how long the body came at a healthy rate."""

    @property
    def length(self) -> int | None:
        text = self.headers.get("content-length", "")
        return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def describe(self) -> str:
        return f"HTTP {self.status} {responses.get(self.status, '')}".strip()

    def busy(self) -> RetryableError | None:
        """The error to raise, if the status says to come back later."""
        status, headers = self.status, self.headers
        if not is_busy(status):
            return None
        reset = re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", "")) if status == 429 else None
        wait = max(_retry_after(headers.get("retry-after", "")), int(reset[1]) if reset else 0)
        return RetryableError(f"the server answers {self.describe()}", wait=wait, rate_limit=bool(reset))


Receiver = Callable[[Reply], Sequence[memoryview] | Callable[[memoryview], None] | None]
"""Looks at the headers of a 200 or a 206, and says where the body goes: into buffers, or to a function.

None means that the body is not wanted. If it raises, no byte of the body is used.
"""


def broke_off() -> RetryableError:
    return RetryableError("the connection broke off in mid-reply")


def _retry_after(text: str) -> float:
    """The wait that a Retry-After asks for, as seconds or as a date."""
    with suppress(ValueError, OverflowError):
        return float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0
