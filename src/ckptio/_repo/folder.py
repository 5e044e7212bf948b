"""A folder in a store, which is listed where that is possible and probed by name where it is not."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from typing import TypeVar

from ckptio._core.caching import cached_attribute
from ckptio._core.errors import AccessDeniedError, Error, NotFoundError
from ckptio._core.workers import HEADER_THREADS, parallel_map
from ckptio._formats import registry
from ckptio._formats.diagnose import is_html
from ckptio._repo import filenames
from ckptio._repo.classify import classify, names_in
from ckptio._repo.folder_map import FolderMap, Kind, weights_in
from ckptio._storage.store import File, Listing, Location, check_relative

T = TypeVar("T")
R = TypeVar("R")

_LIKELIEST = 4
"""How many of the conventional names are those of a whole model in the commonest format."""


class StoredFolder:
    """Implements the `Folder` protocol. `hidden` has the paths of files to overlook."""

    def __init__(self, location: Location, hidden: Set[str] = frozenset()) -> None:
        self.location, self._hidden = location, hidden
        self.found: list[File] = []
        """What `find` has found. A format's files are those that it asked for."""
        self.denial: Error | None = None
        self._probed: dict[str, File | None] = {}
        self._subfolders: dict[str, Listing] = {}

    def __truediv__(self, name: str) -> "StoredFolder":
        return StoredFolder(self.location / name, self._hidden)

    @property
    def is_own_destination(self) -> bool:
        """Whether our earlier output lies here beside its source, and is being overlooked."""
        return bool(self._hidden)

    @cached_attribute
    def listing(self) -> Listing | None:
        listing = self.location.list()
        if listing is not None and self._hidden:
            listing.files = {
                n: i for n, i in listing.files.items() if (self.location / n).path not in self._hidden
            }
        return listing

    def is_listed(self) -> bool:
        """Whether the store shows a folder here. One may read a file yet have no right to list."""
        try:
            return self.listing not in (None, Listing()) or self.location.store.is_folder(self.location.path)
        except AccessDeniedError as error:
            self.denial = error
            return False

    def _below(self, name: str) -> Listing:
        if name not in self._subfolders:
            self._subfolders[name] = (self.location / name).list() or Listing()
        return self._subfolders[name]

    @cached_attribute
    def names(self) -> list[str] | None:
        return None if self.listing is None else names_in(self.listing, self._below)

    @property
    def folders(self) -> list[str]:
        return sorted(self.listing.folders) if self.listing else []

    def _ask_for(self, name: str) -> File | None:
        if name not in self._probed:
            file = (self.location / name).file()
            try:
                self._probed[name] = None if is_html(file.head()) and not name.endswith(".md") else file
            except (NotFoundError, AccessDeniedError) as error:
                # Buckets served over HTTP deny access to missing files too.
                self._probed[name] = None
                self.denial = self.denial or (error if isinstance(error, AccessDeniedError) else None)
        return self._probed[name]

    def find(self, name: str) -> File | None:
        check_relative(name)
        if self.listing is None:
            file = self._ask_for(name)
        else:
            below, _, base = name.rpartition("/")
            has_folder = below.partition("/")[0] in self.listing.folders
            is_there = base in self._below(below).files if has_folder else name in self.listing.files
            file = (self.location / name).file() if is_there else None
        self.found += [file] if file else []
        return file

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return parallel_map(function, items, HEADER_THREADS if self.location.store.remote else 1)

    def probe(self, names: Iterable[str]) -> Listing:
        """A listing of those of the `names` that exist, from one request for each."""
        wanted = list(names)
        found = zip(wanted, self.map(self._ask_for, wanted))
        return Listing({name: file.pin for name, file in found if file})

    def among(self, names: Sequence[str]) -> dict[str, File]:
        """Those of the `names` that are files here."""
        files = (self.listing or self.probe(names)).files
        # Some of the Hub's mirrors list no sizes, and a file must not pass for empty.
        pins = {name: files[name] if files[name].size else None for name in names if name in files}
        return {name: (self.location / name).file(pin) for name, pin in pins.items()}

    def classify(self, format: str | None) -> FolderMap:
        """Classify the listing, or else what a few rounds of probing find, the likeliest names first."""
        if self.listing is not None:
            return classify(self.listing, self._below, format)
        usual = list(weights_in(filenames.conventional_names(), format))
        for names in (usual[:_LIKELIEST], usual[_LIKELIEST:]):
            if (listing := self.probe(names)).files:
                return classify(listing, self._below, format)
        trainers = [] if format else registry.of_ranks()
        signs = (sign for each in trainers for sign in each.signs)
        listing = self.probe([filenames.PIPELINE_INDEX, *signs, *filenames.rarer_names()])
        found = classify(listing, self._below, format)
        # A rank's name may hold the number of ranks, which cannot be guessed.
        signed = (each for each in trainers if not listing.files.keys().isdisjoint(each.signs))
        return replace(found, ranks=next(signed, None)) if found.kind is Kind.NONE else found
