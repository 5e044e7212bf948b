"""Where in an archive the model is."""

from collections.abc import Iterator

from ckptio._core.errors import FormatError, quote_list
from ckptio._core.notes import Note, noted
from ckptio._repo.classify import EmptyArchive, Kind
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import WeightFiles
from ckptio._repo.steps import steps_among, steps_of_a_run
from ckptio._storage.archives import ArchivedFile, mounted
from ckptio._storage.store import File, Location


def _paths(root: Location) -> list[str]:
    return [path for path, _ in root.store.walk(root.path)]


def _has_model(folder: StoredFolder) -> bool:
    found = folder.classify(None)
    return found.kind not in (Kind.NONE, Kind.UNSUPPORTED) or bool(found.entry or found.foreign_entries)


def _last_step(folders: list[StoredFolder]) -> StoredFolder | None:
    """The last, if they are the steps of one run, or the versions of one model for TensorFlow Serving."""
    by_name = {each.location.name: each for each in folders}
    is_served = all(each.classify(None).mark for each in folders)
    steps = (steps_of_a_run if is_served else steps_among)(by_name)
    runs = {(by_name[name].location.parent, step.series) for name, step in steps.items()}
    if len(steps) < len(folders) or len(runs) > 1:
        return None
    return by_name[max(steps, key=lambda name: steps[name].numbers)]


def candidates(archive: File, kind: str) -> Iterator[tuple[StoredFolder, list[Note]]]:
    """From the top down, the folder at each depth that seems to hold a model. Going past the last raises."""
    root = mounted(archive, kind)
    level = [StoredFolder(root)]
    while level:
        found = list(filter(_has_model, level))
        paths = [f"{each.location.path}/" for each in found]
        if len(found) == 1:
            yield found[0], []
        elif found and (last := _last_step(found)):
            text = f"{archive.url} holds several steps ({quote_list(paths)}), and the last was taken"
            yield last, [noted("weights-beside", text, paths)]
        elif found:
            whose = " of Megatron, which ckptio does not join" if "_rank_" in paths[0] else ""
            raise FormatError(
                f"{archive.url} holds several models or ranks{whose} ({quote_list(paths)}): name one, as in "
                f"{found[0].location.url}"
            )
        below = ((each, name) for each in level for name in (each.listing.folders if each.listing else ()))
        level = [each / name for each, name in below if not name.startswith(".")]
    held = quote_list(_paths(root)) or "nothing"
    error = EmptyArchive(f"{archive.url} is an archive with no weights that ckptio reads: it holds {held}")
    error.top = root
    raise error


def home_of(folder: Location) -> Location:
    """The folder of a model's other files: its own if it has a config, or else the nearest with any files."""
    top = folder
    while top.path and not StoredFolder(folder).classify(None).is_described:
        top = top.parent
        if (listing := top.list()) and any(not name.startswith(".") for name in listing.files):
            return top
    return folder


def add_checksums(weights: WeightFiles) -> None:
    """Have a deep check use a zip's CRCs, for files that have none of their own."""
    own, members = (
        weights.contents.checksums,
        [file for file in weights.files if isinstance(file, ArchivedFile)],
    )
    weights.contents.checksums = lambda: own() or [each for file in members for each in file.checksums()]


def outside(home: Location, member: Location) -> Iterator[Note]:
    """A note for each file of the archive with this `member` that is not below the model's folder."""
    for path in _paths(Location(home.store, "")) if home.path and home.store is member.store else ():
        if not path.startswith(f"{home.path}/"):
            yield noted("left-out", "in the archive, but outside the model's folder", [path])


def beside(archive: File, named: StoredFolder) -> Iterator[Note]:
    """A note for all else in the folder that was `named`, where that holds the archive."""
    if archive.location != named.location and (listing := named.listing):
        for path in (*listing.files, *(f"{name}/" for name in listing.folders)):
            if path != archive.location.name:
                yield noted("left-out", "beside the archive, which is a repo by itself", [path])
