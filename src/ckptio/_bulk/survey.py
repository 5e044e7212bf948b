"""The files under a prefix, from one recursive listing."""

import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from ckptio._addresses.chains import Chain
from ckptio._core.errors import AccessDeniedError, PlanError, UnsupportedError
from ckptio._core.notes import Note
from ckptio._core.workers import parallel_map
from ckptio._records.ledger import CLAIM_SUFFIX
from ckptio._repo import filenames
from ckptio._repo.classify import affects_classification
from ckptio._repo.filenames import STATE_FOLDER, SWITCH_SUFFIX
from ckptio._storage.store import FileVersion, Listing, Location
from ckptio._storage.tree import Tree, listing_in

T = TypeVar("T")

# Beyond this many files in a folder, only those are kept that say what it is.
_MOST_PLAIN_FILES = 64
# Of the others, only so many keep their names.
_MOST_OTHER_NAMES = 1000


def url_below(top: Location, typed: str, path: str) -> str:
    # A URL that we print has lost its password.
    return (top / path).url if top.store.portable else Chain.parse(typed).below(path)


def ancestors(folder: str) -> Iterator[tuple[str, str]]:
    """Each folder above, nearest first, with the name of its child on the way down."""
    while folder:
        folder, _, child = folder.rpartition("/")
        yield folder, child


def is_within(path: str, folders: Container[str]) -> bool:
    return path in folders or any(top in folders for top, _ in ancestors(path))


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
    others: dict[str, list[str]] = field(default_factory=dict)
    """The names that a crowded folder's listing lacks. The last is `*` if there are too many."""
    newest: dict[str, float] = field(default_factory=dict)
    """When a file in each folder or below it was last written, or 0 if the store does not say."""
    started: float = field(default_factory=time.time)
    claimed: dict[str, list[str]] = field(default_factory=dict)
    """The folders that a conversion has written to, with the names of their claims."""
    switching: set[str] = field(default_factory=set)
    """Those with the record of a switch."""
    locked: set[str] = field(default_factory=set)
    """Those that we may not list."""
    _by_entry: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def url(self, path: str) -> str:
        return url_below(self.root, self.typed, path)

    def shown(self, paths: Iterable[str]) -> list[str]:
        """Their URLs in order, without credentials."""
        return [(self.root / path).url for path in sorted(paths)]

    def add(self, folder: str, name: str, info: FileVersion) -> None:
        files = listing_in(self.listings, folder).files
        if len(files) < _MOST_PLAIN_FILES or affects_classification(name):
            files[name] = info
        elif len(others := self.others.setdefault(folder, [])) <= _MOST_OTHER_NAMES:
            others.append(name if len(others) < _MOST_OTHER_NAMES else "*")
        while info.modified > self.newest.get(folder, 0):  # At the top, it meets the time that it has set.
            self.newest[folder], folder = info.modified, folder.rpartition("/")[0]

    def _foreign_files(self, folder: str) -> dict[str, list[str]]:
        """The files of each of other frameworks' checkpoints in the folder, by its entry."""
        if folder not in self._by_entry:
            found: dict[str, list[str]] = {}
            for name in self.listings[folder].files:
                if each := filenames.foreign_name(name):
                    found.setdefault(each.entry, []).append(name)
            self._by_entry[folder] = found
        return self._by_entry[folder]

    def files_of(self, path: str) -> list[str]:
        """The names of a loose checkpoint's files: its own, and those of its shards."""
        folder, _, name = path.rpartition("/")
        files = self.listings[folder].files
        own = filenames.parse(name)
        if own and name in files and not name.endswith(".json"):
            return [name]
        if own is None or own.is_foreign:
            return list(dict.fromkeys([*files.keys() & {name}, *self._foreign_files(folder).get(name, ())]))
        weights = filenames.weights_among(files)
        return [file for file, parsed in weights.items() if parsed.family == own.family]

    def modified(self, path: str) -> float:
        """When a file of this folder or loose checkpoint was last written."""
        if path in self.listings:
            return self.newest.get(path, 0)
        listing = self.listings.get(path.rpartition("/")[0])
        return (
            max((listing.files[name].modified for name in self.files_of(path)), default=0) if listing else 0
        )

    def visit(
        self,
        look: Callable[[Location, str], T],
        paths: Iterable[str],
        again: Callable[[], Location],
        threads: int,
    ) -> list[T]:
        """Call `look` with the prefix and each path. `again` gives the prefix in a new store."""
        own = threading.local()

        def at(path: str) -> T:
            # A store keeps only so many headers, and threads that shared one would push out each other's.
            if not hasattr(own, "root"):
                own.root = again() if self.tree else self.root
                own.root.store.tree = self.tree
            return look(own.root, path)

        return parallel_map(at, paths, threads if self.tree else 1)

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


def surveyed(typed: str, root: Location, without: str | None = None) -> Survey:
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
            found.claimed.setdefault(above, []).append(name.removesuffix(CLAIM_SUFFIX))
        elif last == STATE_FOLDER and name.endswith(SWITCH_SUFFIX) and wanted(above):
            found.switching.add(above)
        elif wanted(folder):
            found.add(folder, name, info)
    return found
