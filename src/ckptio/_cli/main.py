"""The `ckptio` program. Exit status: 0 fine; 1 differences, failed checks or failed jobs; 2 could not run."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import ckptio
from ckptio._cli import bulk, convert, diff, failures, ls, options, output, scan, show, stats, verify
from ckptio._cli.flags import with_flags

_COMMANDS = (
    ls.ls,
    show.show,
    stats.stats,
    diff.diff,
    convert.convert,
    convert.average,
    scan.scan,
    bulk.bulk,
    verify.verify,
)


class _AsGiven:
    """Stands in for typer's validator of a parameter that needs none."""

    def coerce(self, value: Any, **context: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value


def _unvalidated(parameters: list[Any]) -> list[Any]:
    """Leave text, flags and counts as parsed. For those too, typer imports pydantic: half of an `ls`."""
    for each in parameters:
        if getattr(each, "is_flag", False):
            each.metavar = ""  # The help would have "<bool>", as though the flag took a value.
        if each.param_type_name == "argument":
            each.display_type_rich = lambda ctx: None  # All are text, and the help would have "<list[str]>".
        kind = getattr(getattr(each, "type_descriptor", None), "annotation", None)
        if kind in (str, list[str], bool) or getattr(each, "count", False):
            each.get_runtime_param = _AsGiven
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _unvalidated(super().get_params(ctx))


class _Commands(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _unvalidated(super().get_params(ctx))

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            failures.hide_arguments(error)
            raise


def _print_version(wanted: bool) -> None:
    if wanted:
        output.line(f"ckptio {ckptio.__version__}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    verbose: options.Verbose = 0,
) -> None:
    """Read, stream and convert model checkpoints where they lie: on disk, HTTP, S3 or the Hub."""


def _start_quickly() -> None:
    """Start-up is a third of a 2 GB conversion."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and we bring our own
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # a last collection would only slow the exit


def application(wanted: Sequence[str] = ()) -> typer.Typer:
    """With just the wanted command, if it is one: typer builds a validator for every option that it knows."""
    app = typer.Typer(
        cls=_Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program)
    for command in [each for each in _COMMANDS if each.__name__ in wanted] or _COMMANDS:
        app.command(cls=_Command)(with_flags(command))
    return app


def _run() -> None:
    try:
        # On Windows, typer would expand a glob of tensor names into file names, unless given the arguments.
        application(sys.argv[1:2])(sys.argv[1:], prog_name="ckptio")
    except SystemExit as ending:
        # Typer prints a usage error itself and then exits. Its class is not public in every version.
        if message := getattr(ending.__context__, "format_message", None):
            failures.print_json(ckptio.PlanError(message()))
        raise
    finally:
        sys.stdout.flush()
        output.print_doubts()


def main() -> None:
    _start_quickly()
    warnings.showwarning = lambda message, *where: output.warning(message)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's polite stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run()
    except Exception as error:
        if not isinstance(error, BrokenPipeError):
            failure = failures.as_ckptio_error(error)
            output.message("error", failure)
            with suppress(OSError):
                failures.print_json(failure)
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail to flush it again as it exits
        sys.exit(2)
