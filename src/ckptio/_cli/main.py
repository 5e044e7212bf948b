"""The `ckptio` program. Exit status: 0 fine; 1 differences, failed checks or failed jobs; 2 could not run."""

import atexit
import gc
import io
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import ckptio
from ckptio._cli import bulk, convert, diff, ls, output, show, stats, verify
from ckptio._model.errors import NotFoundError

_COMMANDS = (ls.ls, show.show, stats.stats, diff.diff, convert.convert, bulk.bulk, verify.verify)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.line(f"ckptio {ckptio.__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Read, stream and convert model checkpoints where they lie: on disk, HTTP, S3 or the Hub."""


def _hub_hint(error: ckptio.Error) -> str:
    for word in sys.argv[2:]:
        is_missing = isinstance(error, NotFoundError) and f"{os.path.abspath(word)}:" in str(error)
        if (
            is_missing
            and re.fullmatch(r"\w[\w.-]*/[\w.-]+", word)
            and not os.path.exists(os.path.dirname(word))
        ):
            return f". For a repo on the Hub, write hf://{word}"
    return ""


def _start_quickly() -> None:
    """Start-up is a third of a 2 GB conversion."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and we bring our own
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # a last collection would only slow the exit


def application(wanted: Sequence[str] = ()) -> typer.Typer:
    """With just the wanted command, if it is one: typer builds a validator for every option that it knows."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_program)
    for command in [each for each in _COMMANDS if each.__name__ in wanted] or _COMMANDS:
        app.command()(command)
    return app


def main() -> None:
    _start_quickly()
    warnings.showwarning = lambda message, *where: output.message("warning", message)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's polite stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            application(sys.argv[1:2])(prog_name="ckptio")
        finally:
            sys.stdout.flush()
    except ckptio.Error as error:
        output.message("error", f"{error}{_hub_hint(error)}")
        sys.exit(2)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            output.message("error", error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail to flush it again as it exits
        sys.exit(2)
