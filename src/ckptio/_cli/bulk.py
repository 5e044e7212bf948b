"""ckptio bulk"""

import sys
import time
from collections import Counter
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any

import typer

import ckptio
from ckptio._cli import failures, options, output
from ckptio._cli.flags import Flags
from ckptio._core.errors import quote_list
from ckptio._core.progress import terminal_bar
from ckptio._core.sizes import counted, format_size

_LOG_SECONDS = 30
_MOST_SHOWN = 20
_LISTS = ("passed_over", "too_young", "left_behind", "orphans", "errors")


def _print_some(label: str, texts: list[str], where: str) -> None:
    for text in texts[:_MOST_SHOWN]:
        output.line(f"{label}: {text}")
    if len(texts) > _MOST_SHOWN:
        output.line(f"and {len(texts) - _MOST_SHOWN:,} more: {where} lists them all")


def _about(job: "ckptio.Report", text: object) -> str:
    return output.about(str(job.source), str(text))


def _forecast(job: "ckptio.Report") -> str:
    deleted = f", and delete {quote_list(job.would_delete)}" if job.would_delete else ""
    return f"{job.dest} ({format_size(job.would_write or 0)}{deleted})"


class _Display:
    """Prints what happens while a run goes on, and its summary."""

    def __init__(self, dry_run: bool) -> None:
        self.result: ckptio.BulkReport | None = None
        self._dry_run, self._ended, self._failed = dry_run, 0, 0
        self._start = self._last_logged = time.monotonic()

    def __str__(self) -> str:
        total = counted(self.result.total if self.result else 0, "job")
        return f"{self._ended:,} of {total}, {self._failed:,} failed"

    def follow(self, result: "ckptio.BulkReport") -> None:
        self.result = result
        if not (result.total or result.passed_over):
            output.message("warning", "the list of jobs is empty")
        for job in result.jobs[self._ended :]:
            self._ended, self._failed = self._ended + 1, self._failed + bool(job.error)
            for note in job.notes:
                # A glob that all jobs share may well miss in some repos.
                if note.level == "warning" and (note.code != "keep-unmatched" or "keep" in job.options):
                    output.message("warning", _about(job, note))
            if job.error and time.monotonic() - self._start > _LOG_SECONDS:  # else the summary is soon enough
                output.message("failed", _about(job, job.error))

    def log(self, done: int, total: int) -> None:
        """Print a line now and then, in place of a bar."""
        if time.monotonic() - self._last_logged >= _LOG_SECONDS:
            self._last_logged = time.monotonic()
            output.message("progress", f"{self}, {format_size(done)} of about {format_size(total)}")

    def conclude(self, as_json: bool, error: ckptio.Error | None = None) -> None:
        """Print the summary, unless the run ended before its jobs were known."""
        if (result := self.result) is None:
            return
        statuses = ["planned", "failed"] if self._dry_run else ["converted", "skipped", "failed"]
        counts = {status: sum(job.status == status for job in result.jobs) for status in statuses}
        written = sum(job.bytes for job in result.jobs)
        left = sum(job.would_write or 0 for job in result.jobs)
        seconds = time.monotonic() - self._start
        output.doubts += [_about(job, doubt) for job in result.jobs if not job.error for doubt in job.doubts]
        if as_json:
            figures = {"bytes": written, "seconds": round(seconds, 3)}
            figures |= {"would_write": left} if self._dry_run else {}
            lists = {name: getattr(result, name) for name in _LISTS}
            cause = failures.as_fields(error) if error else {}
            output.as_json({**counts, **figures, **lists, "jobs": result.rows[: result.total], **cause})
            return
        for action in ("write", "update") if self._dry_run else ():
            forecasts = [_forecast(job) for job in result.jobs if job.action == action]
            _print_some(f"would {action}", forecasts, "--report")
        weightless = sorted(set(result.passed_over).difference(result.too_young))
        _print_some("passed over, as it has no weights to convert", weightless, "--json")
        _print_some("passed over, as it is younger than --min-age", result.too_young, "--json")
        _print_some("left behind, as it is in no job", result.left_behind, "--json")
        _print_some("kept, though its source is gone", result.orphans, "--json")
        # The other jobs were cut short with the run, whose cause is printed once.
        failed = [_about(job, job.error) for job in result.jobs[: self._ended] if job.error]
        _print_some("failed", [*result.errors, *failed], "--report")
        summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        moved = f"{format_size(written)} written in {seconds:.1f} s"
        if self._dry_run:
            actions = Counter(job.action for job in result.jobs if job.action)
            listed = ", ".join(f"{n:,} to {action}" for action, n in actions.items())
            summary += listed and f" ({listed})"
            moved = f"would write {format_size(left)}"
        output.line(f"{counted(result.total, 'job')}: {summary}; {moved}")


def _running(**settings: Any) -> Any:
    return typer.Option(**settings, rich_help_panel="Jobs and workers")


def bulk(
    flags: Flags,
    keywords: dict[str, Any],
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
    min_age: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Pass over repos with a file younger than this, such as 15m."),
    ] = None,
) -> None:
    """Convert every repo under a prefix. The same command skips what is finished and resumes the rest."""
    display = _Display(keywords["dry_run"])
    keywords |= {"jobs": jobs, "only": only or (), "skip": skip or (), "latest": latest, "min_age": min_age}
    keywords |= {"workers": workers, "engine": engine, "address": address, "report": report}
    try:
        with (
            terminal_bar(display) if sys.stderr.isatty() else nullcontext(display.log) as progress,
            redirect_stdout(sys.stderr),  # what a recipe's module prints is not one of our results
        ):
            result = ckptio.bulk(source, dest, progress=progress, on_change=display.follow, **keywords)
    except KeyboardInterrupt:
        display.conclude(flags.as_json)
        advice = "What is finished stays, and the same command goes on from here"
        output.message("interrupted", f"after {display}. {advice}")
        raise
    except Exception as problem:
        if display.result is None:
            raise
        error = failures.as_ckptio_error(problem)
        # The jobs did run, so one document holds both them and the error.
        display.conclude(flags.as_json, error)
        raise error from None
    display.conclude(flags.as_json)
    raise typer.Exit(0 if result.ok else 1)
