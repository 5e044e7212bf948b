"""Finding tensors by name."""

import heapq
import re
from collections import Counter, UserString
from collections.abc import Callable, Collection, Iterable
from itertools import islice

from ckptio._core.caching import cached_attribute
from ckptio._core.errors import ArgumentError, quote, quote_list
from ckptio._core.globs import glob_matcher
from ckptio._core.sizes import counted

_MOST_COMPARED, _DEEPEST_PREFIX = 500, 8


class LazyText(UserString):
    """A message that is made only if somebody looks at it. Most who catch a `KeyError` never do."""

    def __init__(self, text: Callable[[], str] | str) -> None:
        self._text = text

    @cached_attribute
    def data(self) -> str:
        return self._text() if callable(self._text) else self._text

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self.data,)


def nearest(name: str, names: Collection[str]) -> str:
    """The end of a message about a missing name."""
    from difflib import get_close_matches

    # difflib is too slow for a whole large checkpoint, so shared words narrow the field first.
    words = set(name.split("."))
    likely = heapq.nlargest(
        _MOST_COMPARED, names, key=lambda other: len(words.intersection(other.split(".")))
    )
    close = get_close_matches(name[:200], [other[:200] for other in likely], n=3, cutoff=0.3) or likely[:3]
    return f"; the nearest names are {quote_list(close)}" if close else "; the checkpoint has no tensors"


def matches(glob: str, names: Collection[str]) -> list[str]:
    """The names that the glob matches. A name also matches itself, brackets and all."""
    if not isinstance(glob, str):
        raise TypeError(f"a glob is a string, not a {type(glob).__name__}: for a list, write select(*globs)")
    return [glob] if glob in names else list(filter(glob_matcher(glob), names))


def matching(globs: str | Iterable[str], names: Collection[str]) -> set[str]:
    """The names that any glob matches. A glob that matches none is an error."""
    found: set[str] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        if not (matched := matches(glob, names)):
            raise ArgumentError(f"no tensor matches {quote(glob)}{nearest(glob, names)}")
        found.update(matched)
    return found


def _prefixes(longer: Iterable[str], shorter: Collection[str]) -> Counter[str]:
    """For each prefix, how many of the longer names it turns into shorter ones when it is removed."""
    return Counter(
        name[: dot.start()]
        for name in longer
        for dot in islice(re.finditer(r"\.", name), _DEEPEST_PREFIX)
        if name[dot.end() :] in shorter
    )


def alignment(a: Collection[str], b: Collection[str], a_name: str, b_name: str | None) -> str:
    """Advice if most names differ only by a prefix, or else nothing. A side with no name is not edited."""
    if not (only_a := set(a).difference(b)) or not (only_b := set(b).difference(a)):
        return ""
    options = []
    for prefix, count in _prefixes(sorted(only_a), only_b).most_common(1):
        options.append((count, f"{a_name}.subtree({quote(prefix)})"))
    for prefix, count in _prefixes(sorted(only_b), only_a).most_common(1):
        added = f"{a_name}.rename(lambda name: {quote(prefix + '.')} + name)"
        options.append((count, f"{b_name}.subtree({quote(prefix)})" if b_name else added))
    if len(tops := {name.partition(".")[0] for name in only_a}) == 1:
        (old,) = tops
        bare = {name.partition(".")[2] for name in only_a}
        for prefix, count in _prefixes(sorted(only_b), bare).most_common(1):
            swapped = f"lambda name: name.replace({quote(old + '.')}, {quote(prefix + '.')}, 1)"
            options.append((count, f"{a_name}.rename({swapped})"))
    count, call = max(options, key=lambda option: option[0], default=(0, ""))
    if count <= max(len(a) - len(only_a), min(len(only_a), len(only_b)) // 2):
        return ""
    return f"The names of {counted(count, 'tensor')} differ only by a prefix: {call} lines them up"


def missing(name: str, names: Collection[str]) -> str:
    """The message for a name that is not among `names`."""
    module = name.removesuffix(".")
    if below := sum(other.startswith(f"{module}.") for other in names):
        return (
            f"{quote(name)} is a module of {counted(below, 'tensor')}, and not a tensor: "
            f"use .subtree({quote(module)})"
        )
    return f"there is no tensor {quote(name)}{nearest(name, names)}"
