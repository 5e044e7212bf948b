"""Globs as `fnmatch` has them, with ranges of numbers such as the one in `layers.[0-29].*`."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import groupby

from ckptio._core.errors import ArgumentError, quote

Run = tuple[int, int]
"""The first and the last of consecutive numbers."""

_RUN = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
# Beside a digit, as in `1[0-35]`, brackets hold characters. So do `[12]` and `[0-9]`, as in any glob.
_NUMBERS = re.compile(
    rf"(?<![0-9\]\[])\[(?=[^]]*[-,])(?=[^]]*(?:[0-9]{{2}}|…|\.\.\.))({_RUN}(?:,(?:{_RUN}|…|\.\.\.))*)\](?![0-9\[])"
)
_MOST_SPELLED, _MOST_LEFT_OUT = 6, 10_000
# No text holds a lone surrogate of this kind, so it can stand for a range while `fnmatch` does the rest.
_STAND_IN = "\ud800"


def _runs(text: str) -> list[Run] | None:
    """The runs in "0-2,5". An ellipsis continues in equal steps. None if the text makes no sense."""
    items = text.replace("...", "…").split(",")
    ends = [(int(each.split("-")[0]), int(each.split("-")[-1])) for each in items if each != "…"]
    if any(low > high for low, high in ends):
        return None
    if "…" not in items:
        return ends
    if len(ends) < 3 or items.index("…") != len(items) - 2:
        return None
    (before, _), (low, high), (last, _) = ends[-3:]
    if not 0 < (step := low - before) <= last - low <= step * _MOST_LEFT_OUT or (last - low) % step:
        return None
    return [*ends[:-2], *((at, at + high - low) for at in range(low, last, step)), ends[-1]]


def as_ranges(numbers: Iterable[str]) -> str:
    """Numbers as a glob has them between brackets, such as "0-2,5" or "0,2,4,…,30"."""
    ordered = enumerate(sorted(numbers, key=int))
    runs = [[n for _, n in run] for _, run in groupby(ordered, lambda at: int(at[1]) - at[0])]
    parts = [run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    whole, short = ",".join(parts), ",".join([*parts[:3], "…", *parts[-1:]])
    return short if len(parts) > _MOST_SPELLED and _runs(short) == _runs(whole) else whole


def _below(limit: int) -> str:
    """An expression for the whole numbers below `limit`, without leading zeros. Zero has no digits."""
    digits = str(limit)
    lower = (
        f"{digits[:at]}[0-{int(digit) - 1}][0-9]{{{len(digits) - at - 1}}}"
        for at, digit in enumerate(digits)
        if digit != "0"
    )
    return f"(?:[0-9]{{0,{len(digits) - 1}}}|{'|'.join(lower)})(?![0-9])" if limit else "(?!)"


@lru_cache(maxsize=256)
def glob_matcher(glob: str) -> Callable[[str], object]:
    """A test of whether a whole name or path matches."""
    pieces = _NUMBERS.split(glob)
    expression = fnmatch.translate(_STAND_IN.join(pieces[::2]))
    for text in pieces[1::2]:
        if (runs := _runs(text)) is None:
            raise ArgumentError(
                f"[{text}] in {quote(glob)} is no range of numbers: write [10-15], [0-2,10] or [0,2,…,30]"
            )
        choices = "|".join(f"(?!{_below(low)}){_below(high + 1)}" for low, high in runs)
        expression = expression.replace(_STAND_IN, f"(?<![0-9])(?=[0-9])0*+(?:{choices})", 1)
    return re.compile(expression).match
