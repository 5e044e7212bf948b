"""Byte counts as people write them."""

import operator
import re
from fractions import Fraction

from ckptio._core.errors import ArgumentError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d{1,30})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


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
