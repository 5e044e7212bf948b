"""libcurl's handles, each of which keeps a connection open for the next request."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pycurl

from ckptio._core.process import PerProcess
from ckptio._storage.web.settings import CurlOptions

_MOST_IDLE = 256
# libcurl needs the GIL for each 16 KiB, and a busy thread keeps it for a switch interval, usually 5 ms.
_SWITCH_SECONDS = 0.001


class _Pool:
    """The handles that all the checkpoints of a process share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[object, pycurl.Curl]] = []
        self._busy: set[pycurl.Curl] = set()
        self._usual_interval = 0.0

    @contextmanager
    def connection(self, origin: str, options: CurlOptions) -> Iterator[pycurl.Curl]:
        """A handle for one request, with these options."""
        key = origin, options
        with self._lock:
            # The most recently used connection is the likeliest to be still open.
            at = next((at for at in reversed(range(len(self._idle))) if self._idle[at][0] == key), None)
            handle = pycurl.Curl() if at is None else self._idle.pop(at)[1]
            if not self._busy:
                self._usual_interval = sys.getswitchinterval()
                if self._usual_interval > _SWITCH_SECONDS:
                    sys.setswitchinterval(_SWITCH_SECONDS)
            self._busy.add(handle)
        try:
            for option, value in options:
                handle.setopt(option, value)
            yield handle
        finally:
            handle.reset()  # drops the callbacks, and the buffers that they hold
            with self._lock:
                self._busy.remove(handle)
                if not self._busy and sys.getswitchinterval() == _SWITCH_SECONDS:
                    # Python rounds down to microseconds, so the value that it gave could come back one short.
                    sys.setswitchinterval(self._usual_interval + 1e-7)
                self._idle.append((key, handle))
                del self._idle[:-_MOST_IDLE]


pool = PerProcess(_Pool)

if hasattr(os, "register_at_fork"):
    # If a child freed its parent's handles as it exits, TLS would say goodbye on the parent's connections.
    os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool)))
