"""Steps 4 to 6: begin by claiming the destination, write each shard, and finish by publishing."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from ckptio._convert import shard, source_crcs
from ckptio._convert.decision import Decision, decide
from ckptio._convert.estimate import file_sizes
from ckptio._convert.inspection import FileState, Inspection, inspect, map_files
from ckptio._convert.planner import Planned
from ckptio._core.errors import Error, PlanError
from ckptio._core.log import log
from ckptio._core.notes import in_order
from ckptio._core.progress import Meter, Progress, metered
from ckptio._records import plan_json
from ckptio._records.lease import Lease
from ckptio._records.records import Claim, Receipt
from ckptio._records.report import Report
from ckptio._records.spec import Extra, Task
from ckptio._repo import filenames
from ckptio._storage.store import FileVersion, Sink
from ckptio._storage.workers import parallel_map, uncancellable
from ckptio._stream.budget import shards_at_once


@dataclass(frozen=True)
class Run:
    """A conversion that has been decided. It pickles, so its shards can be written anywhere."""

    planned: Planned
    found: Inspection
    decision: Decision
    lease: Lease
    receipts: Mapping[str, Receipt]
    """Of the output's files that are right so far."""
    claim_version: FileVersion | None = None
    is_streamed: bool = False
    """Whether the data comes from the caller."""
    staged: Mapping[str, Sink] = field(default_factory=dict)
    """The shards among the `receipts` that are not yet on show."""
    written: int = 0

    @property
    def tasks(self) -> list[Task]:
        """The shards that are left to write."""
        return [task for task in self.planned.spec.tasks if task.file not in self.receipts]

    @property
    def is_done(self) -> bool:
        """Whether an earlier run finished this very output."""
        claim = self.found.claim
        return self.decision.action == "keep" and claim is not None and claim.finished and self.found.resumes

    @property
    def is_staged(self) -> bool:
        """Whether there is an earlier output, which must stand until every new shard has been written."""
        return self.decision.action == "update"

    def writing(self, task: Task) -> shard.ShardWrite:
        """All that the writer of one shard needs."""
        spec, _, options = self.planned
        stamp, crcs = self.found.stamps[task.file], spec.crcs.get(task.file, ())
        return shard.ShardWrite(task, stamp, crcs, self.lease.for_file(task.file), options, self.is_staged)

    def having_written(self, files: Mapping[str, shard.Written]) -> "Run":
        return replace(
            self,
            receipts={**self.receipts, **{file: each.receipt for file, each in files.items()}},
            staged={**self.staged, **{file: each.staged for file, each in files.items() if each.staged}},
            written=self.written + sum(each.receipt.size for each in files.values()),
        )

    def report(self, **fields: Any) -> Report:
        spec, ledger, _ = self.planned
        notes = [*spec.notes, *self.decision.notes, *source_crcs.unchecked_copies(spec, self.receipts)]
        return Report(
            source=spec.source,
            dest=spec.dest,
            action=self.decision.action,
            files=[(ledger.folder / file).url for file in spec.files],
            copied=[extra.file for extra in spec.extras],
            notes=in_order([*notes, *shard.overflow_notes(self.receipts.values())]),
            **{"status": "skipped" if self.is_done else "converted", "bytes": self.written, **fields},
        )


def decided(planned: Planned, *, is_streamed: bool = False) -> Run:
    """Inspect the destination and decide. The run has changed nothing yet, and a dry run ends here."""
    planned.options.refuse_doubts(planned.spec.notes)  # These need no look at the destination.
    found = inspect(planned, is_streamed=is_streamed)
    decision = decide(planned.spec, found, planned.options)
    lease = Lease(planned.ledger, planned.spec.claim_name, os.urandom(16).hex())
    return Run(planned, found, decision, lease, decision.done, found.claim_version, is_streamed)


def forecast(run: Run) -> Report:
    """The report of a dry run."""
    sizes = file_sizes(run.planned)
    left = {*_withdrawn(run), *(sizes.keys() - run.receipts.keys())}
    would_write, would_delete = sum(sizes[file] for file in left), sorted(run.decision.deleted)
    return run.report(
        status="planned", bytes=sum(sizes.values()), would_write=would_write, would_delete=would_delete
    )


