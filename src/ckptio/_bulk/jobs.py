"""Jobs as users give them: pairs, or a file of JSON Lines."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ckptio._convert.report import Report
from ckptio._model.errors import ArgumentError, quote
from ckptio._storage.chains import links_of
from ckptio._storage.redact import redact
from ckptio._storage.urls import Options, locate

_URL = re.compile(r"[a-zA-Z][\w+.-]+(://|::)")


def absolute(place: str) -> str:
    """A worker's current folder may not be ours. A final slash has a meaning, and stays."""
    return place if _URL.match(place) else os.path.join(os.getcwd(), os.path.expanduser(place))


def _shown(place: str) -> str:
    return redact(place) if _URL.match(place) else place


def identity(place: str) -> str:
    """The same for two spellings of one place."""
    place = place.removeprefix("file://")
    return re.sub("^s3a:", "s3:", place).rstrip("/") if _URL.match(place) else os.path.realpath(place)


class Job(NamedTuple):
    source: str
    dest: str
    given: tuple[str, str]
    nested: tuple[str, ...] = ()
    """The paths in this job's repo that other jobs convert into its destination."""

    @property
    def shown(self) -> dict[str, Any]:
        """Reports name a job as it was given, less any credentials."""
        return {"source": _shown(self.given[0]), "dest": _shown(self.given[1])}

    def failed(self, error: str) -> Report:
        return Report(**self.shown, status="failed", error=error)


def _job(number: int, pair: Any) -> Job:
    places: Any = [pair.get("source"), pair.get("dest")] if isinstance(pair, Mapping) else pair
    try:
        source, dest = map(os.fspath, () if isinstance(places, str) else places)
        if (
            not (source and dest and isinstance(source, str) and isinstance(dest, str))
            or "\0" in source + dest
        ):
            raise ValueError
    except (TypeError, ValueError):
        raise ArgumentError(
            f"job {number:,} is not a (source, dest) pair of paths or URLs: {redact(repr(pair))[:200]}"
        ) from None
    if any(link.startswith("memory://") for link in (*links_of(source), *links_of(dest))):
        raise ArgumentError(f"job {number:,} uses memory://, which workers cannot reach: use ckptio.convert")
    return Job(absolute(source), absolute(dest), (source, dest))


def _nested(places: list[tuple[str, str]]) -> dict[str, list[str]]:
    """By destination, the value of `Job.nested`."""
    sources = {dest: source for source, dest in places}
    found: dict[str, list[str]] = {}
    for source, dest in places:
        outer = dest
        while outer := outer.rpartition("/")[0]:
            if outer in sources:
                paths = dest.removeprefix(f"{outer}/"), source.removeprefix(f"{sources[outer]}/")
                found.setdefault(outer, []).extend(path for path in paths if path != source)
    return found


def vetted(pairs: Iterable[Any]) -> tuple[list[Job], list[Report]]:
    """The jobs that can run side by side, and a failure for each one that would get in another's way."""
    jobs = [_job(number, pair) for number, pair in enumerate(pairs, 1)]
    places = [(identity(job.source), identity(job.dest)) for job in jobs]
    sources = Counter(source for source, _ in places)
    writers: dict[str, list[Job]] = {}
    for job, (_, dest) in zip(jobs, places):
        writers.setdefault(dest, []).append(job)
    sound, refused, nested = [], [], _nested(places)
    for job, (source, dest) in zip(jobs, places):
        if rival := next((other for other in writers[dest] if other is not job), None):
            problem = f"the destination of {rival.shown['source']}"
        elif sources[dest] > (source == dest):
            problem = "the source of another job"
        else:
            sound.append(job._replace(nested=tuple(nested.get(dest, ()))))
            continue
        refused.append(
            job.failed(f"{job.shown['dest']} is also {problem}: give each job a destination of its own")
        )
    return sound, refused


def read_jobs(url: str, options: Options) -> list[tuple[str, str]]:
    """Other keys are ignored, so the rows of a report are jobs too. "-" is standard input."""
    if url == "-":
        data = sys.stdin.buffer.read()
    else:
        file = locate(url, options).file()
        data = file.read(0, file.size)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{_shown(url)} is not JSON Lines in UTF-8 ({error})") from None
    pairs = []
    for number, line in enumerate(re.split("\r\n?|\n", text), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            row, problem = None, f"is not JSON ({getattr(error, 'msg', error)})"
        else:
            problem = "lacks a source or a dest"
        pair: Any = (row.get("source"), row.get("dest")) if isinstance(row, dict) else (None, None)
        if not all(place and isinstance(place, str) for place in pair):
            raise ArgumentError(
                f"line {number:,} of {_shown(url)}, {quote(redact(line))}, {problem}: write one "
                '{"source": "...", "dest": "..."} a line'
            )
        pairs.append(pair)
    return pairs
