"""What a plan notes of its inputs, so that a run spares them and a later one can tell how they changed."""

from collections.abc import Iterable
from contextlib import suppress

from ckptio._core.errors import StorageError
from ckptio._records.records import Origin
from ckptio._repo import filenames
from ckptio._repo.inputs import Input, WeightFiles
from ckptio._repo.model import Model
from ckptio._storage.store import Listing, Location


def _origin(weights: WeightFiles, source: Input) -> Origin:
    files = [file for file in weights.files if not file.path.endswith(".json")]
    folder = files[0].location.parent if files else weights.folder
    listing = (weights.listing or source.listing) if folder == weights.folder else None
    if listing is None and len(files) > 1:  # Only a listing gives the times.
        with suppress(StorageError):
            listing = folder.list()
    listed = (listing or Listing()).files
    own = {file.location.name: listed.get(file.location.name) or file.pin for file in files}
    return Origin(own, sorted(filenames.weights_among(listed.keys() - own.keys())))


def origins(model: Model) -> dict[str, Origin]:
    source = model.source
    return {name: _origin(each, source) for name, each in source.weights.items()} if source else {}


def inputs_in(folder: Location, inputs: Iterable[Input]) -> set[str]:
    """The paths from the destination's folder of the repos among the inputs that lie in it."""
    paths = (folder.path_to(each.folder) for each in inputs if each.is_repo)
    return {path for path in paths if path is not None}
