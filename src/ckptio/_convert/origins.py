"""What a plan notes of its inputs, so that a run spares them and a later one can tell how they changed."""

from collections.abc import Iterable, Set
from contextlib import suppress

from ckptio._addresses.chains import Chain
from ckptio._core.errors import StorageError
from ckptio._records.records import Origin
from ckptio._repo import filenames
from ckptio._repo.inputs import Input, WeightFiles
from ckptio._repo.model import Model
from ckptio._storage.store import File, Listing, Location


def _plain(name: str) -> str:
    """A local file's name may not be Unicode, and a record must be."""
    return name.encode(errors="backslashreplace").decode()


def _path_of(file: File, folder: Location) -> str:
    """Its path from the folder, or else its name. It is taken from the URL, which has no secrets."""
    own, top = (Chain.parse(each.url).link for each in (file, folder))
    top = top if top.endswith("/") else f"{top}/"
    return _plain(own.removeprefix(top) if own.startswith(top) else own.rpartition("/")[2])


def _origin(weights: WeightFiles, source: Input, read: Set[str]) -> Origin:
    files = [file for file in weights.files if not file.path.endswith(".json")]
    folder = files[0].location.parent if files else weights.folder
    listing = (weights.listing or source.listing) if folder == weights.folder else None
    if listing is None and len(files) > 1:  # Only a listing gives the times.
        with suppress(StorageError):
            listing = folder.list()
    listed = (listing or Listing()).files
    own = {
        _path_of(file, folder): listed.get(file.name) or file.pin
        for file in files
        if file.name in listed or file.url in read
    }
    return Origin(own, sorted(set(map(_plain, filenames.weights_among(listed))) - own.keys()))


def origins(model: Model, read: Iterable[Location]) -> dict[str, Origin]:
    """A file that is neither listed nor `read` is left out, as its version would cost a request."""
    source, urls = model.source, {location.url for location in read}
    return {name: _origin(each, source, urls) for name, each in source.weights.items()} if source else {}


def inputs_in(folder: Location, inputs: Iterable[Input]) -> set[str]:
    """The paths from the destination's folder of the repos among the inputs that lie in it."""
    paths = (folder.path_to(each.folder) for each in inputs if each.is_repo)
    return {path for path in paths if path is not None}
