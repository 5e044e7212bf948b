"""Regular expressions from a stranger's config, which Python cannot run with a time limit."""

import re
from collections.abc import Callable

from ckptio._core.errors import PlanError, quote

_MOST_REPEATS, _LONGEST_NAME = 4, 200
# A repeated group, or one of many optional ones, can take exponential time.
_REPEATED_GROUP, _REPEAT = re.compile(r"(?<!\\)\)[*+{]"), re.compile(r"(?<!\\)(?<!\\d)[*+{]")
_CHOICE = re.compile(r"(?<![\\(])\?|\((?=[^()]*\|)")


def matcher(pattern: str) -> Callable[[str], bool]:
    """Patterns for the names of modules are simple, and one that could take long is refused."""
    is_slow = (
        len(_REPEAT.findall(pattern)) > _MOST_REPEATS or len(_CHOICE.findall(pattern)) > 2 * _MOST_REPEATS
    )
    if is_slow or _REPEATED_GROUP.search(pattern):
        raise PlanError(f"the config's pattern {quote(pattern)} repeats too much to be matched safely")
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise PlanError(
            f"the config's pattern {quote(pattern)} is not a regular expression: {error}"
        ) from None
    return lambda name: expression.fullmatch(name[-_LONGEST_NAME:]) is not None


def fullmatch(pattern: str, name: str) -> bool:
    return matcher(pattern)(name)
