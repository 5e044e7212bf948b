"""Telling that a job has nothing to do, without opening its source.

A plan follows from the request, from ckptio's code and from what the stores answered while it was made. So a
finished job records all three, whatever the planner happened to look at, and the next run asks again.
"""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

import ckptio
from ckptio._bulk.jobs import Job
from ckptio._convert import records
from ckptio._convert.api import target_of
from ckptio._convert.execution import Execution
from ckptio._convert.records import OUTCOME_SUFFIX, Look, Outcome
from ckptio._convert.report import Report
from ckptio._model.dtypes import as_dtype
from ckptio._model.errors import Error, NotFoundError
from ckptio._model.limits import Limits
from ckptio._model.log import log
from ckptio._model.process import process_lock
from ckptio._storage.store import Info, Listing, Location, is_relative
from ckptio._storage.tree import Tree
from ckptio._storage.urls import locate
from ckptio._storage.watch import Seen
from ckptio._storage.workers import parallel_map

# They change neither the output nor what is said about it. `strict` is obeyed apart.
_WITHOUT_EFFECT = ("source_options", "dest_options", "fsync", "strict")
# A file's neighbours are one level up, and its other ranks two.
_MOST_LEVELS_UP = 2
_THREADS = 8
# Many threads start at once, and would each hash the code.
_code_lock = process_lock()


class Trees(NamedTuple):
    """The listings of the two prefixes."""

    source: Tree | None = None
    dest: Tree | None = None


class Basis(NamedTuple):
    """What a job's plan rests on."""

    request: str
    looks: list[Look]


class _Unsure(Exception):
    """Something could change without a listing showing it."""


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


@cache
def _code() -> str:
    """An install from a git URL changes the code, and not the version's number."""
    files = sorted(Path(ckptio.__file__).parent.rglob("*.py"))
    plugins = [(each.value, each.dist and each.dist.version) for each in entry_points(group="ckptio.formats")]
    return _hash([sorted(plugins), [xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files]])


def _plain(value: Any) -> object:
    """Nothing tells what a function or a checkpoint in memory will give next time."""
    if value is None or isinstance(value, str | int | float | Limits):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(ascii, map(_plain, value)))
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    raise _Unsure


def _version(info: Info | None) -> str | None:
    """Listings and replies spell an ETag differently."""
    if info and not info.version:
        raise _Unsure
    return info and info.version.strip('"')


def _of_file(info: Info | None) -> str:
    return _hash(info and (info.size, _version(info)))


def _of_files(files: Mapping[str, Info]) -> str:
    own = (name for name in files if not name.endswith(OUTCOME_SUFFIX))
    return _hash([(name, files[name].size, _version(files[name])) for name in sorted(own)])


def _of_folder(listing: Listing | None) -> str:
    return _hash(listing and (_of_files(listing.files), sorted(listing.folders)))


def _follow(root: Location, path: str) -> Location:
    """A record is a stranger's text, and so may lead only to the root's surroundings."""
    for _ in range(_MOST_LEVELS_UP):
        if path.partition("/")[0] == "..":
            root, path = root.parent, path[3:]
    if path and not is_relative(path):
        raise _Unsure
    return root / path


def _file_now(location: Location) -> Info | None:
    tree = location.store.tree
    if tree and (listing := tree.listing(location.parent)):
        return listing.files.get(location.name)
    with suppress(NotFoundError):
        return location.current().look_up()
    return None


