"""The jobs of a bulk run: each one's places and options, and which of them would collide."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckptio._addresses.azure_address import AzureAddress
from ckptio._addresses.chains import is_url, links_of
from ckptio._addresses.owners import assigned, takes, with_scheme
from ckptio._addresses.parts import Address
from ckptio._addresses.redact import shown
from ckptio._bulk.choice import path_matches
from ckptio._bulk.job_lines import options_in, unknown_keys
from ckptio._core.errors import ArgumentError, error_prefix
from ckptio._core.notes import Note
from ckptio._core.options import Options
from ckptio._records.report import Report
from ckptio._repo import filenames

_PLACES = ("adapter", "files_from")


def absolute(place: str, folder: str | None = None) -> str:
    """A worker's current folder may not be ours. A final slash has a meaning, and stays."""
    return place if is_url(place) else os.path.join(folder or os.getcwd(), os.path.expanduser(place))


def identity(place: str) -> str:
    """The same for two spellings of one place."""
    place = place.removeprefix("file://")
    if not is_url(place):
        return os.path.realpath(place)
    address = Address.parse(place)
    if address.kind == "az":
        blob = AzureAddress.parse(place)
        return f"az://{blob.account.host if blob.account else ''}/{blob.path}"
    return (f"{address.kind}://{address.place}" if address.kind in ("s3", "gs") else place).rstrip("/")


def allowed_for(path: str, options: Options) -> Options:
    """The options, with each `CODE:GLOB` of `allow` as a plain code if the glob matches the path."""
    rules = (each.partition(":") for each in options.allow)
    codes = tuple(code for code, colon, glob in rules if not colon or path_matches(path, glob))
    return replace(options, allow=codes)


def with_absolute_places(options: Options, folder: str | None = None) -> Options:
    places: dict[str, Any] = {
        name: absolute(with_scheme(v, options.source_options), folder)
        for name in _PLACES
        if isinstance(v := getattr(options, name), str)
    }
    return replace(options, **places)


class Job(NamedTuple):
    source: str
    dest: str
    given: tuple[str, str]
    options: dict[str, Any]
    """Its own, as they were given."""
    folder: str | None = None
    """Where the relative paths among those start."""
    notes: tuple[Note, ...] = ()
    nested: tuple[str, ...] = ()
    """The paths in this job's repo that other jobs convert into its destination."""
    spared: tuple[str, ...] = ()
    """The paths from its destination that other jobs read."""
    problem: str = ""
    """Why it cannot run beside the others."""
    path: str | None = None
    """Its source's path under the prefix, if it was found there."""
    is_guess: bool = False
    """Whether it is to be passed over if its source turns out to be no checkpoint."""
    packed_bytes: int = 0
    """The size of its source, if that is an archive, which planning may have to unpack."""
    may_be_done: bool = True
    """False if a listing has shown that no outcome is recorded for it."""
    beside: "tuple[Job, ...]" = ()
    """The folders to carry over once it has succeeded."""
    way: str = ""
    """For such a folder, the path to it from that job's destination."""

    @property
    def other_inputs(self) -> list[str]:
        """The places that its own options name."""
        own = (self.options.get(name) for name in _PLACES)
        return [absolute(place, self.folder) for place in own if isinstance(place, str)]

    @property
    def shown(self) -> dict[str, Any]:
        """Reports name a job as it was given, less any credentials."""
        return {"source": shown(self.given[0]), "dest": shown(self.given[1])}

    def options_within(self, shared: Options) -> Options:
        """The run's options with the job's own. A job may take less than the run allows, and never more."""
        options = shared
        if self.options:
            own = with_absolute_places(shared.parse(self.options), self.folder)
            memory, update = min(own.memory, shared.memory), own.update and shared.update
            options = replace(own, memory=memory, update=update, allow=(*shared.allow, *own.allow))
        path = self.given[0] if self.path is None else self.path
        return allowed_for(path, options) if options.allow else options

    def ended(self, report: Report) -> Report:
        own = {name: shown(value) if name in _PLACES else value for name, value in self.options.items()}
        return replace(report, **self.shown, notes=[*self.notes, *report.notes], options=own)


def assigned_to(
    jobs: Sequence[Job], options: Options, file: str | None = None, report: object = None
) -> Options:
    """The run's options, with those for storage tied to one store and host each, wherever the jobs lead.

    The `file` that lists the jobs comes first, as it was opened with the source's options if it `takes` them.
    """
    sources, dests = [job.source for job in jobs], [job.dest for job in jobs]
    sources += [job.given[0] for job in jobs]
    inputs = [job.options.get(name) for job in jobs if job.options for name in _PLACES]
    if file and takes(file, options.source_options):
        sources, inputs = [file], [*sources, *inputs]
    return assigned(options, sources, dests, inputs, [report])


