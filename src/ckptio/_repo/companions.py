"""The files of a repo that are not its weights: which to carry over, and why to leave the rest."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from ckptio._core.errors import AccessDeniedError, NotFoundError, StorageError
from ckptio._core.globs import glob_matcher
from ckptio._core.options import Options
from ckptio._formats.foreign import ForeignFormat
from ckptio._formats.registry import writer_for
from ckptio._repo import filenames, hazards, pipelines, roles
from ckptio._repo.filenames import Role
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import Input
from ckptio._repo.probing import probe_repo
from ckptio._storage.store import PARTIAL_SUFFIX, File, FileVersion, Listing, Location, is_relative

Found = dict[str, File | Role]
"""By path, each file to carry over or the reason to leave it. A folder's path ends in "/"."""
_WILDCARD = re.compile(r"[*?[]")


def _covers(glob: str, path: str) -> bool:
    """Whether the glob matches the path, or a folder above it."""
    above = [path[:end] for at, char in enumerate(path) if char == "/" for end in (at, at + 1)]
    globs = {glob.removeprefix("./"), glob.removeprefix("**/")}
    return any(each == glob or glob_matcher(glob)(each) for each in (path, *above) for glob in globs)


class FileChoice(NamedTuple):
    """The globs of `--include-files` and `--exclude-files`."""

    include: tuple[str, ...]
    exclude: tuple[str, ...]

    def includes(self, path: str) -> bool:
        return any(_covers(glob, path) for glob in self.include)

    def excludes(self, path: str) -> bool:
        return any(_covers(glob, path) for glob in self.exclude)

    def may_include_in(self, folder: str) -> bool:
        starts = (_WILDCARD.split(glob.removeprefix("./"))[0] for glob in self.include)
        return any(start.startswith(folder) or folder.startswith(start) for start in starts)

    @property
    def named(self) -> list[str]:
        """The paths that are included by name."""
        return [glob for glob in self.include if not _WILDCARD.search(glob)]


class Wanted(NamedTuple):
    """What a conversion asks of a repo's files."""

    dest: Location | None
    extension: str
    """That of the output's weights."""
    choice: FileChoice
    nested: Collection[str]
    """The paths that other jobs convert."""
    outdated: frozenset[str] = frozenset()
    """The names of the files that an edit has made false."""

    @classmethod
    def by(cls, options: Options, dest: Location, format: str, nested: Collection[str] = ()) -> "Wanted":
        choice = FileChoice(options.include_files, options.exclude_files)
        return cls(dest, writer_for(format).extension, choice, nested)

    def is_in(self, folder: Location) -> bool:
        """Whether the output is written into that very folder."""
        return bool(self.dest and self.dest.identities() & folder.identities())


def _is_adapter(name: str) -> bool:
    parsed = filenames.parse(name)
    return parsed is not None and parsed.stem == filenames.ADAPTER_STEM


def why_private(name: str) -> Role | None:
    return Role.SECRET if hazards.is_secret(name) else Role.HIDDEN if hazards.is_hidden(name) else None


