"""Steps 4 to 6: begin by claiming the destination, write each shard, and finish by publishing."""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from msgspec.structs import replace as evolve

from ckptio._convert import shard, source_crcs, switch
from ckptio._convert.decision import Decision, decide
from ckptio._convert.estimate import file_sizes
from ckptio._convert.inspection import FileState, Inspection, inspect, map_files
from ckptio._convert.planner import Planned
from ckptio._core.errors import Error, PlanError
from ckptio._core.log import log
from ckptio._core.notes import in_order
from ckptio._core.progress import Meter, Progress, metered
from ckptio._core.workers import parallel_map, uncancellable
from ckptio._ops.model_ops import quantized_share
from ckptio._records import checksums, plan_json
from ckptio._records.lease import Lease
from ckptio._records.records import Change, Claim, Receipt, Switch
from ckptio._records.report import Report
from ckptio._records.spec import Extra, Task, literal
from ckptio._repo import filenames
from ckptio._storage.store import FileVersion, Staged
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
    is_mirror: bool = False
    """Whether it is a job of a run over a prefix."""
    staged: Mapping[str, Staged] = field(default_factory=dict)
    """The files among the `receipts` that are not yet on show."""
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
        """Whether there is an earlier output, which must stand until every new file has been written."""
        return self.decision.action == "update"

    def writing(self, task: Task | Extra) -> shard.ShardWrite:
        """All that the writer of one file needs."""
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
            quantized_share=quantized_share([entry.node for task in spec.tasks for entry in task.entries]),
            notes=in_order([*notes, *shard.spoiled_notes(self.receipts.values())]),
            **{"status": "skipped" if self.is_done else "converted", "bytes": self.written, **fields},
        )


def decided(planned: Planned, *, is_streamed: bool = False, is_mirror: bool = False) -> Run:
    """Inspect the destination and decide. A dry run ends here; any other first finishes a stopped switch."""
    spec, ledger, options = planned
    if any(map(options.stops_at, spec.notes)):  # These doubts spare the inspection.
        switch.finish_if_able(ledger, spec.claim_name if spec.is_file else None, options)
        options.refuse_doubts(spec.notes)
    found = inspect(planned, is_streamed=is_streamed)
    if found.switches and not options.dry_run:
        switch.finish_switches(ledger, found.switches)
        found = inspect(planned, is_streamed=is_streamed)
    decision = decide(spec, found, options, is_mirror=is_mirror)
    lease = Lease(ledger, spec.claim_name, os.urandom(16).hex())
    return Run(planned, found, decision, lease, decision.done, found.claim_version, is_streamed, is_mirror)


def forecast(run: Run) -> Report:
    """The report of a dry run."""
    sizes = file_sizes(run.planned)
    left = sizes.keys() - run.receipts.keys()
    if run.is_staged:
        left |= sizes.keys() & switch.to_withdraw(run.planned.spec, left, run.decision.deleted)
    would_write, would_delete = sum(sizes[file] for file in left), sorted(run.decision.deleted)
    return run.report(
        status="planned", bytes=sum(sizes.values()), would_write=would_write, would_delete=would_delete
    )


def _finished_claim(run: Run) -> Claim:
    spec = run.planned.spec
    return Claim(
        {file: stamp.fingerprint for file, stamp in run.found.stamps.items()},
        spec.format,
        spec.is_beside_source,
        finished=True,
        receipts={file: run.receipts[file] for file in run.found.stamps if file in run.receipts},
        superseded=run.decision.kept,
        run=run.lease.run,
        whole_folder=spec.has_whole_folder,
        source=plan_json.hash_of_url(spec.source) if spec.source else "",
        origins=spec.origins,
    )


