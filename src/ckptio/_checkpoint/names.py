"""Finding tensors by name."""

import fnmatch
import heapq
import re
from collections.abc import Collection, Iterable

from ckptio._model.errors import ArgumentError, quote, quote_list

_MOST_COMPARED = 500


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


def matching(globs: str | Iterable[str], names: Collection[str]) -> set[str]:
    """The names that any glob matches. A name also matches itself, brackets and all."""
    found: set[str] = set()
    for glob in [globs] if isinstance(globs, str) else globs:
        if not isinstance(glob, str):
            raise TypeError(
                f"a glob is a string, not a {type(glob).__name__}: for a list, write select(*globs)"
            )
        matches = [glob] if glob in names else list(filter(re.compile(fnmatch.translate(glob)).match, names))
        if not matches:
            raise ArgumentError(f"no tensor matches {quote(glob)}{nearest(glob, names)}")
        found.update(matches)
    return found