class _RepoWalk:
    def __init__(self, repo: Input, wanted: Wanted) -> None:
        self._repo, self._root, self._wanted, self._choice = repo, repo.folder, wanted, wanted.choice
        self._destination = wanted.dest.identities() if wanted.dest else set()
        self._used = {file.path for file in repo.files}
        self._foreign: list[tuple[str, ForeignFormat]] = []
        for weights in repo.weights.values():
            if format := weights.foreign_format:
                path = self._root.path_to(weights.folder)
                self._foreign.append((f"{path}/" if path else "", format))
        top = repo.listing or self._root.list()
        self._listings, self.missing = ({"": top}, []) if top else probe_repo(self._root, self._choice.named)
        self._modules = pipelines.module_folders(self._root, self._listings[""])

    def _list(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = (self._root / folder).list() or Listing()
        return self._listings[folder]

    def _roles_in(self, folder: str, listing: Listing) -> Mapping[str, Role]:
        if weights := self._repo.weights.get(folder):
            found = dict(roles.roles_beside(weights) if weights.listing else roles.roles_in(weights, listing))
        elif not folder:
            found = roles.roles_beside_pipeline(self._root, listing.files, self._repo.weights.values())
        elif self._holds_the_model(folder):
            found = dict.fromkeys(filenames.weights_among(listing.files), Role.COPY)
        else:
            return {}
        prefix = folder and f"{folder}/"
        found |= {name: Role.RECORD for name in listing.files if self._is_record(prefix + name)}
        for name in filter(filenames.is_foreign_weights, listing.files):
            foreign = filenames.foreign_name(name)
            found |= dict.fromkeys([name, foreign.entry] if foreign else [name], Role.COPY)
        # Loaders that find an adapter's config beside a base model want the adapter too.
        if not folder and self._used and not any(each.is_adapter for each in self._repo.weights.values()):
            found |= dict.fromkeys(filter(_is_adapter, listing.files), Role.SIDE)
        return found

    def _is_record(self, path: str) -> bool:
        """Whether this file or folder belongs to the other framework's checkpoint that is being converted."""
        return any(path.startswith(top) and each.has_part(path[len(top) :]) for top, each in self._foreign)

    def _holds_the_model(self, path: str) -> bool:
        return any(file.startswith(f"{(self._root / path).path}/") for file in self._used)

    def _reason_to_leave(self, name: str, role: Role | None) -> Role | None:
        if private := why_private(name):
            return private
        if filenames.is_leftover(name):
            return Role.LEFTOVER
        is_harmless = role is Role.STRAY and not filenames.is_globbed(name, self._wanted.extension)
        if role in (None, Role.SIDE) or is_harmless:
            return Role.OUTDATED if name in self._wanted.outdated else None
        return role

    def _barred(self, path: str) -> Role | None:
        """A reason that `--include-files` does not overrule."""
        if not is_relative(path) or path == filenames.STATE_FOLDER:
            return Role.ODD
        return Role.OTHER_JOB if path in self._wanted.nested else None

    def _file(self, path: str, info: FileVersion, role: Role | None) -> File | Role:
        reason = self._reason_to_leave(path.rpartition("/")[2], role)
        if reason and not self._choice.includes(path):
            return reason
        if reason := self._barred(path) or (Role.EXCLUDED if self._choice.excludes(path) else None):
            return reason
        # Some of the Hub's mirrors list no sizes, and a file must not pass for empty.
        return (self._root / path).file(info if info.size else None)

    def looked_into(self, path: str, file: File) -> File | Role:
        try:
            _ = file.pin
            return Role.KEY if hazards.holds_key(file) and not self._choice.includes(path) else file
        except (NotFoundError, AccessDeniedError):
            return Role.UNREADABLE

    def _is_converted_apart(self, path: str) -> bool:
        with suppress(StorageError):  # planning needs no access to the destination
            listing = (self._wanted.dest / path).list() if self._wanted.dest else None
            return listing is not None and filenames.STATE_FOLDER in listing.folders
        return False

    def _reason_to_leave_folder(self, path: str) -> Role | None:
        folder = self._root / path
        if private := why_private(folder.name):
            return private
        if path in self._modules:
            return None
        if filenames.is_leftover_folder(folder.name):
            return Role.LEFTOVER
        listing = self._list(path)
        role = roles.role_of_folder(folder, listing, self._repo.weights.values())
        if role is not Role.SIDE or not self._used:  # With no weights, only the other files were asked for.
            return role and Role.COPY
        return Role.OTHER_JOB if self._is_converted_apart(path) else None

    def _folder(self, path: str, inherited: Role | None) -> Found:
        whole = f"{path}/"
        if self._is_record(whole):
            return {} if self._holds_the_model(path) else {whole: Role.RECORD}
        if self._holds_the_model(path):
            return dict(self.visit(path))
        if role := self._barred(path) or (Role.EXCLUDED if self._choice.excludes(whole) else None):
            return {whole: role}
        try:
            role = inherited or self._reason_to_leave_folder(path)
            if role is Role.OTHER_JOB or (role and not self._choice.may_include_in(whole)):
                return {whole: role}
            self._list(path)
        except AccessDeniedError:
            return {whole: role or Role.UNREADABLE}
        found = dict(self.visit(path, role))
        return {whole: role} if role and not any(map(self._choice.includes, found)) else found

    def visit(self, folder: str, inherited: Role | None = None) -> Iterator[tuple[str, File | Role]]:
        """All below a folder. `inherited` is the reason to leave it, if only some of it is included."""
        listing, prefix = self._list(folder), folder and f"{folder}/"
        found = {} if inherited else self._roles_in(folder, listing)
        for name, info in sorted(listing.files.items()):
            if (self._root / (prefix + name)).path not in self._used and not name.endswith(PARTIAL_SUFFIX):
                yield prefix + name, self._file(prefix + name, info, inherited or found.get(name))
        for name in sorted(listing.folders):
            is_dest = (self._root / (prefix + name)).identities() & self._destination
            if name.lower() != filenames.STATE_FOLDER and not is_dest:
                yield from self._folder(prefix + name, inherited).items()


def collect(repo: Input, wanted: Wanted) -> Found:
    """What becomes of all in the repo but its model's own files, and ckptio's records."""
    walk = _RepoWalk(repo, wanted)
    missing = {path: Role.MISSING for path in walk.missing if not wanted.choice.excludes(path)}
    found = dict(walk.visit(""))
    files = {path: each for path, each in found.items() if isinstance(each, File)}
    found.update(
        zip(files, StoredFolder(repo.folder).map(lambda each: walk.looked_into(*each), files.items()))
    )
    return found | missing


def secrets_among(carried: Mapping[str, File], choice: FileChoice) -> list[str]:
    """The files that would have stayed behind as private, but for `--include-files`."""
    return [
        path
        for path, file in carried.items()
        if choice.includes(path) and (any(map(why_private, path.split("/"))) or hazards.holds_key(file))
    ]
