"""Doubts: the warnings that put a result in question."""

import warnings
from collections.abc import Iterable

from ckptio._model.errors import PlanError


class Doubt(str):
    """A note of this kind, in a list that also has ordinary ones."""


class DoubtWarning(UserWarning):
    """It lets the command line hold doubts back, to print them last."""


def doubts_among(notes: Iterable[str]) -> list[str]:
    return [str(note) for note in notes if isinstance(note, Doubt)]


def refuse_doubts(doubts: Iterable[str]) -> None:
    if text := "; ".join(doubts):
        raise PlanError(f"the result is in doubt, which --strict (strict=True) refuses: {text}")


def warn_all(messages: Iterable[str], doubts: Iterable[str]) -> None:
    doubtful = set(doubts)
    for message in messages:
        warnings.warn(message, DoubtWarning if message in doubtful else UserWarning, stacklevel=2)
