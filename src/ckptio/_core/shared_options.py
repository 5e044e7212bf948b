"""The storage options of one side of a command."""

from collections.abc import Mapping, Sequence
from typing import Any


class SharedOptions(dict[str, Any]):
    """Its items are all that the side may get. The `shared` ones may turn out to be for another place."""

    shared: Mapping[str, Any]
    """Those that were given for the whole command."""
    own: Mapping[str, Any]
    beside: Sequence[str]
    """The command's places that the call which gets these options is not told of."""
