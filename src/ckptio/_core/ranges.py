"""Merging ranges of a file into the runs that are worth one request each."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

R = TypeVar("R", bound=tuple[Any, ...])


def merged(ranges: Iterable[R], gap: int, most: float = float("inf")) -> Iterator[tuple[int, int, list[R]]]:
    """Group sorted ranges, which each begin (offset, length), and yield each group's start, stop and members.

    A group reads through gaps of up to `gap` bytes, and spans at most `most` unless one member is longer.
    """
    run: list[R] = []
    start = stop = 0
    for each in ranges:
        offset, end = each[0], each[0] + each[1]
        if run and end > stop and (offset > stop + gap or end - start > most):
            yield start, stop, run
            run = []
        if not run:
            start, stop = offset, end
        elif end > stop:
            stop = end
        run.append(each)
    if run:
        yield start, stop, run
