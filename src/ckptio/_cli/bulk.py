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
from ckptio._cli.conversion_options import Overwrite, Update, with_plan_options
from ckptio._model.errors import ArgumentError, error_prefix, quote_list, type_name
from ckptio._model.sizes import counted, format_size

if TYPE_CHECKING:
    from ckptio._bulk.api import Run
    from ckptio._bulk.choice import Choice
    from ckptio._bulk.jobs import Job
    from ckptio._bulk.mirror import Found
    from ckptio._storage.store import Location
    from ckptio._stream.progress import Callback

_LOG_SECONDS = 30
_MOST_SHOWN = 20
_GO_ON = "the same command goes on from here"


def _print_some(label: str, texts: list[str], where: str) -> None:
    for text in texts[:_MOST_SHOWN]:
        output.line(f"{label}: {text}")
    if len(texts) > _MOST_SHOWN:
        output.line(f"and {len(texts) - _MOST_SHOWN:,} more: {where} lists them all")


def _about(row: dict[str, Any], text: str) -> str:
    return output.about(row["source"], text)


def _forecast(row: dict[str, Any]) -> str:
    deleted = f", and delete {quote_list(row['would_delete'])}" if row["would_delete"] else ""
    return str(row["dest"]) + (
        "" if row["action"] == "refuse" else f" ({format_size(row['would_write'])}{deleted})"
    )


class _Tally:
    def __init__(self, jobs: "list[Job]", found: "Found", dry_run: bool) -> None:
        statuses = ["planned"] if dry_run else ["converted", "skipped"]
        self.counts = Counter(dict.fromkeys([*statuses, "failed"], 0))
        self.rows: list[dict[str, Any]] = []
        self._jobs, self._found, self._dry_run, self._start = jobs, found, dry_run, time.monotonic()
        self._ended = Counter[tuple[str, str]]()

    def add(self, job: "Job", report: "ckptio.Report") -> dict[str, Any]:
        from ckptio._bulk import rows

        self.rows.append(row := rows.row(report, job.shown_options))
        self._ended[job.given] += 1
        self.counts[report.status] += 1
        return row

    def fail_the_rest(self, error: str, error_type: str) -> None:
        ended = self._ended.copy()
        for job in self._jobs:
            ended[job.given] -= 1
            if ended[job.given] < 0:
                self.add(job, job.failed(error, error_type))

    def __str__(self) -> str:
        return f"{len(self.rows):,} of {counted(len(self._jobs), 'job')}, {self.counts['failed']:,} failed"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def _total(self, column: str) -> int:
        return sum(row[column] or 0 for row in self.rows)

    def print(self, as_json: bool, error: ckptio.Error | None = None) -> None:
        if as_json:
            output.as_json(self._summary() | (failures.as_fields(error) if error else {}))
        else:
            self._print_lines()
        output.doubts([_about(row, doubt) for row in self.rows for doubt in row["doubts"]])

    def _summary(self) -> dict[str, Any]:
        return {
            **self.counts,
            "bytes": self._total("bytes"),
            **({"would_write": self._total("would_write")} if self._dry_run else {}),
            "seconds": round(self.seconds, 3),
            "passed_over": self._found.passed_over,
            "orphans": self._found.orphans,
            "jobs": self.rows,
        }

    def _print_lines(self) -> None:
        for action in ("write", "update", "refuse") if self._dry_run else ():
            _print_some(
                f"would {action}", [_forecast(r) for r in self.rows if r["action"] == action], "--report"
            )
        _print_some("passed over, as it has no weights to convert", self._found.passed_over, "--json")
        _print_some("kept, though its source is gone", self._found.orphans, "--json")
        failed = [row for row in self.rows if row["error"] and row["error_type"] != "Interrupted"]
        _print_some("failed", [_about(row, row["error"]) for row in failed], "--report")
        counts = ", ".join(f"{count:,} {status}" for status, count in self.counts.items())
        moved = f"{format_size(self._total('bytes'))} written in {self.seconds:.1f} s"
        if self._dry_run:
            actions = Counter(row["action"] for row in self.rows if row["action"])
            counts += f" ({', '.join(f'{n:,} to {action}' for action, n in actions.items())})" * bool(actions)
            # Where the destination cannot be read, all of the output may be left to write.
            left = sum(
                row["bytes"] if row["would_write"] is None else row["would_write"] for row in self.rows
            )
            moved = f"would write {format_size(left)}"
        output.line(f"{counted(len(self._jobs), 'job')}: {counts}; {moved}")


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
    source: str | None,
    dest: str | None,
    listed: str | None,
    plan_options: dict[str, Any],
    choice: "Choice",
    dry_run: bool,
) -> "tuple[list[Job], Found]":
    from ckptio._bulk.jobs import read_jobs, vetted
    from ckptio._bulk.mirror import Found, find_jobs

    source_options, dest_options = plan_options["source_options"], plan_options["dest_options"]
    if listed is not None and source is None:
        if any(choice):
            raise ArgumentError(
                "--only, --skip and --latest choose under a prefix: with --jobs, edit the list"
            )
        with error_prefix("--jobs"):
            jobs = vetted(read_jobs(listed, source_options))
        if not jobs:
            output.message("warning", "the list of jobs is empty")
        return jobs, Found([], [], [], [], [], None)
    if listed is not None or source is None or dest is None:
        raise ArgumentError("give either SRC_PREFIX and DEST_PREFIX, or --jobs FILE")
    found = find_jobs(
        source, dest, source_options, dest_options, plan_options["limits"], choice, dry_run=dry_run
    )
    for note in found.notes:
        output.message("warning", note)
    return vetted(found.jobs, found.unchosen), found