class Outcomes:
    """One job's record of its last outcome."""

    def __init__(self, job: Job, options: Mapping[str, Any], mode: str, trees: Trees | None = None) -> None:
        """`options` has every keyword of `plan`. `mode` names the leave to replace files."""
        self._mode, self._strict = mode, options["strict"]
        self._request: str | None = None
        self._stored: Outcome | None = None
        # Planning names the cause of any error here.
        with suppress(_Unsure, Error):
            self._locate(job, options, trees or Trees())

    def _locate(self, job: Job, options: Mapping[str, Any], trees: Trees) -> None:
        if options["recipe"] is not None:
            raise _Unsure
        given = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
        settings = _plain(given | {"cast": None if given["cast"] is None else str(as_dtype(given["cast"]))})
        places = {"source": job.source, "adapter": options["adapter"], "files_from": options["files_from"]}
        self._roots = {
            name: locate(place, options["source_options"], options["limits"])
            for name, place in places.items()
            if place is not None
        }
        self._target = target_of(job.dest, options)
        self._roots["dest"] = self._target.location
        for name, root in self._roots.items():
            if not root.store.portable:
                raise _Unsure
            if tree := trees.dest if name == "dest" else trees.source:
                self._roots[name] = tree.sharing_store(root)
        self._location = records.outcome_location(self._roots["dest"], is_file=self._target.is_file)
        urls = [root.url for root in self._roots.values()]
        with _code_lock():
            code = _code()
        self._request = _hash([ckptio.__version__, code, urls, sorted(job.nested), settings])

    def may_exist(self) -> bool:
        """As far as is known without a request."""
        if self._request is None:
            return False
        tree = self._location.store.tree
        return not (tree and tree.lacks(self._location))

    def _still_holds(self, look: Look) -> bool:
        if look.root not in self._roots:
            return False
        location = _follow(self._roots[look.root], look.path)
        if look.at == "file":
            return look.answer == _of_file(_file_now(location))
        listing = location.list()
        if look.at == "files":
            return listing is not None and look.answer == _of_files(listing.files)
        return look.answer == _of_folder(listing)

    def unchanged(self, *, dry_run: bool) -> Report | None:
        """The job's report, if it is sure to have nothing to do."""
        with suppress(_Unsure, Error):
            outcome = self._stored = records.load(self._location, Outcome) if self.may_exist() else None
            if outcome is None or outcome.request != self._request or outcome.mode not in ("", self._mode):
                return None
            if not outcome.looks or (self._strict and outcome.doubts):  # The usual path then refuses.
                return None
            asks = any(root.store.remote and not root.store.tree for root in self._roots.values())
            if all(parallel_map(self._still_holds, outcome.looks, _THREADS if asks else 1)):
                return self._report(outcome, dry_run)
        return None

    def _report(self, outcome: Outcome, dry_run: bool) -> Report:
        log.info("%s is already converted, and nothing has changed", self._target.location.url)
        return Report(
            source=self._roots["source"].url,
            dest=self._target.location.url,
            status="planned" if dry_run else "skipped",
            files=[(self._target.folder / file).url for file in outcome.files],
            bytes=outcome.size if dry_run else 0,
            warnings=outcome.warnings,
            doubts=outcome.doubts,
            copied=outcome.copied,
            left_out=outcome.left_out,
            action="keep",
            would_write=0 if dry_run else None,
            would_delete=[] if dry_run else None,
        )

    def _look(self, location: Location, at: Any, answer: str, roots: Iterable[Any]) -> Look:
        """From the nearest of the `roots`, since only those can be reached again with the right options."""
        paths = {name: posixpath.relpath(f"/{location.path}", f"/{self._roots[name].path}") for name in roots}
        for name, path in sorted(paths.items(), key=lambda each: each[1].split("/").count("..")):
            path = "" if path == "." else path
            with suppress(_Unsure):
                again = _follow(self._roots[name], path)
                if again.url == location.url and again.identities() & location.identities():
                    return Look(name, at, path, answer)
        raise _Unsure

    def _looks_in(self, seen: Seen) -> Iterator[Look]:
        """If an answer changed meanwhile, both are kept, and so they can never all hold again."""
        if seen.has_gaps:
            raise _Unsure
        listed = {folder.url: listing for folder, listing in seen.listings if listing is not None}
        for folder, listing in seen.listings:
            yield self._look(folder, "folder", _of_folder(listing), self._roots)
        for file, info in seen.files:
            if (listing := listed.get(file.parent.url)) is None:
                yield self._look(file, "file", _of_file(info), self._roots)
                continue
            there = listing.files.get(file.name)
            # The reply for an empty object gives no version.
            is_empty = info and there and info.size == there.size == 0
            if not is_empty and _version(there) != _version(info):
                raise _Unsure

    def basis(self, seen: Seen) -> Basis | None:
        """`seen` is what planning saw. None if the job must always be planned."""
        with suppress(_Unsure, Error):
            return Basis(self._request, list(dict.fromkeys(self._looks_in(seen)))) if self._request else None
        return None

    def _looks_at_output(self, execution: Execution) -> Iterator[Look]:
        end, top = execution.end_state(), self._target.folder
        files: dict[str, dict[str, Info]] = {folder: {} for folder in end.folders}
        for path, info in end.files.items():
            folder, _, name = path.rpartition("/")
            if folder in files:
                files[folder][name] = info
            else:
                yield self._look(top / path, "file", _of_file(info), ["dest"])
        for folder, held in files.items():
            yield self._look(top / folder, "files", _of_files(held), ["dest"])
        yield self._look(end.claim[0], "file", _of_file(end.claim[1]), ["dest"])

    def save(self, basis: Basis | None, execution: Execution, report: Report) -> None:
        """Without it the next run only takes longer, so a destination that may not be written is no error."""
        if basis is None or self._request is None:
            return
        try:
            outcome = Outcome(
                basis.request,
                [*basis.looks, *self._looks_at_output(execution)],
                self._mode if execution.end_state().depends_on_mode else "",
                execution.files,
                sum(map(execution.size_of, execution.files)),
                report.warnings,
                report.doubts,
                report.copied,
                report.left_out,
            )
            if outcome != self._stored:
                records.save(self._location, outcome, fsync=False)
        except (_Unsure, Error, UnicodeEncodeError) as error:
            log.info("keeping no record of the outcome at %s: %s", report.dest, error or "it has no version")
