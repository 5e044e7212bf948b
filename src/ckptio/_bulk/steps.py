"""The three steps of a job, as workers run them: begin it, write each shard, finish it.

Each is plain data and safe to repeat. Only `Finish` marks a destination as done, so a job whose worker died
is never mistaken for one that an earlier run converted.
"""

import dataclasses
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from ckptio._bulk import job_options
from ckptio._bulk.jobs import Job, absolute
from ckptio._bulk.outcomes import Basis, Outcomes, Trees
from ckptio._checkpoint.names import MayMiss
from ckptio._convert import shard
from ckptio._convert.api import plan_of, with_defaults
from ckptio._convert.execution import Execution, RunState
from ckptio._convert.lease import Lease
from ckptio._convert.plan import Plan, unpack
from ckptio._convert.records import Receipt
from ckptio._convert.report import JobAction, Report
from ckptio._convert.resume import Refusal
from ckptio._convert.running import run_here
from ckptio._model.errors import Error, PlanError, quote, type_name
from ckptio._model.sizes import parse_size
from ckptio._storage import endpoints, watch
from ckptio._storage.redact import redact
from ckptio._storage.workers import Cancelled, Workers, gather
from ckptio._stream.budget import bulk_step_memory, shares

T = TypeVar("T")

UNUSED_KEEP = "no tensor matches --keep "


class Shared(NamedTuple):
    """What every job of a run has in common."""

    options: dict[str, Any]
    """For `ckptio.plan`."""
    memory: int
    overwrite: bool
    update: bool
    dry_run: bool
    verify: bool

    @property
    def storage(self) -> dict[str, Any]:
        return {name: self.options.get(name) for name in ("source_options", "dest_options")}

    def of(self, job: Job) -> "Shared":
        """With the job's own options. It may take less than the run allows, and never more."""
        if not job.options:
            return self
        own = job_options.for_plan(job.options)
        own |= {name: absolute(own[name], job.folder) for name in ("adapter", "files_from") if name in own}
        own["memory"] = min(self.memory, parse_size(own.get("memory", self.memory)))
        update = self.update and job.options.get("update", True)
        return self._replace(options=self.options | own, update=update)

    def plan(self, job: Job) -> Plan:
        options = with_defaults(self.options)
        keep = list(map(MayMiss, [options["keep"]] if isinstance(options["keep"], str) else options["keep"]))
        planned = plan_of([job.source], job.dest, options | {"keep": keep}, nested=job.nested)
        spec, folder = unpack(planned)
        unused = [UNUSED_KEEP + quote(glob) for glob in keep if not glob.has_matched]
        return Plan(replace(spec, warnings=(*unused, *spec.warnings)), folder)

    def outcomes(self, job: Job, trees: Trees | None = None) -> Outcomes:
        mode = {"overwrite": self.overwrite, "update": self.update}
        name = " ".join(key for key, is_on in mode.items() if is_on) or "default"
        return Outcomes(job, with_defaults(self.options), name, trees)

    def execution(self, planned: Plan, memory: int) -> Execution:
        spec, folder = unpack(_within(planned, memory))
        return Execution(spec, folder, overwrite=self.overwrite, update=self.update, verify=self.verify)


class Failure(NamedTuple):
    error: str
    error_type: str
    is_refusal: bool = False


class Effort(NamedTuple):
    work_seconds: float = 0.0
    requests: int = 0
    retries: int = 0

    def plus(self, other: "Effort") -> "Effort":
        return Effort(
            self.work_seconds + other.work_seconds,
            self.requests + other.requests,
            self.retries + other.retries,
        )


def measured(work: Callable[[], T]) -> tuple[T, Effort]:
    start = time.monotonic()
    with watch.watching() as counts:
        result = work()
    return result, Effort(time.monotonic() - start, counts.requests, counts.retries)


def _within(planned: Plan, memory: int) -> Plan:
    spec, folder = unpack(planned)
    return Plan(
        replace(spec, settings=replace(spec.settings, memory=min(memory, spec.settings.memory))), folder
    )


@dataclass(frozen=True, kw_only=True)
class Step:
    nbytes: int = 0
    """The tensor data that it moves."""

    @property
    def memory(self) -> int:
        return bulk_step_memory(self.nbytes)

    def run(self, shared: Shared, memory: int, retry: bool) -> "Report | RemainingSteps | Receipt":
        raise NotImplementedError


class RemainingSteps(NamedTuple):
    """What is left of a job once it has begun."""

    writes: "list[Write]"
    last: "Finish | ConvertInOneWorker"
    action: JobAction


