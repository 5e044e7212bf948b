"""Added tokens that can overlap in a text, where transformers and llama.cpp would take different ones.

transformers takes the leftmost, and all those that are not `normalized` before the rest. llama.cpp takes the
longest, wherever it is.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import cache

from ckptio._core.errors import quote
from ckptio._edits.llama_cpp.families import LostInGguf

_LONGEST = 512
"""The work grows with the square of a token's length."""


def _size(token: str) -> int:
    return len(token.encode(errors="replace"))


def _is_run(token: str) -> bool:
    return len(set(token)) == 1


def _clashes(is_late: Mapping[str, bool]) -> Iterator[tuple[str, str]]:
    ordered, starts = sorted(is_late), {token[0] for token in is_late}
    early_lengths = sorted({len(token) for token, late in is_late.items() if not late})

    @cache
    def going_on(start: str) -> list[str]:
        """The shortest and the longest of each kind among the tokens that have more after this `start`."""
        low, high = (bisect_left(ordered, start + end) for end in ("\0", "\U0010ffff"))
        kinds: dict[tuple[bool, bool], list[str]] = {}
        for token in sorted(ordered[low:high], key=_size):
            kinds.setdefault((is_late[token], _is_run(token)), []).append(token)
        # One of them may be the token that they are compared with.
        return [token for each in kinds.values() for token in each[:2] + each[-2:]]

    for left, late in is_late.items():
        for at in (at for at, letter in enumerate(left) if letter in starts):
            inside = (left[at : at + length] for length in (early_lengths if late else ()))
            yield from ((left, each) for each in inside if is_late.get(each) is False)
            for right in going_on(left[at:]) if at else ():
                if late == is_late[right] and _is_run(left) and _is_run(right):
                    continue  # Both cut a run of one character from its start, longest first.
                taken, other = (right, left) if late and not is_late[right] else (left, right)
                if left != right and _size(taken) <= _size(other):
                    yield left, right


def check_overlaps(is_normalized: Mapping[str, bool]) -> None:
    """`is_normalized` has every token that is looked for in a text before it is cut into words."""
    if len(longest := max(is_normalized, key=len, default="")) > _LONGEST:
        raise LostInGguf(f"its added token {quote(longest)} has over {_LONGEST} characters")
    for left, right in _clashes(is_normalized):
        raise LostInGguf(
            f"its added tokens {quote(left)} and {quote(right)} can overlap in a text, and llama.cpp would "
            "then take another of them than transformers does"
        )