def _follow(run: "Run", jobs: "list[Job]", found: "Found", tally: _Tally) -> None:
    from ckptio._bulk.steps import UNUSED_KEEP

    # A glob may well miss in some repos. If it misses in all, it is likely mistyped.
    unused = Counter[str]()
    with (
        _progress(tally) as progress,
        redirect_stdout(sys.stderr),  # where Ray prints its news
        closing(run.reports(jobs, progress, found.trees)) as reports,
    ):
        for job, report in reports:
            row = tally.add(job, report)
            for warning in row["warnings"]:
                if warning.startswith(UNUSED_KEEP) and "keep" not in job.options:
                    unused[warning] += 1
                elif warning not in row["doubts"]:
                    output.message("warning", _about(row, warning))
            if row["error"] and tally.seconds > _LOG_SECONDS:  # in a short run, the summary is soon enough
                output.message("failed", _about(row, row["error"]))
    for warning, count in unused.items():
        if count >= sum(not row["error"] and "keep" not in row for row in tally.rows):
            output.message("warning", f"{warning} in any repo")


def _conclude(tally: _Tally, location: "Location | None", as_json: bool, error: ckptio.Error | None) -> None:
    from ckptio._bulk import rows

    try:
        if location:
            rows.save(tally.rows, location)
    except ckptio.Error as unsaved:
        tally.print(as_json, unsaved)  # The jobs did run, so one document holds both them and the error.
        raise
    tally.print(as_json, error)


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
        _running(metavar="FILE", help='JSON Lines of {"source", "dest", options}, in place of the prefixes.'),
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
    only: options.Only = None,
    skip: options.Skip = None,
    latest: Annotated[
        bool, typer.Option("--latest", help="Of a run with no final model, only the highest-numbered step.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what each job would write and delete, and change nothing.")
    ] = False,
    overwrite: Overwrite = False,
    update: Update = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read back each file that is written, before its index appears.")
    ] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = 0,
) -> None:
    """Convert every repo under a prefix. The same command skips what is finished and resumes the rest."""
    from ckptio._bulk.api import Run, check_engine, check_workers
    from ckptio._bulk.choice import Choice

    with error_prefix("--workers"):
        check_workers(workers)
    with error_prefix("--engine"):
        check_engine(engine)
    modes = {"overwrite": overwrite, "update": update, "dry_run": dry_run, "verify": verify}
    # This comes first, since a mistyped option must not wait for a long listing.
    run = Run(plan_options, workers=workers, engine=engine, address=address, **modes)
    location = _report_location(report, jobs, plan_options) if report else None
    listed, found = _jobs(source, dest, jobs, plan_options, Choice(only or (), skip or (), latest), dry_run)
    for job in listed:
        run.check(job)
    tally = _Tally(listed, found, dry_run)
    try:
        _follow(run, listed, found, tally)
    except KeyboardInterrupt:
        progress = str(tally)
        tally.fail_the_rest(f"the run was interrupted: {_GO_ON}", "Interrupted")
        _conclude(tally, location, as_json, None)
        output.message("interrupted", f"after {progress}. What is finished stays, and {_GO_ON}")
        raise
    except Exception as problem:
        if tally.rows:  # A run that could not start spares the last report.
            error = failures.as_ckptio_error(problem)
            tally.fail_the_rest(f"the run stopped: {error}", type_name(error))
            _conclude(tally, location, as_json, error)
            raise error from None
        raise
    _conclude(tally, location, as_json, None)
    if tally.counts["failed"] or (plan_options["strict"] and found.passed_over):
        raise typer.Exit(1)
