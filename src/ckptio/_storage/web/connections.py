"""libcurl's handles, each of which keeps a connection open for the next request."""

import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pycurl

from ckptio._core.process import PerProcess

# Servers hang up on an idle connection after about this long, and its descriptors would stay open.
_IDLE_SECONDS = 60
# So many outlast a checkpoint, as a new one takes a handshake and a reading of all the roots.
_SPARE = 2
# libcurl needs the GIL for each 16 KiB, and a busy thread keeps it for a switch interval, usually 5 ms.
_SWITCH_SECONDS = 0.0001


def _most_handles() -> int:
    """Each has three descriptors, and together they leave most of the process's to the program."""
    with suppress(AttributeError):
        if (descriptors := os.sysconf("SC_OPEN_MAX")) > 0:
            return max(4, min(256, descriptors // 8))
    return 256


class _Pool:
    """The handles that all the checkpoints of a process share."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[tuple[object, pycurl.Curl, float]] = []
        self._busy: dict[object, pycurl.Curl] = {}
        self._most, self._usual_interval = _most_handles(), 0.0

    def run(self, key: object, request: Callable[[pycurl.Curl], None], check: Callable[[], None]) -> None:
        """Call `request` with a handle, if possible one that has served this `key`. `check` ends a wait."""
        try:
            request(self._take(key, request, check))
        finally:
            try:
                self._give_back(key, request)
            except KeyboardInterrupt:
                self._give_back(key, request)
                raise

    def _take(self, key: object, user: object, check: Callable[[], None]) -> pycurl.Curl:
        with self._changed:
            while (room := self._most - len(self._busy)) <= 0:
                self._changed.wait(0.1)
                check()
            # The most recently used connection is the likeliest to be still open.
            at = next((at for at in reversed(range(len(self._idle))) if self._idle[at][0] == key), None)
            if at is None:  # The program may have changed its limit.
                self._most = _most_handles()
            handle = self._busy[user] = pycurl.Curl() if at is None else self._idle.pop(at)[1]
            while self._idle and (len(self._idle) >= room or self._idle[0][2] < time.monotonic()):
                del self._idle[0]
            if (interval := sys.getswitchinterval()) > _SWITCH_SECONDS:
                self._usual_interval = interval
                sys.setswitchinterval(_SWITCH_SECONDS)
            return handle

    def _give_back(self, key: object, user: object) -> None:
        with self._changed:
            if handle := self._busy.pop(user, None):
                handle.reset()  # drops the callbacks, and the buffers that they hold
                self._idle.append((key, handle, time.monotonic() + _IDLE_SECONDS))
                self._changed.notify()
            if self._usual_interval and not self._busy:
                if math.isclose(sys.getswitchinterval(), _SWITCH_SECONDS):
                    # Python rounds down to microseconds, so the value that it gave could come back one short.
                    sys.setswitchinterval(self._usual_interval + 1e-7)
                self._usual_interval = 0.0

    def trim(self) -> None:
        """Close all but a few of the idle connections, unless other reads are going on."""
        with self._changed:
            if not self._busy:
                del self._idle[:-_SPARE]


pool = PerProcess(_Pool)

if hasattr(os, "register_at_fork"):
    # If a child freed its parent's handles as it exits, TLS would say goodbye on the parent's connections.
    os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool)))
