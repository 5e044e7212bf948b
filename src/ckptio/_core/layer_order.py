"""Names in the order of their layers. Most files have the alphabet's order, with layer 10 before layer 2."""

import re
from collections.abc import Iterable, Mapping
from itertools import compress, count, repeat
from operator import ne
from string import ascii_letters, digits
from typing import TypeVar

from ckptio._core.caching import cached_attribute
from ckptio._core.collector import collector_paused

# A layer's number ends a word, as in `layers.3.mlp` and `block3/kernel`, and unlike the first of `conv3x3`.
_UP_TO_LAST_NUMBER = re.compile(r"(?:[^0-9]*+(?:[0-9]++[^0-9./_]++[^0-9]*+)*+[0-9]{1,18}+){0,8}+")
_AFTER_NUMBERS = f"{ascii_letters}._/"

T = TypeVar("T")
_Key = tuple[int, ...]


@collector_paused()
def in_layer_order(names: Iterable[str]) -> list[str]:
    """The names, with those that start alike in the order of the number that follows.

    If they already are, nothing moves. Otherwise each such family is gathered where its first name was,
    and all else keeps its order.
    """
    names = list(names)
    keys: dict[str, _Key] = {"": ()}
    families: dict[str, _Key] = {}

    def key_of(start: str, at: int) -> _Key:
        """For each number in the start of a name: the place where its family began, and the number."""
        head = _UP_TO_LAST_NUMBER.match(start)[0]  # type: ignore[index]
        if (key := keys.get(head)) is None:
            family = head.rstrip(digits)
            if (outer := families.get(family)) is None:
                outer = families[family] = (*key_of(family, at), at)
            key = keys[head] = (*outer, int(head[len(family) :]))
        return key

    # Neighbours that differ only after their last number move as one, which saves most of the work.
    starts = list(map(str.rstrip, names, repeat(_AFTER_NUMBERS)))
    cuts = [*compress(count(), map(ne, starts, [None, *starts])), len(names)]
    found = [key_of(starts[at], at) for at in cuts[:-1]]
    if _ascend(found):
        return names
    runs = sorted([(*key, start, stop) for key, start, stop in zip(found, cuts, cuts[1:])])
    return [name for run in runs for name in names[run[-2] : run[-1]]]


def _ascend(keys: Iterable[_Key]) -> bool:
    """Whether no family's numbers ever go down."""
    highest: dict[_Key, int] = {}
    for key in keys:
        for at in range(1, len(key), 2):
            if highest.get(family := key[:at], 0) > key[at]:
                return False
            highest[family] = key[at]
    return True


class Order:
    """The order in which a checkpoint iterates, and the way back to that of its files.

    A loop over a checkpoint must build what a conversion has already written, which has the files' order.
    """

    def __init__(self) -> None:
        self._given: list[str] = []
        self._stored: list[str] = []
        self.differs = False
        """Whether the names have been given, and in another order than the files'."""

    def of(self, names: Iterable[str]) -> list[str]:
        """`names` are the checkpoint's, in the files' order, and the same in every call."""
        if not self._given:
            self._stored = list(names)
            self._given = in_layer_order(self._stored)
            self.differs = self._given != self._stored
        return self._given

    @cached_attribute
    def _positions(self) -> list[dict[str, int]]:
        return [{name: at for at, name in enumerate(each)} for each in (self._given, self._stored)]

    def restored(self, values: Mapping[str, T], origins: Mapping[str, str]) -> Mapping[str, T]:
        """`values` in the files' order, if they come in the order given. Those of unknown names stay put.

        `origins` has the name of the tensor from which a value was made, which tells through a renaming.
        """
        if not self.differs:
            return values
        names, (turns, places) = list(values), self._positions
        for old in ([origins.get(name, name) for name in names], names):
            slots = [at for at, name in enumerate(old) if name in turns]
            if (taken := [turns[old[at]] for at in slots]) == sorted(taken):
                moved = dict(zip(slots, sorted(slots, key=lambda at: places[old[at]])))
                return {(name := names[moved.get(at, at)]): values[name] for at in range(len(names))}
        return values
