"""Running the lister in a child process, and reading for it.

On a damaged file, libhdf5 may crash, loop for ever or take all memory. h5py also holds one lock while it
waits for bytes, which would stall other threads, and a forked worker for good. So it is not imported here.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from msgspec import MsgspecError, ValidationError

from ckptio._core import errors
from ckptio._core.blobs import Source
from ckptio._core.limits import Limits
from ckptio._core.process import PerProcess
from ckptio._core.workers import check_cancelled
from ckptio._formats.hdf5.messages import (
    Hdf5Listing,
    ListFailure,
    ListRequest,
    Object,
    WantedRanges,
    damaged,
    receive,
    send,
)
from ckptio._formats.tally import Tally

# The child passes over ckptio's `__init__`, which would take half as long again as it takes to start.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; from importlib.util import find_spec, module_from_spec; "
    "sys.modules['ckptio'] = module_from_spec(find_spec('ckptio')); "
    "from ckptio._formats.hdf5.lister import main; main()"
)
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "HDF5_PLUGIN_PRELOAD": "::"}  # "::" turns plugins off
_MOST_CHILDREN = 4
_REFUSALS = {each.__name__: each for each in (errors.FormatError, errors.LimitError, errors.UnsupportedError)}


class _Ended(Exception):
    """The child is gone, or says what it should not."""


class _ListerProcess:
    def __init__(self) -> None:
        self.has_started = False
        try:
            self.process: Any = subprocess.Popen(
                [sys.executable or "", "-P", "-c", _BOOT, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is for this process to act on.
            )
        except OSError as error:
            raise _cannot_start(str(error)) from None

    def ask(self, message: object) -> WantedRanges | Hdf5Listing | ListFailure:
        try:
            send(self.process.stdin, message)
            reply: WantedRanges | Hdf5Listing | ListFailure = receive(
                self.process.stdout, WantedRanges | Hdf5Listing | ListFailure
            )
        except ValidationError as error:
            raise damaged(f"a part of it has no place or no size ({error})") from None
        except (OSError, EOFError, MsgspecError, MemoryError, OverflowError):
            raise _Ended from None
        self.has_started = True
        return reply

    def list(self, source: Source, base: int, limits: Limits) -> Hdf5Listing | ListFailure:
        fetched = Tally(limits, "max_header_bytes", "the size of the file's structure")
        reply = self.ask(ListRequest(source.size - base, source.remote, limits))
        while isinstance(reply, WantedRanges):
            check_cancelled()
            fetched.add(sum(length for _, length in reply.ranges))
            reply = self.ask(source.read_many([(base + offset, length) for offset, length in reply.ranges]))
        return reply

    def end(self) -> int:
        self.process.kill()
        for pipe in (self.process.stdin, self.process.stdout):
            with suppress(OSError):
                pipe.close()
        return int(self.process.wait())


class _ListerPool:
    """Children are kept for the next file. One that is left idle ends by itself."""

    def __init__(self) -> None:
        self.idle: list[_ListerProcess] = []
        self.turns = threading.Semaphore(_MOST_CHILDREN)


_pool = PerProcess(_ListerPool)


@atexit.register
def end_idle() -> None:
    while child := _take_idle():
        child.end()


def _take_idle() -> _ListerProcess | None:
    with suppress(IndexError):
        while (child := _pool().idle.pop()).process.poll() is not None:
            child.end()  # To write to it would kill a program that does not ignore SIGPIPE.
        return child
    return None


def _cannot_start(cause: str) -> errors.Error:
    return errors.UnsupportedError(
        f"an HDF5 file is listed in a process of its own, which did not start ({cause}). Check that "
        f"{errors.quote(sys.executable or 'python')} runs and can import h5py"
    )


def _list(
    kept: _ListerProcess | None, source: Source, base: int, limits: Limits
) -> Hdf5Listing | ListFailure:
    child = kept or _ListerProcess()
    try:
        reply = child.list(source, base, limits)
    except _Ended:
        status = child.end()
        if -status == getattr(signal, "SIGPROF", None):
            raise damaged("libhdf5 does not get to the end of its structure") from None
        if kept:  # An earlier file may have harmed it.
            return _list(None, source, base, limits)
        if not child.has_started:
            raise _cannot_start(f"exit status {status}") from None
        raise damaged(f"libhdf5 crashes on its structure, with exit status {status}") from None
    except BaseException:
        child.end()
        raise
    _pool().idle.append(child)
    return reply


def _has_h5py() -> bool:
    with suppress(ImportError):
        return find_spec("h5py") is not None
    return False


def list_objects(source: Source, base: int, limits: Limits) -> dict[int, Object]:
    """The groups and datasets of the file whose superblock is at `base`, by address."""
    if not _has_h5py():
        raise errors.missing_extra("hdf5", "reading an HDF5 file, with h5py,")
    with _pool().turns:
        reply = _list(_take_idle(), source, base, limits)
    if isinstance(reply, ListFailure):
        raise _REFUSALS.get(reply.kind, errors.FormatError)(errors.printable(reply.text))
    return reply.objects