def _opening_claim(run: Run) -> Claim:
    """The claim of a run that has yet to finish. It also remembers what earlier runs wrote."""
    (spec, _, options), found = run.planned, run.found
    claim = evolve(_finished_claim(run), finished=False, receipts={}, superseded=found.receipts)
    if run.is_staged or (found.claim and found.claim.stands):
        old = next(iter(found.standing), None)
        is_update = found.claim is None or found.claim.stands
        return evolve(
            claim, is_update=is_update, source=old.source if old else "", origins=old.origins if old else {}
        )
    # If this run stops and the source then changes, nothing else shows that the small files are ours.
    small = [each for each in spec.small_files if each.file not in run.receipts and not each.is_large]
    expected = map_files(
        run.planned, lambda each: shard.receipt_of_extra(each, found.stamps[each.file], options), small
    )
    return evolve(claim, pending={each.file: receipt for each, receipt in zip(small, expected)})


def _claimed(run: Run, claim: Claim) -> Run:
    fsync = run.planned.options.fsync and not claim.finished
    return replace(run, claim_version=run.lease.save(claim, run.claim_version, fsync=fsync))


def _with_extras(run: Run, extras: Iterable[Extra]) -> Run:
    """Write or stage those of the small files that are not yet right."""
    left = [extra for extra in extras if extra.file not in run.receipts]
    memory = run.planned.options.memory // max(1, sum(extra.is_large for extra in left))
    within = replace(run, planned=run.planned.within(memory))
    results = map_files(run.planned, lambda each: shard.write(within.writing(each), Meter(0)), left)
    written = {extra.file: each for extra, each in zip(left, results)}
    if written and not run.is_staged:
        run.lease.confirm({file: each.receipt for file, each in written.items()}, weights=False)
    return run.having_written(written)


def begin(run: Run) -> Run:
    """Claim the destination, and make it ready for the shards."""
    spec, ledger, options = run.planned
    if run.is_done:
        log.info("%s is already converted", spec.dest)
        if not all(each.is_recorded for each in run.found.findings.values()):
            with suppress(Error):  # Without the new receipts, the next run only compares the bytes again.
                run = _claimed(run, _finished_claim(run))
        return run
    claim, run = run.found.claim, _claimed(run, _opening_claim(run))
    has_rivals = spec.has_whole_folder and run.lease.revoke_others()
    was_under_way = claim and not claim.finished and (run.is_streamed or not run.found.resumes)
    # The files are listed before the claim is read, and a run may have finished in between.
    has_unseen_files = claim and claim.finished and not run.found.present.keys() >= claim.files.keys()
    if has_rivals or was_under_way or has_unseen_files:
        # The run that had the destination until now may have written more since we looked.
        try:
            found = inspect(run.planned, is_streamed=run.is_streamed, again=run.found)
            decision = decide(spec, found, options, is_mirror=run.is_mirror)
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
    if (claim and not claim.finished) or (run.found.has_records and ledger.folder.store.stages_in_files):
        ledger.clear_partial([*stamps, *run.found.receipts, *(claim.files if claim else ())], lease.name)
    if claim and not claim.finished and claim.is_update:
        ledger.clear_trials(claim.files)
    for file in (task.file for task in spec.tasks if task.file in findings):
        if not findings[file].is_recorded:
            ledger.save_receipt(file, run.receipts[file])
        elif run.is_streamed and findings[file].state is not FileState.REDO and not run.is_staged:
            ledger.forget(file)  # Its receipt would pass it off as this run's own.
    run = replace(run, lease=lease)
    # With no index to go last, the weights are the sign that all is there.
    return run if spec.has_index or run.is_staged else _with_extras(run, spec.small_files)


def abandon(run: Run) -> None:
    """After a failure, leave an earlier output as it was, claim and all, and no stray in a rival's."""
    with suppress(Error), uncancellable():
        if run.is_staged:
            run.lease.check()
            run.lease.ledger.clear_partial([*run.found.stamps, *run.decision.deleted])
            run.lease.give_back(run.found.claim)
        else:
            run.lease.take_back([task.file for task in run.tasks])


