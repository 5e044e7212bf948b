"""ckptio bulk"""

import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ckptio
from ckptio._cli import failures, options, output
from ckptio._cli.conversion_options import DryRun, Overwrite, with_plan_options
from ckptio._model.errors import ArgumentError, error_prefix
from ckptio._model.sizes import counted, format_size

if TYPE_CHECKING:
    from ckptio._storage.store import Location
    from ckptio._stream.progress import Callback

_LOG_SECONDS = 30
_MOST_FAILURES_SHOWN = 20


class _Tally:
    def __init__(self, jobs: int, dry_run: bool) -> None:
        statuses = ["planned"] if dry_run else ["converted", "skipped"]
        self.jobs, self.counts = jobs, Counter(dict.fromkeys([*statuses, "failed"], 0))
        self.rows: list[dict[str, Any]] = []
        self.bytes = 0
        self._dry_run, self._start = dry_run, time.monotonic()

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.counts[row["status"]] += 1
        self.bytes += row["bytes"]

    def __str__(self) -> str:
        return f"{len(self.rows):,} of {counted(self.jobs, 'job')}, {self.counts['failed']:,} failed"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def print(self, as_json: bool, error: ckptio.Error | None = None) -> None:
        self._print_summary(as_json, error)
        output.doubts([_about(row, doubt) for row in self.rows for doubt in row["doubts"]])

    def _print_summary(self, as_json: bool, error: ckptio.Error | None) -> None:
        seconds = self.seconds
        if as_json:
            summary = {**self.counts, "bytes": self.bytes, "seconds": round(seconds, 3), "jobs": self.rows}
            output.as_json(summary | (failures.as_fields(error) if error else {}))
            return
        failed = [row for row in self.rows if row["status"] == "failed"]
        for row in failed[:_MOST_FAILURES_SHOWN]:
            output.line(f"failed: {_about(row, row['error'])}")
        if len(failed) > _MOST_FAILURES_SHOWN:
            output.line(f"and {len(failed) - _MOST_FAILURES_SHOWN:,} more failures: --report lists them all")
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        size = format_size(self.bytes)
        moved = f"would write {size}" if self._dry_run else f"{size} written in {seconds:.1f} s"
        output.line(f"{counted(self.jobs, 'job')}: {counts}; {moved}")


def _about(row: dict[str, Any], text: str) -> str:
    return text if text.startswith(row["source"]) else f"{row['source']}: {text}"


@contextmanager
def _progress(tally: _Tally) -> Iterator["Callback"]:
    """A bar in a terminal, and a line now and then in a log."""
    from ckptio._stream.progress import terminal_bar

    if sys.stderr.isatty():
        with terminal_bar(tally) as bar:
            yield bar
        return
    last = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= _LOG_SECONDS:
            last = time.monotonic()
            output.message("progress", f"{tally}, {format_size(done)} of about {format_size(total)}")

    yield log


def _jobs(
    source: str | None, dest: str | None, listed: str | None, plan_options: dict[str, Any]
) -> list[tuple[str, str]]:
    from ckptio._bulk.jobs import read_jobs
    from ckptio._bulk.search import find_jobs

    source_options, dest_options = plan_options["source_options"], plan_options["dest_options"]
    if listed is not None and source is None:
        with error_prefix("--jobs"):
            jobs = read_jobs(listed, source_options)
        if not jobs:
            output.message("warning", "the list of jobs is empty")
        return jobs
    if listed is not None or source is None or dest is None:
        raise ArgumentError("give either SRC_PREFIX and DEST_PREFIX, or --jobs FILE")
    jobs, notes = find_jobs(source, dest, source_options, dest_options, plan_options["limits"])
    for note in notes:
        output.message("warning", note)
    return jobs


def _report_location(url: str, listed: str | None, plan_options: dict[str, Any]) -> "Location":
    from ckptio._bulk import rows
    from ckptio._bulk.jobs import identity
    from ckptio._storage.urls import locate

    with error_prefix("--report"):
        if listed and identity(listed) == identity(url):
            raise ArgumentError("the report would replace the list of jobs: give it another name")
        location = locate(url, plan_options["dest_options"])
        rows.check_destination(location)
    return location


def _running(**settings: Any) -> Any:
    return typer.Option(**settings, rich_help_panel="Jobs and workers")


@with_plan_options
def bulk(
    plan_options: dict[str, Any],
    source: Annotated[
        str | None, typer.Argument(metavar="SRC_PREFIX", help="Where to look for repos and lone checkpoints.")
    ] = None,
    dest: Annotated[
        str | None, typer.Argument(metavar="DEST_PREFIX", help="Where to mirror their layout.")
    ] = None,
    jobs: Annotated[
        str | None,
        _running(metavar="FILE", help='JSON Lines of {"source", "dest"}, in place of the prefixes.'),
    ] = None,
    workers: Annotated[
        int | None,
        _running(
            metavar="N", help="Each has --memory to itself. The default is one a core, if they fit in memory."
        ),
    ] = None,
    engine: Annotated[str, _running(metavar="local|ray", help="Local processes, or Ray.")] = "local",
    address: Annotated[
        str | None,
        _running(metavar="HOST:PORT", help="A Ray cluster. Without it, Ray starts on this machine."),
    ] = None,
    report: Annotated[
        str | None, _running(metavar="FILE", help="Write one row a job, to a .jsonl or .parquet file.")
    ] = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    as_json: options.Json = False,
    verbose: options.Verbose = 0,
) -> None:
    """Convert every repo under a prefix. The same command skips what is finished and resumes the rest."""
    from ckptio._bulk import rows
    from ckptio._bulk.api import check_engine, check_workers

    with error_prefix("--workers"):
        check_workers(workers)
    with error_prefix("--engine"):
        check_engine(engine)
    settings: dict[str, Any] = plan_options | {"workers": workers, "engine": engine, "address": address}
    ckptio.convert_many([], **settings)  # a mistyped option must not wait for a long listing
    location = _report_location(report, jobs, plan_options) if report else None
    pairs = _jobs(source, dest, jobs, plan_options)
    tally = _Tally(len(pairs), dry_run)
    try:
        with (
            _progress(tally) as progress,
            redirect_stdout(sys.stderr),  # where Ray prints its news
            closing(
                ckptio.convert_many(
                    pairs, overwrite=overwrite, dry_run=dry_run, progress=progress, **settings
                )
            ) as reports,
        ):
            for row in map(rows.row, reports):
                tally.add(row)
                for warning in row["warnings"]:
                    if warning not in row["doubts"]:
                        output.message("warning", _about(row, warning))
                if (
                    row["error"] and tally.seconds > _LOG_SECONDS
                ):  # in a short run, the summary is soon enough
                    output.message("failed", _about(row, row["error"]))
    except BaseException as error:
        # An interrupted run reports the jobs that ended. One that could not start spares the last report.
        if location and (tally.rows or not isinstance(error, ckptio.Error)):
            rows.save(tally.rows, location)
        raise
    try:
        if location:
            rows.save(tally.rows, location)
    except ckptio.Error as error:
        tally.print(as_json, error)  # The jobs did run, so one document holds both them and the error.
        raise
    tally.print(as_json)
    if tally.counts["failed"]:
        raise typer.Exit(1)
