"""The callbacks of one libcurl transfer: they take in the reply, and end it if it stalls or is not wanted."""

import time
from collections.abc import Callable, Iterator

from ckptio._core.sizes import KIB
from ckptio._storage.retry import BadReplyError, RetryableError
from ckptio._storage.store import Store
from ckptio._storage.web.reply import Receiver, Reply

_ERROR_BYTES = 64 * KIB
# A callback ends the transfer by returning this.
_ABORT = -1
_NO_BUFFER = memoryview(bytearray())


class Unwanted(Exception):
    """Ends a transfer whose body we do not need. That costs the connection."""


class Transfer:
    def __init__(self, store: Store, url: str, receive: Receiver | None, seconds: float, least: int) -> None:
        """It has stalled once fewer than `least` bytes have moved in `seconds`."""
        self.reply = Reply(url)
        self.error: BaseException | None = None
        """Why a callback ended the transfer. pycurl would print what a callback raises, and drop it."""
        self._store, self._receive, self._seconds, self._least = store, receive, seconds, least
        self._lines: list[bytes] = []
        self._buffers: Iterator[memoryview] = iter(())
        self._buffer, self._at, self._room = _NO_BUFFER, 0, 0
        self._overflow: Callable[[memoryview], None] = self._keep
        self._moved, self._body_began, self._deadline = 0, 0.0, 0.0

    def start(self) -> None:
        # The margin lets libcurl's own timeout name a host that cannot be connected to.
        self._deadline = time.monotonic() + self._seconds + 0.1

    def on_progress(self, to_receive: int, received: int, to_send: int, sent: int) -> int | None:
        """End a stalled or closed transfer. libcurl calls it as bytes move, or else once a second."""
        now = time.monotonic()
        try:
            self._store.check_open()
            if received + sent - self._moved >= self._least:
                self._moved, self._deadline = received + sent, now + self._seconds
                self.reply.flowing_seconds = now - (self._body_began or now)
            elif now > self._deadline:
                self.reply.stalled = True
                raise RetryableError(f"the server stalled, sending next to nothing for {self._seconds:g} s")
        except BaseException as error:
            return self._fail(error)
        return None

    def on_header(self, line: bytes) -> int | None:
        if line.strip():
            self._lines.append(line)
        elif self._lines and not self.reply.status:
            try:
                self._read_headers()
            except BaseException as error:
                return self._fail(error)
        return None

    def on_body(self, data: memoryview) -> int | None:
        """Take a piece of the body. It runs for each 16 KiB, so the usual case does nothing else."""
        start = self._at
        if (end := start + len(data)) <= self._room:
            self._buffer[start:end] = data
            self._at = end
            return None
        try:
            self._spill(data)
        except BaseException as error:
            return self._fail(error)
        return None

    def end(self) -> None:
        self.reply.received += self._at
        self._store.count(nbytes=self.reply.received)
        # The bound method makes a cycle, which would keep a window's memory until a garbage collection.
        del self._overflow, self._receive, self._buffers, self._buffer

    def _fail(self, error: BaseException) -> int:
        self.error = self.error or error
        return _ABORT

    def _read_headers(self) -> None:
        first, *lines = (line.decode("latin-1") for line in self._lines)
        self._lines = []
        reply, status = self.reply, int(first.split()[1])
        if status < 200:  # such as "100 Continue"; the real reply follows
            return
        reply.status = status
        for line in lines:
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip()
            earlier = reply.headers.get(name, value)
            reply.headers[name] = value if earlier == value else f"{earlier}, {value}"
        if self._receive and status in (200, 206):
            target = self._receive(reply)
            if target is None:
                raise Unwanted
            if callable(target):
                self._overflow = target
            else:
                self._buffers, self._overflow = iter(target), self._refuse_excess
        self._body_began = time.monotonic()
        self._deadline = self._body_began + self._seconds

    def _spill(self, data: memoryview) -> None:
        """Fill the current buffer, and go on with the next ones."""
        while len(data) > (left := self._room - self._at):
            self._buffer[self._at :], data = data[:left], data[left:]
            self.reply.received += self._room
            self._buffer = next(self._buffers, _NO_BUFFER)
            self._at, self._room = 0, len(self._buffer)
            if self._buffer is _NO_BUFFER:
                self.reply.received += len(data)
                self._overflow(data)
                return
        self.on_body(data)

    def _keep(self, data: memoryview) -> None:
        reply = self.reply
        reply.body += data
        if reply.status >= 300 and len(reply.body) > _ERROR_BYTES:
            raise Unwanted
        self._store.limits.check("max_json_bytes", len(reply.body), "the size of the server's reply")

    def _refuse_excess(self, data: memoryview) -> None:
        self.reply.received = 0  # nothing says which of the bytes are the right ones
        raise BadReplyError("the server sends more bytes than the range it names")
