"""`ckptio.convert_many`, and the run behind it."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import cloudpickle

from ckptio._bulk.driver import Driver
from ckptio._bulk.engine import Engine, default_workers
from ckptio._bulk.jobs import Job, absolute, vetted
from ckptio._bulk.outcomes import Trees
from ckptio._bulk.processes import Processes, check_platform
from ckptio._bulk.steps import Shared, measured
from ckptio._convert.api import check_options, takes_the_options_of_plan
from ckptio._convert.report import Report
from ckptio._model.errors import ArgumentError, error_prefix
from ckptio._model.sizes import parse_size
from ckptio._storage.urls import Url
from ckptio._storage.workers import CONNECTIONS, parallel_map
from ckptio._stream.progress import Progress, metered

# Reports come out, and an interruption loses at most this many.
_JOBS_CHECKED_AT_ONCE = 1024


def check_workers(workers: int | None) -> None:
    if workers is not None and not workers >= 1:
        raise ArgumentError(f"workers is a count of 1 or more, not {workers}")


def check_engine(name: str) -> None:
    if name not in ("local", "ray"):
        raise ArgumentError(f"the engine is 'local' or 'ray', not {name!r}")


def engine_named(name: str, workers: int | None, memory: int, address: str | None) -> Callable[[], Engine]:
    check_workers(workers)
    check_engine(name)
    if name == "ray":
        from ckptio._bulk.cluster import Cluster

        return partial(Cluster, workers, memory, address)
    if address:
        raise ArgumentError("--address names a Ray cluster: give --engine ray (engine='ray') too")
    check_platform()
    return partial(Processes, workers or default_workers(memory))


class Run:
    """Making one refuses the settings that would fail every job."""

    def __init__(
        self,
        options: Mapping[str, Any],
        *,
        workers: int | None,
        engine: str,
        address: str | None,
        overwrite: bool,
        update: bool,
        dry_run: bool,
        verify: bool = False,
    ) -> None:
        """`options` are keywords of `plan`, with `memory` among them."""
        budget = parse_size(options["memory"])
        self._start = engine_named(engine, workers, budget, address)
        options = {**options, "memory": budget}
        check_options(**options)
        for name in ("adapter", "files_from"):
            if isinstance(options.get(name), str | os.PathLike):
                options[name] = absolute(os.fspath(options[name]))
        self._shared = Shared(options, budget, overwrite, update, dry_run, verify)
        try:
            self._pickled = cloudpickle.dumps(self._shared)
        except Exception as error:
            raise ArgumentError(f"the options cannot be sent to the workers: {error}") from None

    def check(self, job: Job) -> None:
        """Refuse the options of its own that do not go with the run's."""
        if job.options:
            with error_prefix(f"the job for {job.shown['source']}"):
                if job.options.get("update") and not (self._shared.update or self._shared.overwrite):
                    raise ArgumentError("a job may not widen what the run can do: give --update for the run")
                check_options(**self._shared.of(job).options)

    def _unchanged(self, job: Job, trees: Trees) -> tuple[Job, Report | None]:
        def look() -> tuple[bool, Report | None]:
            outcomes = self._shared.of(job).outcomes(job, trees)
            return outcomes.may_exist(), outcomes.unchanged(dry_run=self._shared.dry_run)

        (may_exist, report), effort = measured(look)
        if report:
            return job, replace(job.ended(report), seconds=effort.work_seconds, **effort._asdict())
        return job._replace(may_be_done=may_exist), None

    def _sift(self, jobs: list[Job], trees: Trees, left: list[Job]) -> Iterator[tuple[Job, Report]]:
        """The driver has listed both prefixes, so it can tell without a worker what has nothing to do."""
        for start in range(0, len(jobs), _JOBS_CHECKED_AT_ONCE):
            some, threads = jobs[start : start + _JOBS_CHECKED_AT_ONCE], CONNECTIONS if any(trees) else 1
            looked = parallel_map(partial(self._unchanged, trees=trees), some, threads)
            left += [job for job, report in looked if report is None]
            yield from ((job, report) for job, report in looked if report)

    def reports(
        self, jobs: list[Job], progress: Progress, trees: Trees | None = None
    ) -> Generator[tuple[Job, Report], None, None]:
        yield from ((job, job.failed(job.problem, "PlanError")) for job in jobs if job.problem)
        left = [job for job in jobs if not job.problem]
        if trees is not None:
            sound, left = left, []
            yield from self._sift(sound, trees, left)
        if not left:
            return
        engine = self._start()
        try:
            with metered(False if self._shared.dry_run else progress, "converting", 0) as meter:
                yield from Driver(left, engine, self._pickled, self._shared.memory, meter).reports()
        finally:
            engine.cancel()


@takes_the_options_of_plan
def convert_many(
    jobs: Iterable[tuple[Url, Url] | Mapping[str, Any]],
    *,
    workers: int | None = None,
    engine: str = "local",
    address: str | None = None,
    memory: int | str = "512MiB",
    overwrite: bool = False,
    update: bool = False,
    dry_run: bool = False,
    progress: Progress = None,
    **options: Any,
) -> Generator[Report, None, None]:
    """Convert many checkpoints in other processes, and yield each one's report as it ends.

    The work happens as you iterate, and stops when you close the iterator. A job that fails is reported, and
    raises nothing.

    Args:
        jobs: Pairs of a source and a destination, or dicts with `source`, `dest` and options of their own.
        workers: How many processes to use. By default, what the cores and the memory allow.
        engine, address: "local"; or "ray", with the address of a cluster if it is not the default one.
        memory: The most tensor data that each worker holds at a time.
        overwrite: Replace whatever else is at a destination.
        update: Replace only what ckptio itself wrote there, from another source or with other options.
        dry_run: Say what each job would write and delete, and change nothing.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

    >>> jobs = [("model", "out/a"), ("tuned", "out/b")]
    >>> [report.status for report in ckptio.convert_many(jobs, workers=1, cast="bfloat16")]
    ['converted', 'converted']
    """
    run = Run(
        options | {"memory": memory},
        workers=workers,
        engine=engine,
        address=address,
        overwrite=overwrite,
        update=update,
        dry_run=dry_run,
    )
    listed = vetted(jobs)
    for job in listed:
        run.check(job)

    def reports() -> Generator[Report, None, None]:
        with closing(run.reports(listed, progress)) as ended:
            yield from (report for _, report in ended)

    return reports()
