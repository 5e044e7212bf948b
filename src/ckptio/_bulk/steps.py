"""A job's conversion as the three kinds of work that workers do: begin it, write each shard, finish it.

Each is safe to repeat. Only `Finish` marks a destination as done, so a job whose worker died is never
mistaken for one that an earlier run converted. A run travels as a pickle, which the driver need not open.
"""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ckptio._addresses import endpoints
from ckptio._addresses.redact import redact
from ckptio._bulk.jobs import Job, failure
from ckptio._bulk.outcomes import Basis, Outcomes
from ckptio._convert import shard
from ckptio._convert.carrying import plan_carrying
from ckptio._convert.planner import plan
from ckptio._convert.run import Run, abandon, begin, decided, finish, forecast, write_all
from ckptio._convert.safety import source_locations
from ckptio._convert.switch import finishing_switches
from ckptio._convert.target import target_of
from ckptio._core import watch
from ckptio._core.errors import ArgumentError, Error, PlanError, type_name
from ckptio._core.notes import DoubtError, noted
from ckptio._core.options import Options
from ckptio._core.progress import Meter
from ckptio._core.workers import Cancelled, Workers, gather
from ckptio._formats.diagnose import NoCheckpoint
from ckptio._records import plan_json
from ckptio._records.lease import Refusal
from ckptio._records.ledger import Ledger
from ckptio._records.report import JobAction, Report
from ckptio._repo.folder_map import EmptyArchive
from ckptio._stream.budget import bulk_step_memory, shares

T = TypeVar("T")


class Effort(NamedTuple):
    work_seconds: float = 0.0
    requests: int = 0
    retries: int = 0

    def plus(self, other: "Effort") -> "Effort":
        return Effort._make(map(sum, zip(self, other)))


def measured(work: Callable[[], T]) -> tuple[T, Effort]:
    start = time.monotonic()
    with watch.watching() as counts:
        result = work()
    return result, Effort(time.monotonic() - start, counts.requests, counts.retries)


@dataclass(frozen=True, kw_only=True)
class JobStep:
    nbytes: int = 0
    """The tensor data that it moves."""

    @property
    def memory(self) -> int:
        return bulk_step_memory(self.nbytes)

    def run(self, shared: Options, memory: int, retry: bool) -> "Report | RemainingSteps | ShardDone | None":
        raise NotImplementedError


class ShardDone(NamedTuple):
    size: int
    pickled: bytes


class RemainingSteps(NamedTuple):
    """What is left of a job once it has begun."""

    writes: "list[Write]"
    last: "Finish | Begin"
    action: JobAction


def _can_travel(run: Run, options: Options) -> bool:
    """Whether other processes can reach the data. A recipe or an adapter may bring arrays of its own."""
    try:
        return (options.recipe is None and isinstance(options.adapter, str | None)) or bool(
            plan_json.dumps(run.planned.spec, run.planned.options)
        )
    except PlanError:
        return False


def _is_unpacked_here(run: Run) -> bool:
    """Whether planning has unpacked the source, as any other worker would have to again."""
    first = [entry.node for task in run.tasks[:1] for entry in task.entries[:1]]
    return any(location.store.is_unpacked for location in source_locations(first))


