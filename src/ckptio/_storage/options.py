"""Checking the storage options that our own stores read."""

import os
from collections.abc import Mapping
from typing import Any

from ckptio._core.errors import ArgumentError

TEXT = (str,), "text"
TABLE = (Mapping,), "a dict, which on the command line is NAME.KEY=VALUE"
VERIFY = (bool, str, os.PathLike), "true, false or the path of a CA bundle"
SWITCH = (int,), "true or false"


def checked(options: Mapping[str, Any], **kinds: tuple[tuple[type, ...], str]) -> dict[str, Any]:
    """The options that are set, once those named in `kinds` are known to be of their kind."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, (types, wanted) in kinds.items():
        if name in given and not isinstance(given[name], types):
            # The value may be a secret.
            raise ArgumentError(f"the storage option {name} takes {wanted}")
    return given
