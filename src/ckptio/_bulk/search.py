"""Finding every repo and lone checkpoint under a prefix, from the names in one recursive listing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptio._core.errors import AccessDeniedError, PlanError, UnsupportedError, quote_list
from ckptio._core.notes import Note, noted
from ckptio._records.ledger import CLAIM_SUFFIX
from ckptio._repo import filenames
from ckptio._repo.classify import FolderMap, Kind, affects_classification, classify
from ckptio._repo.filenames import ADAPTER_CONFIG, CONFIG, FOLDER_INDEXES, STATE_FOLDER
from ckptio._storage.chains import Chain
from ckptio._storage.store import FileVersion, Listing, Location, is_relative
from ckptio._storage.tree import Tree, listing_in

# Beyond this many files in a folder, only those are kept that say what it is.
_MOST_PLAIN_FILES = 64


def url_below(top: Location, typed: str, path: str) -> str:
    # A URL that we print has lost its password.
    return (top / path).url if top.store.portable else Chain.parse(typed).below(path)


def ancestors(folder: str) -> Iterator[tuple[str, str]]:
    """Each folder above, nearest first, with the name of its child on the way down."""
    while folder:
        folder, _, child = folder.rpartition("/")
        yield folder, child


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


@dataclass
class Survey:
    """What lies under a prefix. Folders go by their paths from it."""

    typed: str
    root: Location
    tree: Tree | None
    """The whole listing, where asking again would cost requests."""
    listings: dict[str, Listing] = field(default_factory=lambda: {"": Listing()})
    claimed: set[str] = field(default_factory=set)
    """The folders that a conversion has written to."""
    locked: set[str] = field(default_factory=set)
    """Those that we may not list."""

    def url(self, path: str) -> str:
        return url_below(self.root, self.typed, path)

    def nothing_found(self, notes: list[Note]) -> PlanError:
        return PlanError(
            f"found no repo or checkpoint under {self.root.url}"
            + "".join(f"; {note}" for note in notes)
            + ". It must be a folder or a prefix; for one file, use ckptio ls or ckptio convert"
        )


def _local_files(
    survey: Survey, wanted: Callable[[str], bool], folder: str = ""
) -> Iterator[tuple[str, FileVersion]]:
    """Every file below a folder on a disk. Each folder costs a listing, so unwanted ones are left."""
    listing = (survey.root / folder).list() or Listing()
    yield from ((join(folder, name), info) for name, info in listing.files.items())
    for name in listing.folders:
        if name == STATE_FOLDER or wanted(join(folder, name)):
            try:
                yield from _local_files(survey, wanted, join(folder, name))
            except AccessDeniedError:
                if name not in (STATE_FOLDER, "lost+found"):
                    survey.locked.add(join(folder, name))
                    listing_in(survey.listings, join(folder, name))


def survey(typed: str, root: Location, without: str | None = None) -> Survey:
    """List the prefix, apart from hidden folders and the one at the path `without`."""
    if typed.startswith("http") and root.list() is None:
        raise UnsupportedError(f"{root.url} cannot be listed: name each checkpoint in a file, with --jobs")

    def wanted(folder: str) -> bool:
        return "/." not in f"/{folder}" and not (without and f"{folder}/".startswith(f"{without}/"))

    found = Survey(typed, root, Tree(root) if root.store.remote else None)
    for path, info in root.store.walk(root.path) if found.tree else _local_files(found, wanted):
        if found.tree:
            found.tree.add(path, info)
        folder, _, name = path.rpartition("/")
        above, _, last = folder.rpartition("/")
        if last == STATE_FOLDER and name.endswith(CLAIM_SUFFIX) and wanted(above):
            found.claimed.add(above)
        elif wanted(folder):
            files = listing_in(found.listings, folder).files
            if len(files) < _MOST_PLAIN_FILES or affects_classification(name):
                files[name] = info
    return found


class Sorted(NamedTuple):
    """What the folders of a survey come to."""

    maps: dict[str, FolderMap]
    paths: list[tuple[str, str]]
    """Of each checkpoint, and of its output."""
    weightless: list[str]
    """The folders with a config and no weights that we convert."""
    foreign: list[str]
    """Loose models of other frameworks."""
    odd: list[str]
    """The checkpoints whose paths are not plain, such as `a//b`."""
    notes: list[Note]


def _classified(survey: Survey, folder: str, in_place: bool) -> FolderMap:
    def below(name: str) -> Listing:
        return survey.listings[join(folder, name)]

    listing = survey.listings[folder]
    if in_place and folder in survey.claimed:  # What an earlier run wrote beside a model is not another one.
        own = {name: info for name, info in listing.files.items() if not filenames.has_usual_stem(name)}
        if (found := classify(Listing(own, listing.folders), below)).kind is Kind.MODEL:
            return found
    return classify(listing, below)


def _is_optimizer(folder: str, maps: dict[str, FolderMap]) -> bool:
    """Whether the folder holds an optimizer's state, which trainers save in the same formats as the model."""
    # Outside a step, a folder above may be a project that is named after its subject.
    is_optimizer, is_in_step = filenames.is_optimizer_folder(folder.rpartition("/")[2]), False
    for top, child in reversed(list(ancestors(folder))):
        is_optimizer |= is_in_step and filenames.is_optimizer_folder(child)
        is_in_step |= child[-1:].isdigit() and child in maps[top].steps
    return is_optimizer and not maps[folder].is_described