@dataclass(frozen=True)
class Begin(JobStep):
    job: Job
    does_all: bool = False
    """Whether it also writes and finishes, for a run that cannot travel."""

    def run(self, shared: Options, memory: int, retry: bool) -> Report | RemainingSteps:
        job, options = self.job, self.job.options_within(shared)
        outcomes = Outcomes(job, options)
        if job.may_be_done and (report := outcomes.unchanged()):
            return report
        try:
            with finishing_switches(job.dest, options), watch.noting() as seen:
                if job.way:
                    planned = plan_carrying(job.source, job.dest, options, job.spared)
                else:
                    planned = plan([job.source], job.dest, options, nested=job.nested, spared=job.spared)
        except (EmptyArchive, NoCheckpoint) as error:
            # One that had weights when it was converted has got worse.
            if not job.is_guess or Ledger(target_of(job.dest, options).folder).claims():
                raise
            return failure(str(error), type_name(error), [noted("passed-over", str(error))])
        for note in planned.spec.notes if "keep" in job.options else ():
            if note.code == "keep-unmatched":  # A job's own glob is meant for this very repo.
                raise ArgumentError(note.text)
        run = decided(planned.within(memory), is_mirror=job.path is not None)
        if options.dry_run:
            return forecast(run)
        does_all = self.does_all or _is_unpacked_here(run)
        if not (run.is_done or does_all or _can_travel(run, options)):
            whole = Begin(job, True, nbytes=sum(task.nbytes for task in run.tasks))
            return RemainingSteps([], whole, run.decision.action)
        basis, run = outcomes.basis(seen), begin(run)
        if run.is_done or does_all:
            return outcomes.saved(basis, finish(write_all(run, False)))
        run = replace(run, planned=planned)
        writes = [Write(task.file, pickle.dumps(run.writing(task)), nbytes=task.nbytes) for task in run.tasks]
        return RemainingSteps(writes, Finish(job, pickle.dumps(run), basis, {}), run.decision.action)


@dataclass(frozen=True)
class Write(JobStep):
    file: str
    pickled: bytes

    def run(self, shared: Options, memory: int, retry: bool) -> ShardDone:
        job: shard.ShardWrite = pickle.loads(self.pickled)
        job.lease.ledger.folder.store.shares_worker = 3 * memory < shared.memory
        if retry:
            job.lease.ledger.clear_partial([self.file])
        written = shard.write(job._replace(options=job.options.within(memory)), Meter(0))
        return ShardDone(written.receipt.size, pickle.dumps(written))


@dataclass(frozen=True)
class Finish(JobStep):
    job: Job
    pickled: bytes
    basis: Basis | None
    shards: dict[str, ShardDone]
    has_failed: bool = False
    """Whether a shard failed, so that all there is to do is to leave an earlier output as it was."""

    def run(self, shared: Options, memory: int, retry: bool) -> Report | None:
        run: Run = pickle.loads(self.pickled)
        if self.has_failed:
            abandon(run)
            return None
        written = {file: pickle.loads(each.pickled) for file, each in self.shards.items()}
        run = replace(run, planned=run.planned.within(memory)).having_written(written)
        run = finish(run, is_retry=retry)
        if self.basis is None:
            return run.report()
        return Outcomes(self.job, self.job.options_within(shared)).saved(self.basis, run)


def run_batch(
    pickled: bytes, batch: list[tuple[JobStep, bool]], reached: set[str]
) -> tuple[list[tuple[object, Effort]], set[str]]:
    """Run steps side by side in one worker's memory, so that they wait for the store together.

    Each comes with whether it is a retry. A failure stays with its own step. The origins that have been
    `reached` go both ways, so that a new worker also waits out an outage.
    """
    endpoints.reached |= reached
    shared: Options = pickle.loads(pickled)
    memories = shares(shared.memory, [step.memory for step, _ in batch])

    def attempt(step: JobStep, retry: bool, memory: int) -> object:
        try:
            return step.run(shared, memory, retry)
        except Error as error:
            doubts = error.notes if isinstance(error, DoubtError) else ()
            report = failure(str(error), type_name(error), doubts)
            return replace(report, action="refuse") if isinstance(error, Refusal) else report
        except Cancelled:
            raise
        except BaseException as error:  # a recipe may even call sys.exit
            return failure(f"{type(error).__name__}: {redact(error)}", type_name(error))

    def run(step: JobStep, retry: bool, memory: int) -> tuple[object, Effort]:
        return measured(lambda: attempt(step, retry, memory))

    with Workers(len(batch)) as threads:
        results = gather([threads.submit(run, *each, memory) for each, memory in zip(batch, memories)])
    return results, set(endpoints.reached)