def failure(error: str, error_type: str, doubts: Sequence[Note] = ()) -> Report:
    """The report of a failed job. `Job.ended` gives it its names."""
    idle: dict[str, Any] = {"work_seconds": 0.0, "requests": 0, "retries": 0, "source": None, "dest": ""}
    return Report(**idle, status="failed", error=error, error_type=error_type, notes=doubts)


def _job(number: int, pair: Any, shared: Options) -> Job:
    places: Any = [pair.get("source"), pair.get("dest")] if isinstance(pair, Mapping) else pair
    try:
        source, dest = map(os.fspath, () if isinstance(places, str) else places)
        if not all(place and isinstance(place, str) and "\0" not in place for place in (source, dest)):
            raise ValueError
    except (TypeError, ValueError):
        # The message leaves the job out, as it may hold a secret.
        raise ArgumentError(f"job {number:,} is not a (source, dest) pair of paths or URLs") from None
    given = source, dest
    source, dest = with_scheme(source, shared.source_options), with_scheme(dest, shared.dest_options)
    if any(link.startswith("memory://") for link in (*links_of(source), *links_of(dest))):
        raise ArgumentError(f"job {number:,} uses memory://, which workers cannot reach: use ckptio.convert")
    row = pair if isinstance(pair, Mapping) else {}
    with error_prefix(f"job {number:,}"):
        options = options_in(row)
    folder = os.getcwd() if options else None
    return Job(absolute(source), absolute(dest), given, options, folder, tuple(unknown_keys(row)))


def _above(place: str) -> Iterator[str]:
    while place := place.rpartition("/")[0]:
        yield place


def _nested(places: list[tuple[str, str]]) -> dict[str, list[str]]:
    """By destination, the value of `Job.nested`."""
    sources = {dest: source for source, dest in places}
    found: dict[str, list[str]] = {}
    for source, dest in places:
        for outer in _above(dest):
            if outer in sources:
                paths = dest.removeprefix(f"{outer}/"), source.removeprefix(f"{sources[outer]}/")
                found.setdefault(outer, []).extend(path for path in paths if path != source)
    return found


def _has_other(readers: Mapping[str, set[int]], place: str, number: int) -> bool:
    return any(each != number for each in readers.get(place, ()))


def _spared(dests: list[str], readers: Mapping[str, set[int]]) -> list[set[str]]:
    """For each destination, the value of `Job.spared`. `readers` has the numbers of each input's jobs."""
    numbers = {dest: number for number, dest in enumerate(dests)}
    spared = [
        {""} if any(_has_other(readers, outer, number) for outer in _above(dest)) else set[str]()
        for number, dest in enumerate(dests)
    ]
    for place, jobs in readers.items():
        # A file is read with the config and the tokenizer beside it.
        folder = place.rpartition("/")[0] if filenames.parse(place.rpartition("/")[2]) else place
        for outer in (folder, *_above(folder)):
            if outer in numbers and jobs != {numbers[outer]}:
                spared[numbers[outer]].add(folder[len(outer) + 1 :])
    return spared


def vetted(
    pairs: Iterable[Any], unchosen: Iterable[tuple[str, str]] = (), options: Options | None = None
) -> list[Job]:
    """Each job that would get in another's way has a `problem`.

    The `unchosen` jobs do not run, but their sources are inputs too, and no repo's own files.
    """
    shared = options or Options()
    jobs = [_job(number, pair, shared) for number, pair in enumerate(pairs, 1)]
    places = [(identity(source), identity(dest)) for source, dest in (*(job[:2] for job in jobs), *unchosen)]
    dests = [dest for _, dest in places[: len(jobs)]]
    readers: dict[str, set[int]] = {}
    for number, (source, _) in enumerate(places):
        for place in (source, *map(identity, jobs[number].other_inputs if number < len(jobs) else ())):
            readers.setdefault(place, set()).add(number)
    writers: dict[str, list[Job]] = {}
    for job, dest in zip(jobs, dests):
        writers.setdefault(dest, []).append(job)
    nested, checked = _nested(places), []
    for number, (job, dest, spared) in enumerate(zip(jobs, dests, _spared(dests, readers))):
        if rival := next((other for other in writers[dest] if other is not job), None):
            clash = f"the destination of {rival.shown['source']}"
        else:
            clash = "the source of another job" if _has_other(readers, dest, number) else ""
        problem = clash and f"{job.shown['dest']} is also {clash}: give each job a destination of its own"
        checked.append(
            job._replace(nested=tuple(nested.get(dest, ())), spared=tuple(spared), problem=problem)
        )
    return checked
