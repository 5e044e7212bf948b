"""Breaks sockets that stall, drip or are no longer wanted. A socket's own timeout sees only silence."""

import os
import socket
import threading
import time
from contextlib import suppress
from typing import Self

from ckptio._storage.store import Store
from ckptio._storage.workers import stop_signals

_TICK = 0.1


class Watch:
    """Guards the socket of the request that this thread is making."""

    def __init__(self, store: Store, seconds: float) -> None:
        self._store, self.seconds, self._signals = store, seconds, stop_signals()
        self.socket: socket.socket | None = None
        self.fired = False
        self.feed()

    def feed(self) -> None:
        self._deadline = time.monotonic() + self.seconds

    def bite_if_due(self) -> None:
        unwanted = self._store.closed or any(signal.is_set() for signal in self._signals)
        if self.socket is not None and (unwanted or time.monotonic() > self._deadline):
            self.fired = True
            with suppress(OSError):
                # The plain method, since a TLS socket's own would pull its state from under the reader.
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        _current.watch = self
        _dog.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _dog.remove(self)


def guard(connection: socket.socket | None) -> None:
    """Hand the socket to this thread's watch."""
    _current.watch.socket = connection
    _current.watch.feed()


class _Dog:
    """One thread, alive only while there are requests."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._watches: set[Watch] = set()
        self._lock = threading.Lock()
        self._awake = False

    def add(self, watch: Watch) -> None:
        with self._lock:
            self._watches.add(watch)
            if not self._awake:
                self._awake = True
                threading.Thread(target=self._patrol, name="ckptio-watchdog", daemon=True).start()

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches.discard(watch)

    def _patrol(self) -> None:
        while True:
            time.sleep(_TICK)
            with self._lock:
                if not self._watches:
                    self._awake = False
                    return
                for watch in self._watches:
                    watch.bite_if_due()


_current = threading.local()
_dog = _Dog()
os.register_at_fork(after_in_child=_dog.reset)
