"""Results go to stdout and messages to stderr. Whatever came from a file is printed as plain text."""

import json
import sys
from collections.abc import Container, Iterable, Sequence

from ckptio._model.errors import printable

# One very long cell must not push every other row's columns off the screen.
_WIDEST_COLUMN = 100

# Standard output holds at most one document, so a late error must know of an earlier result.
printed_json = False


def line(text: str = "") -> None:
    print(printable(text))


def message(kind: str, text: object) -> None:
    print(f"ckptio: {kind}: {printable(str(text))}", file=sys.stderr)


def doubts(texts: Sequence[str]) -> None:
    """They go last and apart, where they will be read."""
    if texts:
        sys.stdout.flush()
        print(file=sys.stderr)
    for text in texts:
        message("warning", f"in doubt: {text}")


def as_json(value: object) -> None:
    """Strict JSON, in which NaN, Infinity and -Infinity are strings."""
    global printed_json
    text = json.dumps(value)
    printed_json = True
    print(json.dumps(json.loads(text, parse_constant=str)) if "NaN" in text or "Infinity" in text else text)


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Container[str] = ()) -> None:
    """Aligned columns; those named in `right` are aligned to the right."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells)]
    pads = [str.rjust if name in right else str.ljust for name in header]
    for row in cells:
        print("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths)).rstrip())
