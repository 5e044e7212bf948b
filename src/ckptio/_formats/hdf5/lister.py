"""The lister's process: it walks one file after another with h5py, and asks its parent for the bytes."""

import faulthandler
import gc
import os
import signal
import sys
from contextlib import suppress
from typing import IO, Any

import h5py

from ckptio._core.errors import Error, LimitError, error_prefix, quote
from ckptio._core.sizes import GIB
from ckptio._formats.hdf5.describe import Describer
from ckptio._formats.hdf5.messages import (
    Hdf5Group,
    Hdf5Listing,
    ListFailure,
    ListRequest,
    Object,
    WantedRanges,
    damaged,
    receive,
    send,
    text_of,
)
from ckptio._formats.hdf5.pages import Pages

_IDLE_SECONDS = 10
# Of processor time, from one object, link or chunk to the next. A sound file needs a millisecond.
_STEP_SECONDS = 2
# An object is tried again from its start, so one with a long chain of structures must wait for them instead.
_MOST_TRIES = 24


def _allow(seconds: int = _STEP_SECONDS) -> None:
    """End the process unless this is called again in time. With 0, never. Neither way needs the GIL."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(10 * seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _limit_memory(most: int) -> None:
    if sys.platform != "win32":
        import resource

        for kind, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, most)):
            with suppress(ValueError, OverflowError, OSError):
                resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def _walk(pages: Pages, request: ListRequest) -> dict[int, Object]:
    """Describe each object once. In a remote file, all that lack bytes wait for the next round together."""
    objects: dict[int, Object] = {}
    with h5py.File(pages, "r") as file:
        root = sum(half << at for half, at in zip(h5py.h5g.get_objinfo(file.id).objno, (0, 32)))
    describer, seen = Describer(pages, request.limits, _allow), {root}
    waiting: list[tuple[int, tuple[bytes, ...], int]] = [(root, (), 0)]
    while waiting:
        due, waiting = waiting, []
        # Each round opens the file again, so that nothing is left of the reads that failed.
        with h5py.File(pages, "r") as file:
            while due:
                address, path, tries = due.pop()
                pages.waits, pages.misses = not request.remote or tries >= _MOST_TRIES, 0
                try:
                    with error_prefix(quote(text_of(b"/".join(path) or b"/"))):
                        found = describer.describe(file.id, b"/" + b"/".join(path))
                except Exception:
                    if not pages.misses:
                        raise
                if pages.misses:
                    waiting.append((address, path, tries + 1))
                    continue
                objects[address] = describer.counted(found)
                for name, target in found.links.items() if isinstance(found, Hdf5Group) else ():
                    if isinstance(target, int) and target not in seen:
                        request.limits.check("max_depth", len(path), "the nesting of groups")
                        seen.add(target)
                        due.append((target, (*path, name), 0))
            pages.waits = True
        if waiting:
            pages.fetch()
    return objects


def _answer(request: ListRequest, incoming: IO[bytes], outgoing: IO[bytes]) -> Hdf5Listing | ListFailure:
    def ask(ranges: list[tuple[int, int]]) -> Any:
        _allow(0)
        send(outgoing, WantedRanges(ranges))
        answer = receive(incoming, list[bytes])
        _allow()
        return answer

    _limit_memory(GIB + 10 * request.limits.max_header_bytes)
    try:
        return Hdf5Listing(_walk(Pages(request.size, request.limits, ask), request))
    except Error as error:
        refusal = error
    except MemoryError:
        refusal = LimitError(
            "the file's structure asks for more memory than max_header_bytes allows, so it may be damaged"
        )
    except Exception as error:  # h5py raises every kind.
        cause = str(error.args[0] if len(error.args) == 1 else error)[:300].rstrip(".")
        refusal = damaged(f"it is cut short ({cause})" if "truncated file" in cause else cause)
    finally:
        _allow(0)
    return ListFailure(type(refusal).__name__, str(refusal))


def main() -> None:
    # Whatever a library prints must not get among the messages.
    incoming, outgoing = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform != "win32":  # A parent may have ignored or blocked it, which is inherited.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    gc.freeze()
    while True:
        request = receive(incoming, ListRequest)
        faulthandler.cancel_dump_traceback_later()
        send(outgoing, _answer(request, incoming, outgoing))
        faulthandler.dump_traceback_later(_IDLE_SECONDS, exit=True)
