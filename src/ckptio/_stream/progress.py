"""Progress of a long operation: a bar in a terminal or a notebook, or the caller's own function."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from html import escape
from typing import Any

from ckptio._model.sizes import format_size

Callback = Callable[[int, int], object]
Progress = bool | Callback | None

# An operation that ends sooner shows no bar.
_QUIET_SECONDS = 0.5


class Meter:
    """Counts bytes from any thread."""

    def __init__(self, total: int, callback: Callback | None = None) -> None:
        self.done, self.total, self._callback = 0, total, callback
        self._lock = threading.Lock()

    def add(self, nbytes: int = 0, *, total: int = 0) -> None:
        with self._lock:
            self.done += nbytes
            self.total += total
            if self._callback:
                self._callback(self.done, self.total)


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def _terminal_bar(label: str) -> Iterator[Callback]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _notebook_bar(label: str) -> Iterator[Callback]:
    """Plain HTML, since widgets need an extension."""
    from IPython.display import HTML, display

    handle: Any = None
    start = shown = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal handle, shown
        now = time.monotonic()
        if now - start < _QUIET_SECONDS or (now - shown < 0.2 and done < total):
            return
        shown, rate = now, done / (now - start)
        left = timedelta(seconds=round((total - done) / rate)) if rate else "?"
        text = f"{format_size(done)} of {format_size(total)}, {format_size(rate)}/s, {left} left"
        html = HTML(f'{escape(label)} <progress value="{done}" max="{total}"></progress> {text}')
        if handle is None:
            handle = display(html, display_id=True)
        else:
            handle.update(html)

    yield show


@contextmanager
def metered(progress: Progress, label: str, total: int) -> Iterator[Meter]:
    bar: Any = nullcontext(progress if callable(progress) else None)
    if progress is None or progress is True:
        if _in_notebook():
            bar = _notebook_bar(label)
        elif progress or (sys.stderr is not None and sys.stderr.isatty()):
            bar = _terminal_bar(label)
    with bar as callback:
        meter = Meter(total, callback)
        meter.add()
        yield meter
