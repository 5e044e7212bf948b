"""Conversions that are stopped at a chosen step, in processes of their own."""

import io
import itertools
import os
import resource
import signal
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import ckptio
from support.forks import forked

INTERRUPTED, FAILED = 130, 2


@contextmanager
def at_step(number, action, stays=False):
    """Calls `action` just before the given change to the disk. Yields a list that then holds something.

    A trouble that `stays`, as a full disk does, also comes before each later change but a deletion.
    """
    steps, reached = itertools.count(), []

    def counted(function):
        def step(*args, **kwargs):
            if next(steps) == number or (stays and reached and function.__name__ != "unlink"):
                reached.append(number)
                action()
            return function(*args, **kwargs)

        return step

    class Written(io.BufferedWriter):
        write = counted(io.BufferedWriter.write)

    def create(path, mode):
        return Written(io.FileIO(path, mode))

    with ExitStack() as stack:
        stack.enter_context(mock.patch("ckptio._storage.local.open", counted(create), create=True))
        for name in ("replace", "unlink"):
            stack.enter_context(mock.patch.object(os, name, counted(getattr(os, name))))
        yield reached


def _convert(source, dest, options, step=-1, signal_number=None, most_bytes=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if most_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    try:
        with at_step(step, lambda: os.kill(os.getpid(), signal_number)):
            ckptio.convert(source, dest, **options)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except ckptio.StorageError:
        sys.exit(FAILED)


def conversion(source, dest, options, **trouble):
    """A process, not yet started."""
    return forked(_convert, source, dest, options, **trouble)
