"""Telling that a job has nothing to do, without opening its source.

A plan follows from the request, from ckptio's code and from what the stores answered while it was made. So a
finished job records all three, whatever the planner happened to look at, and the next run asks again.
"""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ckptio._bulk.jobs import Job
from ckptio._convert.estimate import file_sizes
from ckptio._convert.run import Run
from ckptio._convert.target import target_of
from ckptio._core.errors import Error, NotFoundError
from ckptio._core.limits import Limits
from ckptio._core.log import log
from ckptio._core.options import MODES, Options
from ckptio._core.process import process_lock
from ckptio._core.watch import Dependencies
from ckptio._core.workers import parallel_map
from ckptio._records.ledger import OUTCOME_SUFFIX, Ledger
from ckptio._records.records import Dependency, Outcome
from ckptio._records.report import Report
from ckptio._storage.store import FileVersion, Listing, Location, is_relative
from ckptio._storage.tree import Tree
from ckptio._storage.urls import locate

# They change neither the output nor what is said about it. The last two, and the modes, are obeyed apart.
_WITHOUT_EFFECT = (*MODES, "source_options", "dest_options", "fsync", "allow", "strict")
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
    dependencies: list[Dependency]


class _Unsure(Exception):
    """Something could change without a listing showing it."""


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(value).encode())


@cache
def _code() -> str:
    """A hash of ckptio's code and tables. An install from a git URL changes those, and not the version."""
    top = Path(__file__).parents[1]
    files = sorted({*top.rglob("*.py"), *top.glob("_tables/*.*")})
    plugins = [(each.value, each.dist and each.dist.version) for each in entry_points(group="ckptio.formats")]
    return _hash([sorted(plugins), [xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files]])


def _plain(value: Any) -> object:
    """An option's value, to be hashed. Nothing tells what a function or a checkpoint will give next time."""
    if value is None or isinstance(value, str | int | float | Limits):
        return value
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    raise _Unsure


def _version(info: FileVersion | None) -> str | None:
    """The version, without the quotes that replies give an ETag and listings do not."""
    if info and not info.version:
        raise _Unsure
    return info.version.strip('"') if info else None


def _of_file(info: FileVersion | None) -> str:
    return _hash(info and (info.size, _version(info)))


def _of_files(files: Mapping[str, FileVersion]) -> str:
    own = (name for name in files if not name.endswith(OUTCOME_SUFFIX))
    return _hash([(name, files[name].size, _version(files[name])) for name in sorted(own)])


def _of_folder(listing: Listing | None) -> str:
    return _hash(listing and (_of_files(listing.files), sorted(listing.folders)))


def _follow(root: Location, path: str) -> Location:
    """The place that a recorded path names. That is a stranger's text, and may lead only near the root."""
    for _ in range(_MOST_LEVELS_UP):
        if path.partition("/")[0] == "..":
            root, path = root.parent, path[3:]
    if path and not is_relative(path):
        raise _Unsure
    return root / path


def _file_now(location: Location) -> FileVersion | None:
    tree = location.store.tree
    if tree and (listing := tree.listing(location.parent)):
        return listing.files.get(location.name)
    with suppress(NotFoundError):
        return location.current().look_up()
    return None


