"""Numbers and aligned columns as plain text, for the command line and for IPython."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import repeat

from ckptio._core.errors import printable

# One very long cell must not push every other row's columns off the screen.
_WIDEST_COLUMN = 100


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def position(flat: int, shape: Sequence[int]) -> list[int]:
    """The index of the value that is `flat` values into the row-major order."""
    indices = []
    for extent in reversed(shape):
        flat, index = divmod(flat, extent)
        indices.append(index)
    return indices[::-1]


def padded(
    header: Sequence[str], rows: Iterable[Sequence[object]], right: Container[str]
) -> Iterator[tuple[str, ...]]:
    """The header and the rows, with each column's cells equally wide. Those in `right` end at the right."""
    columns = []
    for name, column in zip(header, zip(header, *rows)):
        cells = list(map(str, column))
        cells = cells if "".join(cells).isprintable() else list(map(printable, cells))
        width = min(_WIDEST_COLUMN, max(map(len, cells)))
        columns.append(map(str.rjust if name in right else str.ljust, cells, repeat(width)))
    return zip(*columns)


def aligned(header: Sequence[str], rows: Iterable[Sequence[object]], right: Container[str]) -> Iterator[str]:
    """Lay rows out in columns under a header."""
    return ("  ".join(row).rstrip() for row in padded(header, rows, right))
