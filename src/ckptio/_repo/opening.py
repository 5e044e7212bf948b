"""`ckptio.open`."""

from collections.abc import Set
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._formats import registry
from ckptio._model.errors import warn
from ckptio._model.limits import Limits
from ckptio._repo.reading import state_at
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, Url, locate


def open_at(location: Location, format: str | None = None, hidden: Set[str] = frozenset()) -> Checkpoint:
    return from_state(state_at(location, format, hidden))


def open(
    url: Url,
    *,
    format: str | None = None,
    storage_options: Options | None = None,
    filesystem: Any = None,
    limits: Limits | None = None,
) -> Checkpoint:
    """List a file, a folder, an index or a Hub repo from its headers. No tensor data is read."""
    if format is not None:
        registry.named(format)
    checkpoint = open_at(locate(url, storage_options, limits, filesystem), format)
    origin = state_of(checkpoint).origin
    for note in origin.notes if origin else ():
        warn(note)
    return checkpoint
