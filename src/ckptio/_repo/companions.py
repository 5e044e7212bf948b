"""The files of a repo that are not its weights: which to carry over, and why to leave the rest."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptio._core.errors import AccessDeniedError, NotFoundError, StorageError
from ckptio._core.sizes import MIB
from ckptio._repo import filenames, pipelines, roles
from ckptio._repo.filenames import Role
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import Input
from ckptio._storage.store import PARTIAL_SUFFIX, File, FileVersion, Listing, Location, is_relative

_LARGEST = 256 * MIB


class LeftOut(NamedTuple):
    role: Role
    size: int = 0
    """Given where that is the reason."""


def _listed(folder: Location) -> Listing:
    usual = [*sorted(filenames.LOADED_NAMES), "README.md", "LICENSE"]
    return folder.list() or StoredFolder(folder).probe(usual)


def _is_adapter(name: str) -> bool:
    parsed = filenames.parse(name)
    return parsed is not None and parsed.stem == filenames.ADAPTER_STEM


class _RepoWalk:
    def __init__(self, repo: Input, dest: Location | None, nested: Collection[str]) -> None:
        self._repo, self._root, self._dest, self._nested = repo, repo.folder, dest, nested
        self._destination = dest.identities() if dest else set()
        self._used = {file.path for file in repo.files}
        top = repo.listing or _listed(self._root)
        self._modules = pipelines.module_folders(self._root, top)
        # With no listing, a pipeline's index names the folders.
        self.top = Listing(top.files, top.folders or repo.folders)

    def _roles_in(self, folder: str, listing: Listing) -> Mapping[str, Role]:
        if weights := self._repo.weights.get(folder):
            found = dict(roles.roles_beside(weights) if weights.listing else roles.roles_in(weights, listing))
        elif not folder:
            nbytes = sum(file.size for file in self._repo.files)
            found = roles.roles_beside_pipeline(self._root, listing.files, nbytes)
        elif self._holds_the_model(folder):
            found = dict.fromkeys(filenames.weights_among(listing.files), Role.COPY)
        else:
            return dict.fromkeys(filenames.weights_among(listing.files), Role.SIDE)
        found |= dict.fromkeys(filter(filenames.is_foreign_weights, listing.files), Role.COPY)
        # Loaders that find an adapter's config beside a base model want the adapter too.
        if not folder and self._used and not any(each.is_adapter for each in self._repo.weights.values()):
            found |= dict.fromkeys(filter(_is_adapter, listing.files), Role.SIDE)
        return found

    def _holds_the_model(self, path: str) -> bool:
        return any(file.startswith(f"{(self._root / path).path}/") for file in self._used)

    def _file(self, path: str, info: FileVersion, role: Role | None) -> File | LeftOut:
        if filenames.is_leftover(path.rpartition("/")[2]):
            return LeftOut(Role.LEFTOVER)
        if role is not None and role is not Role.SIDE:
            return LeftOut(role)
        if not is_relative(path) or path in self._nested:
            return LeftOut(Role.OTHER_JOB if path in self._nested else Role.ODD)
        # Some of the Hub's mirrors list no sizes, and a file must not pass for empty.
        file = (self._root / path).file(info if info.size else None)
        try:
            return LeftOut(role or Role.LARGE, file.size) if file.size > _LARGEST else file
        except NotFoundError:
            return LeftOut(Role.UNREADABLE)

    def _is_converted_apart(self, path: str) -> bool:
        with suppress(StorageError):  # planning needs no access to the destination
            listing = (self._dest / path).list() if self._dest else None
            return listing is not None and filenames.STATE_FOLDER in listing.folders
        return False

    def _folder(self, path: str) -> Listing | LeftOut:
        folder = self._root / path
        if not is_relative(path):
            return LeftOut(Role.ODD)
        if filenames.is_leftover_folder(folder.name) and not self._holds_the_model(path):
            return LeftOut(Role.LEFTOVER)
        if path in self._nested:
            return LeftOut(Role.OTHER_JOB)
        try:
            listing = _listed(folder)
        except AccessDeniedError:
            return LeftOut(Role.UNREADABLE)
        if path in self._repo.weights or path in self._modules or self._holds_the_model(path):
            return listing
        role = roles.role_of_folder(folder, listing, self._repo.weights.values())
        if role is not Role.SIDE or not self._used:  # With no weights, only the small files were asked for.
            return LeftOut(Role.COPY) if role else listing
        if self._is_converted_apart(path):
            return LeftOut(Role.OTHER_JOB)
        # Its config and its small shards would pass for a model without the rest.
        nbytes = sum(listing.files[name].size for name in filenames.weights_among(listing.files))
        return LeftOut(Role.SIDE, nbytes) if nbytes > _LARGEST else listing

    def visit(self, prefix: str, listing: Listing) -> Iterator[tuple[str, File | LeftOut]]:
        found = self._roles_in(prefix[:-1], listing)
        for name, info in sorted(listing.files.items()):
            if (self._root / (prefix + name)).path not in self._used and not name.endswith(PARTIAL_SUFFIX):
                yield prefix + name, self._file(prefix + name, info, found.get(name))
        for name in sorted(listing.folders):
            path = prefix + name
            if not name.startswith(".") and not (self._root / path).identities() & self._destination:
                below = self._folder(path)
                yield from (
                    [(f"{path}/", below)] if isinstance(below, LeftOut) else self.visit(f"{path}/", below)
                )


def collect(
    repo: Input, dest: Location | None = None, nested: Collection[str] = ()
) -> tuple[dict[str, File], dict[str, LeftOut]]:
    """The files to carry over and those to leave, by their paths. Other jobs convert the `nested` paths."""
    walk = _RepoWalk(repo, dest, nested)
    found = dict(walk.visit("", walk.top))
    left_out = {path: each for path, each in found.items() if isinstance(each, LeftOut)}
    return {path: each for path, each in found.items() if isinstance(each, File)}, left_out


def small_files(folder: Location) -> dict[str, File]:
    """Another repo's config, tokenizer and the like, without any of its weights."""
    return collect(Input(folder, folder, {}, True))[0]