def _claimed(run: Run, *, finished: bool) -> Run:
    """Save the run's claim. An unfinished one also remembers what earlier runs wrote."""
    spec, _, options = run.planned
    stamps = run.found.stamps
    # If this run stops and the source then changes, nothing else shows that the small files are ours.
    pending = [] if finished else [each for each in spec.small_files if each.file not in run.receipts]
    expected = map_files(
        run.planned, lambda each: shard.receipt_of_extra(each, stamps[each.file], options), pending
    )
    claim = Claim(
        {file: stamp.fingerprint for file, stamp in stamps.items()},
        spec.tasks[0].format,
        spec.is_beside_source,
        finished,
        receipts={file: run.receipts[file] for file in stamps} if finished else {},
        superseded=run.decision.kept if finished else run.found.receipts,
        run=run.lease.run,
        whole_folder=spec.has_whole_folder,
        source=plan_json.hash_of_url(spec.source) if spec.source else "",
        pending={each.file: receipt for each, receipt in zip(pending, expected)},
    )
    version = run.lease.save(claim, run.claim_version, fsync=options.fsync and not finished)
    return replace(run, claim_version=version)


def _withdrawn(run: Run) -> list[str]:
    """The files to delete first, so that nothing presents a mixture of old and new shards as one model."""
    spec, present = run.planned.spec, run.found.present
    pending = {task.file for task in run.tasks}.union(run.staged)
    marks = list(filenames.FOLDER_INDEXES) if spec.is_pipeline and pending else []
    for family in spec.families:
        if family.count > 1 and pending.intersection(family.files):
            if family.index is None:
                marks += [file for file in family.files if file in pending]
            elif family.index in run.receipts or present.keys() & pending.intersection(family.files):
                marks.append(family.index)
    return [file for file in marks if file in present and file in run.found.stamps]


def _with_extras(run: Run, extras: Iterable[Extra]) -> Run:
    """Write those of the small files that are not yet right."""
    options, left = run.planned.options, [extra for extra in extras if extra.file not in run.receipts]
    receipts = map_files(
        run.planned,
        lambda each: shard.write_extra(each, run.found.stamps[each.file], run.lease, options),
        left,
    )
    if written := {extra.file: receipt for extra, receipt in zip(left, receipts)}:
        run.lease.confirm(written, weights=False)
    for file, receipt in written.items() if options.verify else ():
        shard.read_back(run.lease.ledger, file, receipt, options.memory)
    return run.having_written({file: shard.Written(receipt) for file, receipt in written.items()})


def begin(run: Run) -> Run:
    """Claim the destination, and make it ready for the shards."""
    spec, ledger, options = run.planned
    if run.is_done:
        log.info("%s is already converted", spec.dest)
        if not all(each.is_recorded for each in run.found.findings.values()):
            with suppress(Error):  # Without the new receipts, the next run only compares the bytes again.
                run = _claimed(run, finished=True)
        return run
    claim, run = run.found.claim, _claimed(run, finished=False)
    has_rivals = spec.has_whole_folder and run.lease.revoke_others()
    if has_rivals or (claim and (run.is_streamed or not run.found.resumes)):
        # The run that had the destination until now may have written more since we looked.
        try:
            found = inspect(run.planned, is_streamed=run.is_streamed, again=run.found)
            decision = decide(spec, found, options)
        except PlanError:
            run.lease.give_back(claim)
            raise
        run = replace(run, found=found, decision=decision, receipts=decision.done)
    stamps, present, findings = run.found.stamps, run.found.present, run.found.findings
    expected: dict[str, Receipt | None] = {}
    if options.update and not options.overwrite:
        expected = {**dict.fromkeys(stamps.keys() - present.keys()), **run.found.receipts}
    lease = replace(run.lease, replaces=frozenset(stamps.keys() & present.keys()), expected_contents=expected)
    log.info("%s: %d of %d shards are left to write", spec.dest, len(run.tasks), len(spec.tasks))
    # An upload cannot begin before its claim, but a claim's own temporary file can.
    if claim or (run.found.has_records and not ledger.folder.store.remote):
        ledger.clear_partial([*stamps, *(claim.files if claim else ())], lease.name)
    for file in (task.file for task in spec.tasks if task.file in findings):
        if not findings[file].is_recorded:
            ledger.save_receipt(file, run.receipts[file])
        elif run.is_streamed and findings[file].state is not FileState.REDO and not run.is_staged:
            ledger.forget(file)  # Its receipt would pass it off as this run's own.
    run = replace(run, lease=lease)
    # With no index to go last, the weights are the sign that all is there.
    return run if spec.has_index or run.is_staged else _with_extras(run, spec.small_files)


