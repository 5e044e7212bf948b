"""Byte counts and durations as people write them."""

import math
import operator
import re
from datetime import timedelta
from fractions import Fraction
from functools import lru_cache

from ckptio._core.errors import ArgumentError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"\d{1,30}(?:\.\d{1,30})?"
_SPAN = rf"({_NUMBER}) ?([smhdw]) ?"


@lru_cache(64, typed=True)
def parse_size(size: float | str) -> int:
    """A positive byte count from an integer, or from text such as "16MiB" or "5GB"."""
    count = 0
    if isinstance(size, float):
        count = int(size) if size.is_integer() else 0
    elif not isinstance(size, str):
        count = operator.index(size)
    elif match := _SIZE.fullmatch(size):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(Fraction(number) * (1024 if binary else 1000) ** power)
    if count <= 0:
        raise ArgumentError(
            f"{size!r} is not a size: give a positive count of bytes, or text such as '16MiB'"
        )
    return count


def parse_duration(duration: float | str | timedelta) -> float:
    """Seconds, from a number of them, a `timedelta`, or text such as "90s", "15m" or "1h30m"."""
    seconds = math.nan
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif not isinstance(duration, str):
        seconds = (
            duration if isinstance(duration, int | float) and not isinstance(duration, bool) else seconds
        )
    elif re.fullmatch(_NUMBER, duration):
        seconds = float(duration)
    elif re.fullmatch(f"({_SPAN})+", duration):
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(_SPAN, duration))
    if not 0 <= seconds < math.inf:
        raise ArgumentError(
            f"{duration!r} is not a duration: give seconds, or text such as '90s', '15m', '1h30m' or '2d'"
        )
    return seconds


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