@dataclass(frozen=True)
class Begin(Step):
    job: Job

    def run(self, shared: Shared, memory: int, retry: bool) -> Report | RemainingSteps:
        shared = shared.of(self.job)
        outcomes = shared.outcomes(self.job)
        if self.job.may_be_done and (report := outcomes.unchanged(dry_run=shared.dry_run)):
            return report
        with watch.noting() as seen:
            planned = shared.plan(self.job)
        execution = shared.execution(planned, memory)
        if shared.dry_run:
            return _forecast(planned, execution)
        basis, tasks = outcomes.basis(seen), execution.begin()
        run_state = execution.hand_over()
        if run_state is None:
            report = execution.finish({})
            outcomes.save(basis, execution, report)
            return report
        action = run_state.verdict.action
        try:
            text = planned.to_json()
        except PlanError:
            whole = ConvertInOneWorker(self.job, nbytes=sum(task.nbytes for task in tasks))
            return RemainingSteps([], whole, action)
        spec, _ = unpack(planned)
        writes = [
            Write(
                task.file, shard.job_json(spec, task), run_state.lease.for_file(task.file), nbytes=task.nbytes
            )
            for task in tasks
        ]
        return RemainingSteps(writes, Finish(self.job, text, run_state, basis, {}), action)


@dataclass(frozen=True)
class Write(Step):
    file: str
    job: str
    lease: Lease

    def run(self, shared: Shared, memory: int, retry: bool) -> Receipt:
        return shard.run_job(
            self.job,
            self.lease,
            **shared.storage,
            retry=retry,
            verify=shared.verify,
            memory=memory,
            shares_worker=3 * memory < shared.memory,
        )


@dataclass(frozen=True)
class Finish(Step):
    job: Job
    plan: str
    run_state: RunState
    basis: Basis | None
    receipts: dict[str, Receipt]

    def run(self, shared: Shared, memory: int, retry: bool) -> Report:
        shared = shared.of(self.job)
        execution = shared.execution(Plan.from_json(self.plan, **shared.storage), memory)
        execution.take_over(self.run_state, retry=retry)
        report = execution.finish(self.receipts)
        if self.basis:
            shared.outcomes(self.job).save(self.basis, execution, report)
        return report


@dataclass(frozen=True)
class ConvertInOneWorker(Step):
    """For a plan that cannot leave its process, as it holds a signed link or arrays that a recipe made."""

    job: Job

    def run(self, shared: Shared, memory: int, retry: bool) -> Report:
        shared = shared.of(self.job)
        spec, folder = unpack(_within(shared.plan(self.job), memory))
        return run_here(
            spec,
            folder,
            overwrite=shared.overwrite,
            update=shared.update,
            verify=shared.verify,
            progress=False,
        )


def _forecast(planned: Plan, execution: Execution) -> Report:
    """The job counts as planned whatever is at its destination, and even if that cannot be read."""
    try:
        report = execution.preview()
    except PlanError as error:
        report = execution.report("planned", [f"a run would be refused: {error}"])
        report = dataclasses.replace(report, action="refuse", would_write=0, would_delete=[])
    except Error as error:
        report = execution.report("planned", [f"cannot look at the destination: {error}"])
        report = dataclasses.replace(report, action=None)
    return dataclasses.replace(report, bytes=planned.estimate.write_bytes)


def run_batch(
    pickled: bytes, batch: list[tuple[Step, bool]], reached: set[str]
) -> tuple[list[tuple[object, Effort]], set[str]]:
    """Run steps side by side in one worker's memory, so that they wait for the store together.

    Each comes with whether it is a retry. A failure stays with its own step. The origins that have been
    `reached` go both ways, so that a new worker also waits out an outage.
    """
    endpoints.reached |= reached
    shared: Shared = pickle.loads(pickled)
    memories = shares(shared.memory, [step.memory for step, _ in batch])

    def attempt(step: Step, retry: bool, memory: int) -> object:
        try:
            return step.run(shared, memory, retry)
        except Error as error:
            return Failure(str(error), type_name(error), isinstance(error, Refusal))
        except Cancelled:
            raise
        except BaseException as error:  # a recipe may even call sys.exit
            return Failure(f"{type(error).__name__}: {redact(error)}", type_name(error))

    def run(step: Step, retry: bool, memory: int) -> tuple[object, Effort]:
        return measured(lambda: attempt(step, retry, memory))

    with Workers(len(batch)) as threads:
        results = gather([threads.submit(run, *each, memory) for each, memory in zip(batch, memories)])
    return results, set(endpoints.reached)