def abandon(run: Run) -> None:
    """Leave the earlier output as it was, claim and all, after a staged run has failed before its switch."""
    with suppress(Error), uncancellable():
        if run.is_staged:
            run.lease.check()
            run.lease.ledger.clear_partial(run.found.stamps)
            run.lease.give_back(run.found.claim)


def _switched(run: Run) -> Run:
    """Put the staged shards in the place of the old ones."""
    (spec, ledger, _), withdrawn = run.planned, _withdrawn(run)
    tasks = [task for task in spec.tasks if task.file in run.staged]

    def commit(task: Task) -> Receipt:
        receipt, staged = run.receipts[task.file], run.staged[task.file]
        return shard.commit_staged(run.writing(task), receipt, staged, may_redo=not run.is_streamed)

    try:
        for file in withdrawn:
            run.lease.delete(file)
        # Old weights keep their own config for as long as they last.
        if not (spec.has_index or run.decision.deleted or run.staged.keys() & run.found.present.keys()):
            run = _with_extras(run, spec.small_files)
        committed = dict(zip((task.file for task in tasks), map_files(run.planned, commit, tasks)))
    except BaseException:
        with suppress(Error), uncancellable():
            run.lease.check()
            ledger.clear_partial(run.staged)
        raise
    receipts = {file: each for file, each in run.receipts.items() if file not in withdrawn}
    return replace(run, receipts=receipts | committed, staged={})


def _publishing_order(extra: Extra) -> int:
    """Small files, then the shards' indexes, then the file that makes a pipeline whole."""
    parsed = filenames.parse(extra.file.rpartition("/")[2])
    return 2 if extra.file in filenames.FOLDER_INDEXES else int(parsed is not None and parsed.role == "index")


def finish(run: Run) -> Run:
    """Publish the model, once the run has a receipt for each of its tasks."""
    if run.is_done:
        return run
    (spec, ledger, options), deleted, claim = run.planned, run.decision.deleted, run.found.claim
    log.info("publishing %s", spec.dest)
    try:
        source_crcs.check_shared(spec, run.receipts, options.memory)
        # An unfinished run may not have lived to read its shards back.
        if options.verify and not (claim and claim.finished):
            for file, receipt in run.decision.done.items():
                shard.read_back(ledger, file, receipt, options.memory)
    except BaseException:
        abandon(run)
        raise
    run = replace(run, claim_version=run.lease.check())
    run = _switched(run) if run.staged else run
    # An old index goes before its shards, so that it never names a missing one.
    map_files(run.planned, run.lease.delete, [file for file in deleted if file.endswith(".json")])
    if not spec.has_index:  # the new weights are already on show, so their config cannot wait
        run = _with_extras(run, spec.small_files)
    map_files(run.planned, run.lease.delete, [file for file in deleted if not file.endswith(".json")])
    for _, extras in groupby(sorted(spec.small_files, key=_publishing_order), _publishing_order):
        run = _with_extras(run, extras)
    return _claimed(run, finished=True)


def write_all(
    run: Run, progress: Progress, supplier_for: Callable[[Task], shard.Supplier] | None = None
) -> Run:
    """Write the shards in this process. `supplier_for` gives their data, if that comes from the caller."""
    tasks, (_, ledger, options) = run.tasks, run.planned
    threads, memory = shards_at_once(
        options.memory, 1 if supplier_for else len(tasks), remote=ledger.folder.store.remote
    )
    label = "writing" if supplier_for else "converting"

    def write(task: Task, meter: Meter) -> shard.Written:
        job = run.writing(task)._replace(options=options.within(memory))
        return shard.write(job, meter, supplier_for(task) if supplier_for else None)

    try:
        with metered(progress if tasks else False, label, sum(task.nbytes for task in tasks)) as meter:
            written = parallel_map(lambda task: write(task, meter), tasks, threads)
    except BaseException:
        abandon(run)
        raise
    return run.having_written({task.file: each for task, each in zip(tasks, written)})


def run_here(
    planned: Planned, progress: Progress, supplier_for: Callable[[Task], shard.Supplier] | None = None
) -> Report:
    """Take every step after planning, in this process. A bulk run spreads the same steps over its workers."""
    start, run = time.monotonic(), decided(planned, is_streamed=supplier_for is not None)
    if planned.options.dry_run:
        report = forecast(run)
    else:
        report = finish(write_all(begin(run), progress, supplier_for)).report()
    return replace(report, seconds=time.monotonic() - start)
