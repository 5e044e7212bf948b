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
_RUNS = re.compile(rf"{_RUN}(?:,(?:{_RUN}|…))*")
# Beside a digit, as in `1[0-35]`, brackets hold characters.
_BRACKETS = re.compile(r"(?<![0-9\]\[])\[([^\[\]]+)\](?![0-9\[])")
_TWO_DIGITS = re.compile(r"[0-9]{2}")
_CHARACTERS = re.compile(r"!?(?:\w(?:-\w)?|, ?|[/'\"]|\.(?!\.))+")
_SPACES = re.compile(r"(?<=[0-9]) +(?=[0-9])")
_BETWEEN_LEVELS = "./_"
_MOST_SPELLED, _MOST_LEFT_OUT = 6, 10_000
# No text holds a lone surrogate of this kind, so it can stand for a range while `fnmatch` does the rest.
_STAND_IN = "\ud800"


def _runs(text: str) -> list[Run] | None:
    """The runs in "0-2,5". An ellipsis continues in equal steps. None if the text makes no sense."""
    text = _SPACES.sub(",", text).replace(" ", "").replace("...", "…")
    if not _RUNS.fullmatch(text):
        return None
    items = text.split(",")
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


def _holds_characters(text: str, *, is_level: bool) -> bool:
    """Whether brackets hold a set, as in `[qk]`, `[0-3]` and `fc[12]`. So does `[01]`, being no number."""
    if not re.search("[0-9]", text):
        return True
    if not _TWO_DIGITS.search(text):
        return bool(_CHARACTERS.fullmatch(text) or re.search("[a-zA-Z]", text))
    digits = text.removeprefix("!")
    return digits.isalnum() and (not is_level or (digits[0] == "0" and list(digits) == sorted(set(digits))))


def _numbers(text: str, glob: str) -> str:
    """An expression for the numbers between two brackets."""
    if text.isdecimal():
        raise ArgumentError(
            f"[{text}] in {quote(glob)} may be one number or several: write {text} or [{','.join(text)}]"
        )
    if (runs := _runs(text)) is None:
        raise ArgumentError(
            f"{quote(f'[{text}]')} in {quote(glob)} is no range of numbers: "
            "write [10-15], [0-2,10] or [0,2,…,30]"
        )
    choices = "|".join(f"(?!{_below(low)}){_below(high + 1)}" for low, high in runs)
    return f"(?<![0-9])(?=[0-9])0*+(?:{choices})"


@lru_cache(maxsize=256)
def glob_matcher(glob: str) -> Callable[[str], object]:
    """A test of whether a whole name or path matches."""
    ranges = []

    def set_aside(match: re.Match[str]) -> str:
        sides = glob[: match.start()][-1:], glob[match.end() :][:1]
        if _holds_characters(match[1], is_level=all(side in _BETWEEN_LEVELS for side in sides)):
            return match[0]
        ranges.append(_numbers(match[1], glob))
        return _STAND_IN

    expression = fnmatch.translate(_BRACKETS.sub(set_aside, glob))
    for each in ranges:
        expression = expression.replace(_STAND_IN, each, 1)
    return re.compile(expression).match
