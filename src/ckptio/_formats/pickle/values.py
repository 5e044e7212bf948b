"""What a pickle is read into, beside None, numbers, text, bytes, tuples and lists.

These values may be cyclic, shared 2**60 times over or nested a million deep. Never hash, compare or
`repr` one before its type is known.
"""

from typing import Any

from msgspec import Struct

from ckptio._core.errors import FormatError


def malformed(what: str) -> FormatError:
    return FormatError(f"the pickle is damaged: it holds a malformed {what}. Download or copy the file again")


class Global(str):
    """The dotted name of a class, function or constant."""

    __slots__ = ()


class Pairs(list[Any]):
    """A dict, as key, value, key, value. Unhashed keys can neither collide nor recurse."""

    __slots__ = ()

    def by_name(self) -> dict[str, Any]:
        """The entries whose keys are text."""
        return {key: value for key, value in zip(self[::2], self[1::2]) if type(key) is str}


# Neither struct may have gc=False: only collected types are freed without recursion.
class Call(Struct, eq=False):
    """The object that calling `name` would have made, with all that was done to it afterwards."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    pairs: Pairs | None = None
    items: list[Any] | None = None


class Persistent(Struct, eq=False):
    """A reference to something kept outside the pickle."""

    id: Any
