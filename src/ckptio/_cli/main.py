"""The `ckptio` program. Exit status: 0 fine; 1 differences, failed checks or failed jobs; 2 could not run."""

import io
import signal
import sys
import warnings
from typing import Annotated

import typer

import ckptio
from ckptio._cli import bulk, convert, diff, ls, output, show, stats, verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (ls.ls, show.show, stats.stats, diff.diff, convert.convert, bulk.bulk, verify.verify):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.line(f"ckptio {ckptio.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Read, stream and convert model checkpoints where they lie: on disk, HTTP, S3 or the Hub."""


def main() -> None:
    warnings.showwarning = lambda message, *where: output.message("warning", message)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # A scheduler's polite stop cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="ckptio")
    except ckptio.Error as error:
        output.message("error", error)
        sys.exit(2)