def _is_job(folder: str, maps: dict[str, FolderMap], is_inside_repo: bool) -> bool:
    """Whether `convert` would take the folder for one model, or refuse it as one."""
    found = maps[folder]
    if found.kind is Kind.RUN:
        return any(maps[join(folder, name)].ranks is found.ranks for name in found.listing.folders)
    if found.ranks and folder and maps[folder.rpartition("/")[0]].kind is Kind.RUN:
        return False  # Its run stands for it.
    if is_inside_repo:  # That repo answers for the copies, exports and parts below it.
        return found.is_standard or (found.kind is Kind.MODEL and CONFIG in found.listing.files)
    return found.kind not in (Kind.LOOSE, Kind.NONE)


def sort_out(survey: Survey, *, in_place: bool = False) -> Sorted:
    """Classify each folder, and say which folders and files are jobs."""
    maps = {folder: _classified(survey, folder, in_place) for folder in sorted(survey.listings)}
    result, unused = Sorted(maps, [], [], [], [], []), list[str]()
    repos: set[str] = set()  # Each answers for what is below it: carried over, or reported as left out.
    explained: set[str] = set()  # Below these, a config without weights is no news.
    for folder, found in maps.items():
        files, above = found.listing.files, [(top, child) for top, child in ancestors(folder) if top in repos]
        is_in_pipeline = any(maps[top].listing.files.keys() & FOLDER_INDEXES for top, _ in above)
        if is_in_pipeline or any(filenames.is_leftover_folder(child) for _, child in above):
            continue
        is_job = (folder in survey.locked and not above) or _is_job(folder, maps, bool(above))
        if (is_job or found.loose) and _is_optimizer(folder, maps):
            unused += [] if above else [f"{folder}/"]
            continue
        result.paths.extend([(folder, folder)] if is_job else [])
        repos.update([folder] if is_job and found.is_described and found.kind is not Kind.AMBIGUOUS else [])
        explained.update([folder] if found.ranks and is_job else [])
        if above or (is_job and found.is_described):
            continue
        result.paths.extend((join(folder, name), join(folder, to)) for name, to in found.loose.items())
        if is_job or found.ranks or any(top in explained for top, _ in ancestors(folder)):
            continue
        configs = [name for name in (CONFIG, ADAPTER_CONFIG) if name in files]
        unused += [join(folder, name) for name in (*found.not_checkpoints, *configs)]
        if configs and not found.loose:
            explained.add(folder)
            result.weightless.append(folder)
        else:
            result.foreign.extend(join(folder, name) for name in files if filenames.is_foreign_model(name))
    if unused:
        text = (
            f"passed over {quote_list(unused)}: data, an optimizer's state, another framework's copy of the "
            "weights, or a config that is no one checkpoint's. To convert such a file, list it with --jobs"
        )
        result.notes.append(noted("passed-over", text, unused))
    result.odd.extend(path for path, to in result.paths if path and not all(map(is_relative, (path, to))))
    if result.odd:
        text = f"passed over {quote_list(result.odd)}, which cannot be mirrored as plain paths"
        result.notes.append(noted("passed-over", text, result.odd))
    return result._replace(paths=[each for each in result.paths if each[0] not in result.odd])
