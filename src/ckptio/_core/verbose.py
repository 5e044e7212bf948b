"""Printing the `ckptio` logger, in the processes that ckptio owns: the command and its Ray workers."""

import logging
import sys
from contextlib import suppress

from ckptio._core.errors import printable
from ckptio._core.log import log


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces sys.stderr while it shows, so a StreamHandler would write across the bar.
        with suppress(OSError):
            sys.stderr.write(f"ckptio: {record.levelname.lower()}: {printable(record.getMessage())}\n")


def print_log(level: int) -> None:
    log.setLevel(level)
    log.propagate = False
    if not any(isinstance(handler, _Printer) for handler in log.handlers):
        log.addHandler(_Printer())
