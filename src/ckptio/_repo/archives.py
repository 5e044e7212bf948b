"""Opening the model in an archive, as a repo in a folder."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ckptio._core.errors import FormatError, quote_list
from ckptio._core.notes import Note, noted
from ckptio._formats.diagnose import MEGATRON_RANK
from ckptio._formats.foreign import IsArchive
from ckptio._repo import filenames
from ckptio._repo.folder import StoredFolder
from ckptio._repo.folder_map import EmptyArchive, FolderMap, Kind
from ckptio._repo.inputs import Input, WeightFiles
from ckptio._repo.steps import steps_among, steps_of_a_run
from ckptio._storage.archives import ArchivedFile, mounted
from ckptio._storage.store import File, Location

OpenFolder = Callable[[StoredFolder, str | None, str | None], Input]
"""From a folder, a format and the file to open, either of which may be None."""


def _maps(root: Location) -> dict[str, FolderMap]:
    """Each folder that has something to open, by its path."""
    paths = dict.fromkeys(path.rpartition("/")[0] for path in root.paths())
    maps = {path: StoredFolder(root / path).classify(None) for path in paths if "/." not in f"/{path}"}
    return {
        path: each
        for path, each in maps.items()
        if each.kind not in (Kind.NONE, Kind.UNSUPPORTED) or each.entry or each.foreign_entries
    }


def _rank(path: str, found: FolderMap) -> int:
    """The lowest is likeliest to be the model: then comes what training left, and last what may be data."""
    is_data = found.kind in (Kind.NONE, Kind.UNSUPPORTED) and not found.foreign_entries
    return 2 if is_data else int(any(map(filenames.is_leftover_folder, path.split("/"))))


def _last_step(maps: dict[str, FolderMap]) -> str | None:
    """The last, if they are the steps of one run, or the versions of one model for TensorFlow Serving."""
    paths = {path.rpartition("/")[2]: path for path in maps}
    steps = (steps_of_a_run if all(each.mark for each in maps.values()) else steps_among)(paths)
    runs = {(paths[name].removesuffix(name), step.series) for name, step in steps.items()}
    if len(steps) < len(maps) or len(runs) > 1:
        return None
    return paths[max(steps, key=lambda name: steps[name].numbers)]


def _choose(maps: dict[str, FolderMap], root: Location, url: str) -> tuple[str, list[Note]]:
    """Of the likeliest folders, the one that has all the others below it."""
    ranks = {path: _rank(path, each) for path, each in maps.items()}
    best = min(ranks.values())
    likely = {path for path, rank in ranks.items() if rank == best}

    def is_below_another(path: str) -> bool:
        return bool(path) and ((above := path.rpartition("/")[0]) in likely or is_below_another(above))

    tops = sorted(path for path in likely if not is_below_another(path))
    if len(tops) == 1:
        return tops[0], []
    shown = [f"{path}/" for path in tops]
    if last := _last_step({path: maps[path] for path in tops}):
        text = f"{url} holds several steps ({quote_list(shown)}), and the last was taken"
        return last, [noted("weights-beside", text, shown)]
    whose = " of Megatron, which ckptio does not join" if MEGATRON_RANK.search(tops[0]) else ""
    raise FormatError(
        f"{url} holds several models or ranks{whose} ({quote_list(shown)}): name one, as in "
        f"{(root / tops[0]).url}"
    )


def _home_of(folder: Location) -> Location:
    """The folder of a model's other files: its own if it has a config, or else the nearest with any files."""
    top, is_described = folder, StoredFolder(folder).classify(None).is_described
    while top.path and not is_described:
        top = top.parent
        if (listing := top.list()) and any(not name.startswith(".") for name in listing.files):
            return top
    return folder


def _add_checksums(weights: WeightFiles) -> None:
    """Have a deep check use a zip's CRCs, for files that have none of their own."""
    own, members = weights.contents.checksums, [f for f in weights.files if isinstance(f, ArchivedFile)]
    weights.contents.checksums = lambda: own() or [each for file in members for each in file.checksums()]


def _left_out(named: StoredFolder, archive: File, root: Location, home: Location) -> Iterator[Note]:
    """A note for each file that is not below the model's `home`, in the archive or beside it."""
    for path in root.paths() if home.path and home.store is root.store else ():
        if not path.startswith(f"{home.path}/"):
            yield noted("left-out", "in the archive, but outside the model's folder", [path])
    if archive.location != named.location and (listing := named.listing):
        for path in (*listing.files, *(f"{name}/" for name in listing.folders)):
            if path != archive.name:
                yield noted("left-out", "beside the archive, which is a repo by itself", [path])


def _open_inside(
    folder: StoredFolder, found: IsArchive, format: str | None, open_folder: OpenFolder
) -> Input:
    try:
        inner = open_folder(folder, format, next(filter(folder.find, found.members), None))
    except IsArchive as nested:
        return open_archive(folder, nested, format, open_folder)
    weights = inner.weights.get("") if inner.folder == folder.location else None
    if weights and not weights.foreign_format and (home := _home_of(folder.location)) != inner.folder:
        inner.folder, inner.listing, weights.folder, weights.listing = home, None, home, None
    for each in inner.weights.values():
        _add_checksums(each)
    return inner


def open_archive(named: StoredFolder, found: IsArchive, format: str | None, open_folder: OpenFolder) -> Input:
    """The repo in an archive, which is the file that was `named`, or the one model in that folder."""
    archive, format = found.source, None if format == found.format else format
    assert isinstance(archive, File)
    maps = _maps(root := mounted(archive, found.kind))
    while maps:
        path, notes = _choose(maps, root, archive.url)
        inner = _open_inside(StoredFolder(root / path), found, format, open_folder)
        if any(each.contents.tensors or each.contents.skipped for each in inner.weights.values()):
            notes += [*inner.notes, *_left_out(named, archive, root, inner.folder)]
            return replace(inner, location=named.location, notes=notes, archives=[archive, *inner.archives])
        del maps[path]  # A file such as `label_map.pt` may have no tensors.
    held = quote_list(root.paths()) or "nothing"
    error = EmptyArchive(f"{archive.url} is an archive with no weights that ckptio reads: it holds {held}")
    error.top = root
    raise error
