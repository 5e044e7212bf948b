"""Progress of a long operation: a bar in a terminal or a notebook, or the caller's own function."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from html import escape
from typing import Any

from ckptio._core.sizes import format_size

Callback = Callable[[int, int], object]
Progress = bool | Callback | None

# In a notebook, an operation that ends sooner shows no bar unless it is asked to.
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
def terminal_bar(label: object) -> Iterator[Callback]:
    """`label` is turned into text anew at each refresh."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.fields[label]}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=None, label=label)
        yield lambda done, total: bar.update(task, completed=done, total=total)


@contextmanager
def _notebook_bar(label: str, quiet_seconds: float) -> Iterator[Callback]:
    """Plain HTML, since widgets need an extension."""
    from IPython.display import display

    handle: Any = None
    start = shown = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal handle, shown
        now = time.monotonic()
        if now - start <= quiet_seconds or (now - shown < 0.2 and done < total):
            return
        shown, rate = now, done / (now - start)
        text = f"{format_size(done)} of {format_size(total)}, {format_size(rate)}/s"
        if 0 < done < total:
            text += f", {timedelta(seconds=round((total - done) / rate))} left"
        bar = f'<progress value="{done}" max="{total}" style="vertical-align:middle"></progress>'
        forms = {"text/plain": f"{label}: {text}", "text/html": f"{escape(label)} {bar} {text}"}
        if handle is None:
            handle = display(forms, raw=True, display_id=True)
        else:
            handle.update(forms, raw=True)

    yield show


@contextmanager
def metered(progress: Progress, label: str, total: int) -> Iterator[Meter]:
    bar: Any = nullcontext(progress if callable(progress) else None)
    if progress is None or progress is True:
        if _in_notebook():
            bar = _notebook_bar(label, 0 if progress else _QUIET_SECONDS)
        elif progress or (sys.stderr is not None and sys.stderr.isatty()):
            bar = terminal_bar(label)
    with bar as callback:
        meter = Meter(total, callback)
        meter.add()
        yield meter
