"""Names in the order of their layers. Most files have the alphabet's order, with layer 10 before layer 2."""

import re
from collections.abc import Iterable, Mapping
from itertools import compress, count, repeat
from operator import le, ne
from string import ascii_letters, digits
from typing import TypeVar

from ckptio._core.caching import cached_attribute
from ckptio._core.collector import collector_paused

# Each matches up to the last such number. A layer's is as in `layers.3.mlp`, `layer_3` or `block3/kernel`.
_LAYER = re.compile(r".*(?=[0-9])(?:(?<![^./_])[0-9]++(?![^./_])|(?<![0-9])[0-9]++(?=[./]))", re.DOTALL)
# In the alphabet's order, which nobody chose, that of `w10` counts too. In another, `float32` stays put.
_ANY = re.compile(r".*(?<![0-9])[0-9]++(?![^./_])", re.DOTALL)
_LONGEST = 256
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
    up_to_number = (_ANY if all(map(le, names, names[1:])) else _LAYER).match
    families: dict[str, _Key] = {}

    def key_of(start: str, at: int) -> _Key:
        """For each number in the start of a name: the place where its family began, and the number."""
        if (head := up_to_number(start, 0, _LONGEST)) is None:
            return ()
        family = head[0].rstrip(digits)
        if (outer := families.get(family)) is None:
            outer = families[family] = (*key_of(family, at), at)
        return *outer, int(head[0][len(family) :])

    # Neighbours that differ only after their last number move as one, which saves most of the work.
    starts = list(map(str.rstrip, names, repeat(_AFTER_NUMBERS)))
    cuts = [*compress(count(), map(ne, starts, [None, *starts])), len(names)]
    found = [key_of(names[at][: len(starts[at]) + 1], at) for at in cuts[:-1]]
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


class LayerOrder:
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