class Outcomes:
    """One job's record of its last outcome."""

    def __init__(self, job: Job, options: Options, trees: Trees | None = None) -> None:
        self._options, self._mode = options, f"overwrite={options.overwrite} update={options.update}"
        self._request: str | None = None
        self._stored: Outcome | None = None
        # Planning names the cause of any error here.
        with suppress(_Unsure, Error):
            self._locate(job, options, trees or Trees())

    def _locate(self, job: Job, options: Options, trees: Trees) -> None:
        given = {name: value for name, value in vars(options).items() if name not in _WITHOUT_EFFECT}
        settings = _plain(given)
        places = {"source": job.source, "adapter": options.adapter, "files_from": options.files_from}
        self._roots = {
            name: locate(place, options.source_options, options.limits)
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
        self._target = self._target._replace(location=self._roots["dest"])
        self._ledger = Ledger(self._target.folder)
        self._file = self._target.location.name if self._target.is_file else None
        urls = [root.url for root in self._roots.values()]
        with _code_lock():
            code = _code()
        self._request = _hash([code, urls, sorted(job.nested), settings])

    def may_exist(self) -> bool:
        """Whether there may be a record, as far as is known without a request."""
        if self._request is None:
            return False
        tree = self._ledger.folder.store.tree
        return not (tree and tree.lacks(self._ledger.outcome_location(self._file)))

    def _still_holds(self, dependency: Dependency) -> bool:
        if dependency.root not in self._roots:
            return False
        location = _follow(self._roots[dependency.root], dependency.path)
        if dependency.at == "file":
            return dependency.answer == _of_file(_file_now(location))
        listing = location.list()
        if dependency.at == "files":
            return listing is not None and dependency.answer == _of_files(listing.files)
        return dependency.answer == _of_folder(listing)

    def unchanged(self) -> Report | None:
        """The job's report, if it is sure to have nothing to do."""
        with suppress(_Unsure, Error):
            outcome = self._stored = self._ledger.outcome(self._file) if self.may_exist() else None
            if outcome is None or outcome.request != self._request or outcome.mode not in ("", self._mode):
                return None
            # At a doubt, the usual path gives the error.
            if not outcome.dependencies or any(map(self._options.stops_at, outcome.notes)):
                return None
            asks = any(root.store.remote and not root.store.tree for root in self._roots.values())
            if all(parallel_map(self._still_holds, outcome.dependencies, _THREADS if asks else 1)):
                return self._report(outcome)
        return None

    def _report(self, outcome: Outcome) -> Report:
        dry_run = self._options.dry_run
        log.info("%s is already converted, and nothing has changed", self._target.location.url)
        return Report(
            source=self._roots["source"].url,
            dest=self._target.location.url,
            status="planned" if dry_run else "skipped",
            files=[(self._target.folder / file).url for file in outcome.files],
            bytes=outcome.size if dry_run else 0,
            quantized_share=outcome.quantized_share,
            notes=outcome.notes,
            copied=outcome.copied,
            action="keep",
            would_write=0 if dry_run else None,
            would_delete=[] if dry_run else None,
        )

    def _dependency(self, location: Location, at: Any, answer: str, roots: Iterable[Any]) -> Dependency:
        """The dependency on a place, from the nearest of the `roots`, whose options are known."""
        paths = {name: posixpath.relpath(f"/{location.path}", f"/{self._roots[name].path}") for name in roots}
        for name, path in sorted(paths.items(), key=lambda each: each[1].split("/").count("..")):
            path = "" if path == "." else path
            with suppress(_Unsure):
                again = _follow(self._roots[name], path)
                if again.url == location.url and again.identities() & location.identities():
                    return Dependency(name, at, path, answer)
        raise _Unsure

    def _dependencies_in(self, seen: Dependencies) -> Iterator[Dependency]:
        """What planning saw. If an answer changed meanwhile, both are kept, and can never both hold."""
        if seen.has_gaps:
            raise _Unsure
        listed = {folder.url: listing for folder, listing in seen.listings if listing is not None}
        for folder, listing in seen.listings:
            yield self._dependency(folder, "folder", _of_folder(listing), self._roots)
        for file, info in seen.files:
            if (listing := listed.get(file.parent.url)) is None:
                yield self._dependency(file, "file", _of_file(info), self._roots)
                continue
            there = listing.files.get(file.name)
            # The reply for an empty object gives no version.
            is_empty = info and there and info.size == there.size == 0
            if not is_empty and _version(there) != _version(info):
                raise _Unsure

    def basis(self, seen: Dependencies) -> Basis | None:
        """What the plan rests on, given what planning has `seen`. None if the job must always be planned."""
        with suppress(_Unsure, Error):
            if self._request:
                return Basis(self._request, list(dict.fromkeys(self._dependencies_in(seen))))
        return None

    def _dependencies_on_output(self, run: Run) -> Iterator[Dependency]:
        """The output as the run saw and left it, so that no later edit is taken for part of it."""
        top, folders = self._target.folder, run.planned.spec.folders
        kept = {path: info for path, info in run.found.present.items() if path not in run.decision.deleted}
        files: dict[str, dict[str, FileVersion]] = {folder: {} for folder in folders}
        for path, info in (kept | {path: receipt.info for path, receipt in run.receipts.items()}).items():
            folder, _, name = path.rpartition("/")
            if folder in files:
                files[folder][name] = info
            else:
                yield self._dependency(top / path, "file", _of_file(info), ["dest"])
        for folder, held in files.items():
            yield self._dependency(top / folder, "files", _of_files(held), ["dest"])
        claim = self._ledger.claim_location(run.lease.name)
        yield self._dependency(claim, "file", _of_file(run.claim_version), ["dest"])

    def saved(self, basis: Basis | None, run: Run) -> Report:
        """Record the run's outcome, and give its report. Without a record, the next run only takes longer."""
        report = run.report()
        if basis is None or self._request is None:
            return report
        try:
            dependencies = [*basis.dependencies, *self._dependencies_on_output(run)]
            mode = self._mode if run.decision.depends_on_mode else ""
            size = sum(file_sizes(run.planned).values())
            files, notes = run.planned.spec.files, list(report.notes)
            outcome = Outcome(
                basis.request, dependencies, mode, files, size, report.copied, notes, report.quantized_share
            )
            if outcome != self._stored:
                self._ledger.save_outcome(self._file, outcome)
        except (_Unsure, Error, UnicodeEncodeError) as error:
            log.info("keeping no record of the outcome at %s: %s", report.dest, error or "it has no version")
        return report
