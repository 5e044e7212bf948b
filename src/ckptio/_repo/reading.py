"""What is at a location, as the plain value that a `Checkpoint` holds."""

from collections.abc import Set

from ckptio._checkpoint.state import State, scales_of
from ckptio._model.log import log
from ckptio._repo import filenames
from ckptio._repo.discovery import Discovery
from ckptio._storage.store import Location


def state_at(location: Location, format: str | None = None, hidden: Set[str] = frozenset()) -> State:
    log.info("opening %s", location.url)
    origin, contents = Discovery(format, hidden).open(location)
    store = origin.location.store
    scales = tuple(scales_of(each.tensors, each.scheme, store.limits) for each in origin.models.values())
    about = contents.skipped, contents.metadata
    return State(contents.tensors, store.limits, [store], *about, origin=origin, scales=scales)


def adapter_files(state: State) -> list[str]:
    """The names of an adapter's weights that lie beside this model, the likeliest first."""
    model = state.models.get("")
    names = filenames.weights_among(model.listing.files if model and model.listing else ())
    own = (name for name, parsed in names.items() if parsed.stem == filenames.ADAPTER_STEM)
    return sorted(own, key=lambda name: names[name].precedence())


def adapter_at(location: Location) -> State:
    """A folder may hold a base model too, which would otherwise be the one to open."""
    state = state_at(location)
    own = adapter_files(state)
    return state_at(location / own[0]) if own and not state.models[""].is_adapter else state
