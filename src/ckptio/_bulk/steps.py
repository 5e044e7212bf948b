"""The three steps of a job, as workers run them: begin it, write each shard, finish it.

Each is plain data and safe to repeat. Only `Finish` marks a destination as done, so a job whose worker died
is never mistaken for one that an earlier run converted.
"""

import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from ckptio._bulk.jobs import Job
from ckptio._convert import shard
from ckptio._convert.api import plan_of, with_defaults
from ckptio._convert.execution import Execution, RunState
from ckptio._convert.lease import Lease
from ckptio._convert.plan import Plan, unpack
from ckptio._convert.records import Receipt
from ckptio._convert.report import Report
from ckptio._convert.running import run_here
from ckptio._model.errors import Error, PlanError
from ckptio._storage import endpoints
from ckptio._storage.redact import redact
from ckptio._storage.workers import Cancelled, Workers, gather
from ckptio._stream.budget import bulk_step_memory, shares


class Shared(NamedTuple):
    """What every job of a run has in common."""

    options: dict[str, Any]
    """For `ckptio.plan`."""
    memory: int
    overwrite: bool
    dry_run: bool

    @property
    def storage(self) -> dict[str, Any]:
        return {name: self.options.get(name) for name in ("source_options", "dest_options")}

    def plan(self, job: Job) -> Plan:
        return plan_of([job.source], job.dest, with_defaults(self.options), nested=job.nested)


class Failure(NamedTuple):
    error: str


def _within(planned: Plan, memory: int) -> Plan:
    spec, folder = unpack(planned)
    return Plan(replace(spec, settings=replace(spec.settings, memory=memory)), folder)


def _execution(planned: Plan, shared: Shared, memory: int) -> Execution:
    return Execution(*unpack(_within(planned, memory)), overwrite=shared.overwrite)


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


@dataclass(frozen=True)
class Begin(Step):
    job: Job

    def run(self, shared: Shared, memory: int, retry: bool) -> Report | RemainingSteps:
        planned = shared.plan(self.job)
        if shared.dry_run:
            return _forecast(planned)
        execution = _execution(planned, shared, memory)
        tasks = execution.begin()
        run_state = execution.hand_over()
        if run_state is None:
            return execution.finish({})
        try:
            text = planned.to_json()
        except PlanError:
            return RemainingSteps([], ConvertInOneWorker(self.job, nbytes=sum(task.nbytes for task in tasks)))
        spec, _ = unpack(planned)
        writes = [
            Write(task.file, shard.job_json(spec, task), run_state.lease, nbytes=task.nbytes)
            for task in tasks
        ]
        return RemainingSteps(writes, Finish(text, run_state, {}))


@dataclass(frozen=True)
class Write(Step):
    file: str
    job: str
    lease: Lease

    def run(self, shared: Shared, memory: int, retry: bool) -> Receipt:
        shares_worker = 3 * memory < shared.memory
        return shard.run_job(
            self.job, self.lease, **shared.storage, retry=retry, memory=memory, shares_worker=shares_worker
        )


@dataclass(frozen=True)
class Finish(Step):
    plan: str
    run_state: RunState
    receipts: dict[str, Receipt]

    def run(self, shared: Shared, memory: int, retry: bool) -> Report:
        execution = _execution(Plan.from_json(self.plan, **shared.storage), shared, memory)
        execution.take_over(self.run_state, retry=retry)
        return execution.finish(self.receipts)


@dataclass(frozen=True)
class ConvertInOneWorker(Step):
    """For a plan that cannot leave its process, as it holds a signed link or arrays that a recipe made."""

    job: Job

    def run(self, shared: Shared, memory: int, retry: bool) -> Report:
        planned = _within(shared.plan(self.job), memory)
        return run_here(*unpack(planned), overwrite=shared.overwrite, progress=False)


def _forecast(planned: Plan) -> Report:
    spec, folder = unpack(planned)
    return Report(
        source=planned.source,
        dest=planned.dest,
        status="planned",
        files=[(folder / file).url for file in spec.files],
        bytes=planned.estimate.write_bytes,
        warnings=planned.warnings,
        doubts=planned.doubts,
        copied=planned.copied,
        left_out=planned.left_out,
    )


def run_batch(
    pickled: bytes, batch: list[tuple[Step, bool]], reached: set[str]
) -> tuple[list[object], set[str]]:
    """Run steps side by side in one worker's memory, so that they wait for the store together.

    Each comes with whether it is a retry. A failure stays with its own step. The origins that have been
    `reached` go both ways, so that a new worker also waits out an outage.
    """
    endpoints.reached |= reached
    shared: Shared = pickle.loads(pickled)
    memories = shares(shared.memory, [step.memory for step, _ in batch])

    def run(step: Step, retry: bool, memory: int) -> object:
        try:
            return step.run(shared, memory, retry)
        except Error as error:
            return Failure(str(error))
        except Cancelled:
            raise
        except BaseException as error:  # a recipe may even call sys.exit
            return Failure(f"{type(error).__name__}: {redact(error)}")

    with Workers(len(batch)) as threads:
        return gather([threads.submit(run, *each, memory) for each, memory in zip(batch, memories)]), set(
            endpoints.reached
        )
