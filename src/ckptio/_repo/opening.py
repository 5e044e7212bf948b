"""`ckptio.open`."""

from collections.abc import Set
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._checkpoint.state import State, scales_of
from ckptio._formats import registry
from ckptio._model.errors import warn
from ckptio._model.limits import Limits
from ckptio._model.log import log
from ckptio._repo import filenames
from ckptio._repo.discovery import Discovery
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, Url, locate


def open_at(location: Location, format: str | None = None, hidden: Set[str] = frozenset()) -> Checkpoint:
    log.info("opening %s", location.url)
    origin, contents = Discovery(format, hidden).open(location)
    store = origin.location.store
    scales = tuple(scales_of(each.tensors, each.scheme, store.limits) for each in origin.models.values())
    about = contents.skipped, contents.metadata
    return from_state(State(contents.tensors, store.limits, [store], *about, origin=origin, scales=scales))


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


def open_adapter(url: Url, options: Options | None, limits: Limits | None) -> Checkpoint:
    """A folder may hold a base model too, which would otherwise be the one to open."""
    location = locate(url, options, limits)
    checkpoint = open_at(location)
    model = state_of(checkpoint).models.get("")
    if model and model.listing and not model.is_adapter:
        names = filenames.weights_among(model.listing.files)
        if own := [name for name, parsed in names.items() if parsed.stem == filenames.ADAPTER_STEM]:
            return open_at(location / min(own, key=lambda name: names[name].precedence()))
    return checkpoint
