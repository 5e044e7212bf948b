"""Running a list of jobs on an engine, and keeping count of them."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

import cloudpickle

from ckptio._addresses.owners import check_reaches_workers
from ckptio._addresses.redact import redact
from ckptio._bulk.beside import with_folder
from ckptio._bulk.detached import ray_engine
from ckptio._bulk.driver import Driver
from ckptio._bulk.engine import ClusterLost, Engine, default_workers
from ckptio._bulk.jobs import Job, failure, with_absolute_places
from ckptio._bulk.mirror import Mirror
from ckptio._bulk.outcomes import Outcomes, Trees
from ckptio._bulk.processes import Processes, check_platform
from ckptio._bulk.result import BulkReport, unmatched_everywhere
from ckptio._bulk.steps import measured
from ckptio._convert.planner import check_options
from ckptio._core.errors import ArgumentError, blaming, error_prefix, type_name
from ckptio._core.notes import doubt_error, warn_of
from ckptio._core.options import Options
from ckptio._core.progress import Progress, metered
from ckptio._core.workers import CONNECTIONS, parallel_map
from ckptio._records import rows
from ckptio._records.report import Report
from ckptio._storage.store import Location

# Reports come out, and an interruption loses at most this many.
_JOBS_CHECKED_AT_ONCE = 1024
_INTERRUPTED = failure("the run was interrupted: the same command goes on from here", "Interrupted")
_UNDER_WAY = failure("the run is under way, or was killed: the same command goes on from here", "Interrupted")


def _stopped_by(error: BaseException) -> Report:
    """The report of a job that was unfinished when this ended the run."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return _INTERRUPTED
    kind = "Interrupted" if isinstance(error, ClusterLost) else type_name(error)
    return failure(f"the run stopped: {redact(error)}", kind)


def engine_named(name: str, workers: int | None, memory: int, address: str | None) -> Callable[[], Engine]:
    with blaming("workers"):
        if workers is not None and not workers >= 1:
            raise ArgumentError(f"workers is a count of 1 or more, not {workers}")
    with blaming("engine"):
        if name not in ("local", "ray"):
            raise ArgumentError(f"the engine is 'local' or 'ray', not {name!r}")
    if name == "ray":
        return ray_engine(workers, memory, address)
    if address:
        raise ArgumentError("--address names a Ray cluster: give --engine ray (engine='ray') too")
    check_platform()
    return partial(Processes, workers or default_workers(memory))


class Batch:
    """Jobs that share options and workers. Making one refuses the settings that would fail every job."""

    def __init__(self, options: Options, workers: int | None, engine: str, address: str | None) -> None:
        self._start = engine_named(engine, workers, options.memory, address)
        self.options = with_absolute_places(options)
        for storage in (options.source_options, options.dest_options):
            check_reaches_workers(storage)
        try:
            self._pickled = cloudpickle.dumps(self.options)
        except Exception as error:
            raise ArgumentError(f"the options cannot be sent to the workers: {error}") from None

    def check(self, jobs: list[Job]) -> None:
        """Refuse any job's own options that do not go with the run's."""
        for job in (job for job in jobs if job.options):
            with error_prefix(f"the job for {job.shown['source']}"):
                if job.options.get("update") and not (self.options.update or self.options.overwrite):
                    raise ArgumentError("a job may not widen what the run can do: give --update for the run")
                check_options(job.options_within(self.options))

    def _unchanged(
        self, job: Job, trees: Trees, folders: dict[str, Report | None]
    ) -> tuple[Job, Report | None]:
        """`folders` keeps what is known of those beside the jobs, since many jobs may share one."""

        def outcomes_of(each: Job) -> Outcomes:
            return Outcomes(each, each.options_within(self.options), trees)

        def look() -> tuple[bool, Report | None]:
            report = (outcomes := outcomes_of(job)).unchanged()
            for folder in job.beside:
                if report and folder.dest not in folders:
                    folders[folder.dest] = outcomes_of(folder).unchanged()
                report = report and (done := folders[folder.dest]) and with_folder(report, done, folder.way)
            return outcomes.may_exist(), report

        (may_exist, report), effort = measured(look)
        if report:
            return job, replace(job.ended(report), seconds=effort.work_seconds, **effort._asdict())
        return job._replace(may_be_done=may_exist), None

    def _sift(self, jobs: list[Job], trees: Trees, left: list[Job]) -> Iterator[tuple[Job, Report]]:
        """Report the jobs that the listings of both prefixes show to be done, and put the rest in `left`."""
        look = partial(self._unchanged, trees=trees, folders={})
        for start in range(0, len(jobs), _JOBS_CHECKED_AT_ONCE):
            some, threads = jobs[start : start + _JOBS_CHECKED_AT_ONCE], CONNECTIONS if any(trees) else 1
            looked = parallel_map(look, some, threads)
            left += [job for job, report in looked if report is None]
            yield from ((job, report) for job, report in looked if report)

    def reports(
        self,
        jobs: list[Job],
        progress: Progress,
        trees: Trees | None = None,
        on_start: Callable[[], object] = lambda: None,
    ) -> Generator[tuple[Job, Report], None, None]:
        """Run the jobs, and yield each with its report as it ends. `on_start` comes before any worker."""
        yield from ((job, job.ended(failure(job.problem, "PlanError"))) for job in jobs if job.problem)
        left = [job for job in jobs if not job.problem]
        if trees is not None:
            sound, left = left, []
            yield from self._sift(sound, trees, left)
        if not left:
            return
        on_start()
        engine = self._start()
        try:
            with metered(False if self.options.dry_run else progress, "converting", 0) as meter:
                yield from Driver(left, engine, self._pickled, self.options.memory, meter).reports()
        finally:
            engine.cancel()

    def run(
        self,
        found: Mirror,
        report: Location | None,
        progress: Progress,
        on_change: Callable[[BulkReport], object],
    ) -> BulkReport:
        """Run all the jobs, and save the report. If the run stops early, the rest count as failed."""
        self.check(found.jobs)
        result, no_jobs = found.result, set[str]()
        warn_of(note for note in result.notes if note.level != "doubt")

        def unfinished(cause: Report) -> list[Report]:
            if len(result.jobs) == result.total:
                return []
            ended, left = Counter((each.source, each.dest) for each in result.jobs), []
            for job in (job for job in found.jobs if job.source not in no_jobs):
                ended[names := (job.shown["source"], job.shown["dest"])] -= 1
                left += [job.ended(cause)] if ended[names] < 0 else []
            return left

        def save() -> None:
            # Saved before the work too, so that no kill leaves an earlier run's report to pass for this one.
            if report:
                rows.save(replace(result, jobs=[*result.jobs, *unfinished(_UNDER_WAY)]).rows, report)

        try:
            on_change(result)
            with closing(self.reports(found.jobs, progress, found.trees, save)) as reports:
                for job, outcome in reports:
                    if outcome.error and "passed-over" in outcome.codes:
                        no_jobs.add(job.source)
                        result.total -= 1
                        result.passed_over.append(str(outcome.source))
                    else:
                        result.jobs.append(outcome)
                    on_change(result)
        except BaseException as error:
            result.jobs += unfinished(_stopped_by(error))
            raise
        finally:
            save()
        result.notes += (unmatched := list(unmatched_everywhere(result.jobs)))
        result.errors += [str(doubt_error([doubt])) for doubt in unmatched if self.options.stops_at(doubt)]
        return result