def _switch_for(run: Run) -> tuple[Run, Switch]:
    """Stage the small files, and make sure that nobody has edited what is to be replaced."""
    (spec, ledger, options), deleted, stamps = run.planned, run.decision.deleted, run.found.stamps
    withdrawn = switch.to_withdraw(spec, {*run.staged, *(stamps.keys() - run.receipts.keys())}, deleted)
    run = _with_extras(run, [extra for extra in spec.small_files if extra.file not in withdrawn])
    shards = {task.file for task in spec.tasks}
    changes = {f: Change(run.receipts[f], each, is_shard=f in shards) for f, each in run.staged.items()}
    for extra in (extra for extra in spec.small_files if extra.file in withdrawn):
        content = b"".join(map(bytes, checksums.data_of([shard.content_of(extra)], options.memory)))
        receipt = shard.receipt_of_extra(literal(extra.file, content), stamps[extra.file], options)
        changes[extra.file] = Change(run.receipts.get(extra.file, receipt), content=content)
    before = switch.versions(ledger, (*changes, *deleted))
    for file, info in before.items():
        run.lease.check_unmodified(file, info, changes[file].receipt if file in changes else None)
    return run, Switch(_finished_claim(run), changes, withdrawn, deleted, before)


def _recovered(run: Run) -> Run | None:
    """The finished run, if its switch had begun and can be brought to an end."""
    ledger, name = run.lease.ledger, run.lease.name
    run.lease.check()
    switch.finish_switches(ledger, ledger.switches(name))
    claim, version = ledger.claim(name)
    if not (claim and claim.finished):
        return None
    written = run.written + sum(each.size for f, each in claim.receipts.items() if f not in run.receipts)
    return replace(run, receipts=claim.receipts, staged={}, claim_version=version, written=written)


def _switched(run: Run, record: Switch) -> Run:
    (spec, _, options), lease = run.planned, run.lease

    def rewrite(file: str) -> Receipt:
        return shard.write(run.writing(spec.work[file])._replace(is_staged=False), Meter(0)).receipt

    try:
        claim, version = switch.carry_out(
            lease, record, None if run.is_streamed else rewrite, fsync=options.fsync
        )
    except BaseException:
        # Ctrl-C or a passing fault need not leave the model unloadable until the next run.
        with suppress(Error), uncancellable():
            if _recovered(run) is None and not lease.ledger.switches(lease.name):
                abandon(run)
        raise
    inline = [file for file, each in record.changes.items() if not each.staged]
    for file in inline if options.verify else ():
        shard.read_back(lease.ledger, file, claim.receipts[file], options.memory)
    written = run.written + sum(claim.receipts[file].size for file in inline)
    return replace(run, receipts=claim.receipts, staged={}, claim_version=version, written=written)


def _publishing_order(extra: Extra) -> int:
    """Small files, then the shards' indexes, then the file that makes a pipeline whole."""
    parsed = filenames.parse(extra.file.rpartition("/")[2])
    return 2 if extra.file in filenames.FOLDER_INDEXES else int(parsed is not None and parsed.role == "index")


def finish(run: Run, *, is_retry: bool = False) -> Run:
    """Publish the model, once the run has a receipt for each of its tasks. A retry follows a lost worker."""
    if finished := run if run.is_done else is_retry and _recovered(run):
        return finished
    (spec, ledger, options), claim, record = run.planned, run.found.claim, None
    if is_retry:
        ledger.clear_partial(run.found.stamps.keys() - run.staged.keys(), run.lease.name)
    log.info("publishing %s", spec.dest)
    try:
        source_crcs.check_shared(spec, run.receipts, options.memory)
        # An unfinished run may not have lived to read its shards back.
        if options.verify and not (claim and claim.finished):
            for file, receipt in run.decision.done.items():
                shard.read_back(ledger, file, receipt, options.memory)
        run = replace(run, claim_version=run.lease.check())
        if run.is_staged:
            run, record = _switch_for(run)
    except BaseException:
        abandon(run)
        raise
    if record:
        run = _switched(run, record)
    else:
        for _, extras in groupby(sorted(spec.small_files, key=_publishing_order), _publishing_order):
            run = _with_extras(run, extras)
        run = _claimed(run, _finished_claim(run))
    for name in run.found.switches:  # Their data was lost, and this run has replaced what they left.
        ledger.end_switch(name)
    return run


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
