"""What the program says when it could not run."""

import re
import sys
import traceback
from typing import Any

import ckptio
from ckptio._cli import options, output
from ckptio._core.errors import type_name
from ckptio._core.notes import codes_of


def as_ckptio_error(error: Exception) -> ckptio.Error:
    """Any exception as one of ours. Only one that looks like a bug has its traceback printed."""
    if isinstance(error, ckptio.Error):
        if error.option:
            error.args, error.option = (f"{options.flag_of(error.option)}: {error}",), None
        return error
    if isinstance(error, MemoryError):
        return ckptio.LimitError(
            "there is not enough memory: lower --memory, or raise the process's limit (ulimit -v)"
        )
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return ckptio.LimitError(
            "cannot start a thread: raise the limit on processes (ulimit -u) or on memory (ulimit -v)"
        )
    if isinstance(error, ImportError):  # A library that finds no room to load raises this too.
        return ckptio.UnsupportedError(f"cannot load a library: {error}")
    if isinstance(error, OSError):
        return ckptio.StorageError(str(error))
    traceback.print_exception(error)
    return ckptio.Error(f"unexpected {type(error).__name__}, which is a bug in ckptio")


def hide_arguments(error: Any) -> None:
    """Take URLs and storage options out of a usage error. Typer quotes the words that it has no place for."""
    if hasattr(error, "format_message"):
        for word in sorted(sys.argv[1:], key=len, reverse=True):
            if found := re.match(r"[^/]+?(://|=)(?=.)", word):
                error.message = error.message.replace(word, f"{found[0]}…")


def as_fields(error: ckptio.Error) -> dict[str, object]:
    codes = {"codes": codes_of(error.notes)} if isinstance(error, ckptio.DoubtError) else {}
    return {"error": str(error), "error_type": type_name(error), **codes}


def print_json(error: ckptio.Error) -> None:
    """The arguments are searched by hand, since the error may be that they cannot be parsed."""
    arguments = sys.argv[1 : sys.argv.index("--") if "--" in sys.argv else None]
    if "--json" in arguments and not output.printed_json:
        output.as_json(as_fields(error))
