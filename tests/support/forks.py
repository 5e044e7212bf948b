"""Processes forked from one that has done the imports, which would cost more than the work."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

_PRELOADED = [
    "pytest",
    "unittest.mock",
    "ckptio._cli.main",
    "ckptio._api.convert",
    "ckptio._storage.s3.store",
]


def forked(function, *args, **kwargs):
    """A process, not yet started."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context.Process(target=function, args=args, kwargs=kwargs, daemon=True)


def exit_code(process):
    process.start()
    process.join(300)
    return process.exitcode


def _as_a_command(arguments, environment, outputs):
    from ckptio._cli.main import main

    os.environ.clear()
    os.environ |= environment
    for descriptor, path in enumerate(outputs, 1):
        with open(path, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["ckptio", *arguments]
    sys.path.insert(0, os.getcwd())
    main()


def run_command(arguments):
    """As `python -m ckptio`, in the present folder and environment."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        code = exit_code(forked(_as_a_command, arguments, dict(os.environ), outputs))
        assert code is not None, "the command did not end"
        return CompletedProcess(arguments, code, *(path.read_text() for path in outputs))
