"""What the rows of a result come to, in the words that the command line and a notebook share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ckptio._core.sizes import counted, format_size

Rows = Sequence[Mapping[str, Any]]


def is_odd(row: Mapping[str, Any]) -> bool:
    return bool(row["nans"] or row["infs"])


def of_stats(rows: Rows) -> list[str]:
    lines = [f"{counted(len(rows), 'tensor')}, {sum(map(is_odd, rows)):,} with NaN or infinity"]
    if sampled := sum(row["sampled"] for row in rows):
        lines.append(f"{sampled:,} estimated from a sample, which can miss rare values")
    if opaque := sum(row["nans"] is None for row in rows):
        lines.append(f"{opaque:,} of a type that cannot be decoded")
    return lines


def of_statuses(rows: Rows) -> str:
    counts = Counter(row["status"] for row in rows)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def of_diff(rows: Rows, header_only: bool) -> str:
    return (of_statuses(rows) or "no tensors") + (" (headers only)" if header_only else "")


def of_catalog(rows: Rows) -> str:
    return f"{counted(len(rows), 'tensor')}, {format_size(sum(row['nbytes'] for row in rows))}"
