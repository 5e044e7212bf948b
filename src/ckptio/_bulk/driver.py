"""Feeding an engine with the steps of many jobs, and turning their results into reports."""

import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckptio._addresses import endpoints
from ckptio._bulk.beside import with_folder
from ckptio._bulk.engine import Engine, Lost
from ckptio._bulk.jobs import Job, failure
from ckptio._bulk.steps import Begin, Effort, Finish, JobStep, RemainingSteps, Write, run_batch
from ckptio._core.log import log
from ckptio._core.progress import Meter
from ckptio._core.sizes import GIB, counted, format_size
from ckptio._records.report import JobAction, Report

_MOST_BATCH_STEPS = 48
# A larger shard keeps a worker busy by itself.
_MOST_BATCH_BYTES = GIB
# A step that was there for two deaths runs alone, so that it can take no other with it.
_LOSSES_TO_ISOLATE, _LOSSES_TO_FAIL = 2, 4


def _most_open_jobs(workers: int) -> int:
    """Each holds its plan in the driver's memory."""
    return min(_MOST_BATCH_STEPS * workers, 1024 + 2 * workers)


def _label(step: JobStep) -> str:
    return f"write {step.file}" if isinstance(step, Write) else type(step).__name__.lower()


@dataclass
class _Open:
    job: Job
    start: float = field(default_factory=time.monotonic)
    steps: int = 0
    """Queued or in flight."""
    last: Finish | Begin | None = None
    report: Report | None = None
    written: int = 0
    action: JobAction | None = None
    effort: Effort = field(default_factory=Effort)
    so_far: tuple[Report, str] | None = None
    """While a folder beside it is carried, the job's report until then and the way to that folder."""

    def __str__(self) -> str:
        """For the log, so without credentials."""
        return str(self.job.shown["source"])


@dataclass
class _Queued:
    owner: _Open
    step: JobStep
    losses: int = 0


