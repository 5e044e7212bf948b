"""`--rename`: new names from a mapping, a function or regular expressions."""

import re
from collections.abc import Callable, Mapping, Sequence

from ckptio._checkpoint.checkpoint import Checkpoint
from ckptio._model.errors import ArgumentError, quote

Renaming = Mapping[str, str] | Callable[[str], str] | Sequence[tuple[str, str]]


def _expression(pattern: str, replacement: str) -> re.Pattern[str]:
    try:
        expression = re.compile(pattern)
        expression.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise ArgumentError(f"cannot rename {quote(pattern)} to {quote(replacement)}: {error}") from None
    return expression


def _substitute(checkpoint: Checkpoint, pattern: str, replacement: str) -> Checkpoint:
    expression = _expression(pattern, replacement)
    if not any(map(expression.search, checkpoint)):
        raise ArgumentError(f"the renaming pattern {quote(pattern)} matches no tensor")
    return checkpoint.rename(lambda name: expression.sub(replacement, name))


def check_renaming(renaming: Renaming | None) -> None:
    for rule in renaming if isinstance(renaming, Sequence) else ():
        if isinstance(rule, str) or len(rule) != 2:
            raise ArgumentError("rename takes a mapping, a function or a list of (regex, new) pairs")
        _expression(*rule)


def renamed(checkpoint: Checkpoint, renaming: Renaming | None) -> Checkpoint:
    if isinstance(renaming, Mapping) or callable(renaming):
        return checkpoint.rename(renaming)
    for pattern, replacement in renaming or ():
        checkpoint = _substitute(checkpoint, pattern, replacement)
    return checkpoint
