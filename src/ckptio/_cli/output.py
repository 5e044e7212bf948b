"""Results go to stdout and messages to stderr. Whatever came from a file is printed as plain text."""

import json
import sys
from collections.abc import Container, Iterable, Sequence

from ckptio._core.errors import printable
from ckptio._core.notes import Note
from ckptio._explore.columns import aligned, number as number

# Standard output holds at most one document, so a late error must know of an earlier result.
printed_json = False
doubts: list[str] = []


def line(text: str = "") -> None:
    print(printable(text))


def message(kind: str, text: object) -> None:
    print(f"ckptio: {kind}: {printable(str(text))}", file=sys.stderr)


def about(source: str, text: str) -> str:
    return text if text.startswith(source) else f"{source}: {text}"


def warning(text: Warning | str) -> None:
    """Print a warning. A doubt that was allowed is held back for `print_doubts`."""
    note = getattr(text, "note", None)
    if isinstance(note, Note) and note.level == "doubt":
        doubts.append(str(note))
    else:
        message("warning", text)


def print_doubts() -> None:
    """Print them last and apart, where they will be read."""
    if doubts:
        print(file=sys.stderr)
    while doubts:
        message("warning", f"in doubt: {doubts.pop(0)}")


def as_json(value: object) -> None:
    """Strict JSON, in which NaN, Infinity and -Infinity are strings."""
    global printed_json
    text = json.dumps(value)
    printed_json = True
    print(json.dumps(json.loads(text, parse_constant=str)) if "NaN" in text or "Infinity" in text else text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Container[str] = ()) -> None:
    for text in aligned(header, rows, right):
        print(text)