class Driver:
    def __init__(self, jobs: Sequence[Job], engine: Engine, shared: bytes, memory: int, meter: Meter) -> None:
        self._waiting, self._engine, self._shared, self._memory = deque(jobs), engine, shared, memory
        self._queue: deque[_Queued] = deque()
        self._in_flight: dict[Hashable, list[_Queued]] = {}
        self._open = 0
        self._carried: set[str] = set()
        self._ended: list[tuple[Job, Report]] = []
        self._meter, self._jobs = meter, len(jobs)
        self._sized_jobs = self._sized_bytes = 0

    def reports(self) -> Iterator[tuple[Job, Report]]:
        jobs, workers = counted(self._jobs, "job"), counted(self._engine.width(), "worker")
        log.info("running %s on up to %s with %s each", jobs, workers, format_size(self._memory))
        self._feed()
        while self._in_flight:
            for ticket, outcome in self._engine.wait():
                batch = self._in_flight.pop(ticket)
                if isinstance(outcome, Lost):
                    self._retry(batch, outcome)
                else:
                    results, reached = outcome
                    endpoints.reached |= reached
                    for queued, (result, effort) in zip(batch, results):
                        queued.owner.effort = queued.owner.effort.plus(effort)
                        self._accept(queued, result)
            # Workers go on while the caller looks at the reports.
            self._feed()
            ended, self._ended = self._ended, []
            yield from ended

    def _feed(self) -> None:
        width = self._engine.width()
        while (free := width - len(self._in_flight)) > 0:
            while self._waiting and self._open < _most_open_jobs(width):
                if len(self._queue) >= free * _MOST_BATCH_STEPS:
                    break
                owner = _Open(self._waiting.popleft())
                self._open += 1
                self._enqueue(owner, Begin(owner.job, nbytes=owner.job.packed_bytes))
            if not self._queue:
                return
            batch = self._take(min(_MOST_BATCH_STEPS, -(-len(self._queue) // free)))
            steps = [(each.step, each.losses > 0) for each in batch]
            ticket = self._engine.submit(run_batch, self._shared, steps, set(endpoints.reached))
            self._in_flight[ticket] = batch

    def _enqueue(self, owner: _Open, step: JobStep) -> None:
        log.debug("%s: queued the step %s", owner, _label(step))
        owner.steps += 1
        # A job's new shards take room beside its old ones until it is finished.
        is_urgent = isinstance(step, Finish) or owner.so_far
        (self._queue.appendleft if is_urgent else self._queue.append)(_Queued(owner, step))

    def _take(self, most: int) -> list[_Queued]:
        """The steps from the head of the queue that one worker can run at once."""
        batch = [self._queue.popleft()]
        memory, nbytes = batch[0].step.memory, batch[0].step.nbytes
        while self._queue and len(batch) < most:
            following = self._queue[0]
            memory, nbytes = memory + following.step.memory, nbytes + following.step.nbytes
            suspect = max(batch[0].losses, following.losses) >= _LOSSES_TO_ISOLATE
            if suspect or memory > self._memory or nbytes > _MOST_BATCH_BYTES:
                break
            batch.append(self._queue.popleft())
        return batch

    def _retry(self, batch: list[_Queued], lost: Lost) -> None:
        log.info("lost a worker (%s) that had %s", lost.cause, counted(len(batch), "step"))
        for queued in batch:
            queued.losses += 1
            if queued.losses < _LOSSES_TO_FAIL and not queued.owner.report:
                log.info("%s: retrying the step %s", queued.owner, _label(queued.step))
                self._queue.append(queued)
            else:
                error = (
                    f"its worker died {queued.losses} times ({lost.cause}). If the machine ran out of "
                    "memory, lower --memory or --workers"
                )
                self._accept(queued, failure(error, "WorkerDied"))

    def _accept(self, queued: _Queued, result: Any) -> None:
        owner, step = queued.owner, queued.step
        owner.steps -= 1
        if isinstance(step, Begin) and not step.does_all:
            rest = [*result.writes, result.last] if isinstance(result, RemainingSteps) else []
            self._size(sum(each.nbytes for each in (step, *rest)))
        self._meter.add(step.nbytes)
        if isinstance(result, Report) and result.status == "failed":
            self._fail(owner, result)
        elif isinstance(result, Report):
            owner.report = result
        elif isinstance(result, RemainingSteps):
            log.info("%s: planned, with %s to hand out", owner, counted(len(result.writes), "shard"))
            owner.last, owner.action = result.last, result.action
            for write in result.writes:
                self._enqueue(owner, write)
        elif result is not None:
            assert isinstance(step, Write) and isinstance(owner.last, Finish)
            owner.last.shards[step.file] = result
            owner.written += result.size
        if not owner.steps:
            self._move_on(owner)

    def _size(self, nbytes: int) -> None:
        """The total to show takes the jobs that are yet to be planned to be like the others."""
        self._sized_jobs += 1
        self._sized_bytes += nbytes
        self._meter.add(total=self._sized_bytes * self._jobs // self._sized_jobs - self._meter.total)

    def _fail(self, owner: _Open, report: Report) -> None:
        owner.action, owner.report = report.action or owner.action, owner.report or report
        if owner.steps:
            dropped = [each.step for each in self._queue if each.owner is owner]
            self._queue = deque(each for each in self._queue if each.owner is not owner)
            owner.steps -= len(dropped)
            self._meter.add(sum(step.nbytes for step in dropped))

    def _move_on(self, owner: _Open) -> None:
        last, owner.last = owner.last, None
        if owner.report is None:
            assert last
            log.info("%s: %s", owner, "finishing" if isinstance(last, Finish) else "writing in one worker")
            return self._enqueue(owner, last)
        if isinstance(last, Finish) and owner.action == "update":
            return self._enqueue(owner, replace(last, has_failed=True))
        written = owner.written if owner.report.status == "failed" else owner.report.bytes
        report = replace(owner.report, bytes=written, action=owner.action or owner.report.action)
        report = with_folder(owner.so_far[0], report, owner.so_far[1]) if owner.so_far else report
        for folder in () if report.status == "failed" else owner.job.beside:
            if folder.dest not in self._carried:  # Of the jobs that share it, the first to succeed takes it.
                self._carried.add(folder.dest)
                owner.so_far, owner.report, owner.action, owner.written = (report, folder.way), None, None, 0
                return self._enqueue(owner, Begin(folder, does_all=True))
        self._open -= 1
        seconds = time.monotonic() - owner.start
        log.info("%s: %s after %.1f s", owner, report.status, seconds)
        report = replace(owner.job.ended(report), seconds=seconds, **owner.effort._asdict())
        return self._ended.append((owner.job, report))
