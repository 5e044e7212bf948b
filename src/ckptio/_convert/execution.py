"""The steps around a plan's tasks: see what is done, claim the destination, and publish it."""

import dataclasses
import os
import time
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from ckptio._convert import records, safety, source_crcs, superseded
from ckptio._convert.destination import Destination
from ckptio._convert.extras import publishing_order
from ckptio._convert.lease import Lease
from ckptio._convert.records import Claim, Receipt
from ckptio._convert.report import Report
from ckptio._convert.resume import Action, FileState, action_for, refusal
from ckptio._convert.shard import overflow_doubts, write_extra
from ckptio._convert.spec import Extra, Spec, Task
from ckptio._model.doubts import refuse_doubts
from ckptio._model.errors import PlanError
from ckptio._model.log import log
from ckptio._repo.filenames import PIPELINE_INDEX
from ckptio._storage.store import Info, Location, is_relative


class RunState(NamedTuple):
    """What `finish` needs to know of `begin`, where another process calls it."""

    receipts: dict[str, Receipt]
    stale: list[str]
    written: int
    warnings: list[str]
    lease: Lease


class Execution:
    """Call `begin`, write the tasks that it returns in any order and anywhere, then call `finish`."""

    def __init__(self, spec: Spec, folder: Location, *, overwrite: bool, streamed: bool = False) -> None:
        """`streamed` means that the data comes from the caller, so no fingerprint can vouch for it."""
        self._spec, self._folder, self._overwrite, self._streamed = spec, folder, overwrite, streamed
        self._start = time.monotonic()
        self._dest = Destination(spec, folder, overwrite=overwrite, streamed=streamed)
        self._extras = [each for each in self._dest.work.values() if isinstance(each, Extra)]
        first = spec.families[0] if spec.families else None
        name = f"{first.stem}{first.variant}{first.extension}" if first else spec.tasks[0].file
        self.lease = Lease(PIPELINE_INDEX if spec.is_pipeline else name, os.urandom(16).hex())
        self._claim_location = records.claim_location(folder, self.lease.name)
        self._beside_source = any(family.beside_source for family in spec.families)
        self._whole_folder = bool(spec.families) and not self._beside_source
        self._receipts: dict[str, Receipt] = {}
        self._recovered: list[str] = []
        """Shards that turned out whole, and still need their receipts saved."""
        self._stale: list[str] = []
        self._superseded: dict[str, Receipt] = {}
        self._warnings: list[str] = []
        self._written = 0
        self._nothing_to_do = False
        self._has_last_file = spec.is_pipeline or any(family.index for family in spec.families)

    def _judge(self, present: Mapping[str, Info], claim: Claim | None) -> dict[str, FileState]:
        """Decide what to keep and delete, and give the state of each output file that is already there.

        It raises if going on would cost somebody's files.
        """
        spec, folder = self._spec, self._folder
        existing = [file for file in self._dest.work if file in present]
        examined = self._dest.map(lambda file: self._dest.examine(file, present[file], claim), existing)
        findings = dict(zip(existing, examined))
        self._receipts = {file: found.receipt for file, found in findings.items() if found.receipt}
        self._recovered = [file for file, found in findings.items() if found.lacks_receipt]
        stale, others = safety.in_the_way(spec, present)
        # A run that resumes has already been allowed to write beside the other weights.
        unrelated = [] if self._dest.resumes(claim) else others
        replaces_repo = self._overwrite and spec.extras and not self._beside_source
        self._superseded = superseded.unedited_files(folder, claim, self._dest.work) if replaces_repo else {}
        states = {file: found.state for file, found in findings.items()}
        states |= dict.fromkeys(stale, FileState.STALE) | dict.fromkeys(unrelated, FileState.UNRELATED)
        states |= dict.fromkeys(self._superseded, FileState.SUPERSEDED)
        actions = {file: action_for(state, overwrite=self._overwrite) for file, state in states.items()}
        if refused := {file: states[file] for file, action in actions.items() if action is Action.REFUSE}:
            if not superseded.were_carried_here(folder, refused):
                raise refusal(spec.dest, refused, by_first_release=claim is not None and not claim.run)
            actions |= {file: action_for(state, overwrite=True) for file, state in refused.items()}
        self._stale = [file for file, action in actions.items() if action is Action.DELETE]
        if replaces_repo:
            self._warnings = superseded.warnings_about(present.keys() - {*self._dest.work, *self._stale})
        safety.protect(
            safety.source_locations(spec.nodes), [folder / file for file in (*self._dest.work, *self._stale)]
        )
        return {file: states[file] for file in existing}

    def begin(self) -> list[Task]:
        """The tasks that are left to do."""
        spec, folder = self._spec, self._folder
        present, visited = self._dest.list_files()
        claim, version = records.load_pinned(self._claim_location, Claim) if visited else (None, None)
        states = self._judge(present, claim)
        finished = claim is not None and claim.finished and self._dest.resumes(claim)
        if finished and len(self._receipts) == len(self._dest.work) and not self._stale:
            log.info("%s is already converted", spec.dest)
            self._nothing_to_do = True
            return []
        version = self._save_claim(version, finished=False)
        rivals = self._whole_folder and self.lease.revoke_others(folder)
        if rivals or (claim and (self._streamed or not self._dest.resumes(claim))):
            # The run that had the destination until now may have written more since we looked.
            try:
                states = self._judge(present := self._dest.list_files()[0], claim)
            except PlanError:
                if claim:
                    self.lease.save(folder, claim, version, fsync=spec.settings.fsync)
                raise
        self.lease = dataclasses.replace(self.lease, replaces=frozenset(states))
        to_do = [task for task in spec.tasks if task.file not in self._receipts]
        log.info("%s: %d of %d shards are left to write", spec.dest, len(to_do), len(spec.tasks))
        # An upload cannot begin before its claim, but a claim's own temporary file can.
        if claim or (visited and not folder.store.remote):
            self._clear_partial_files(claim)
        for file in self._recovered:
            records.save(records.receipt_location(folder / file), self._receipts[file], fsync=False)
        for file in states if self._streamed else ():
            if states[file] is FileState.FOREIGN:  # its receipt would pass it off as this run's own
                folder.store.delete(records.receipt_location(folder / file).path)
        if to_do:
            self._withdraw(present, to_do)
        # With no index to go last, the weights are the sign that all is there. But old weights keep their
        # own config for as long as they last.
        if not self._has_last_file and not self._stale and not any(task.file in present for task in to_do):
            self._write_extras(self._extras)
        return to_do

    def hand_over(self) -> RunState | None:
        """None if there is nothing to do."""
        run_state = RunState(dict(self._receipts), self._stale, self._written, self._warnings, self.lease)
        return None if self._nothing_to_do else run_state

    def take_over(self, run_state: RunState, *, retry: bool) -> None:
        """In place of `begin`. `retry` clears what a killed `finish` left."""
        self._receipts, self._stale, self._written = (
            dict(run_state.receipts),
            run_state.stale,
            run_state.written,
        )
        self._warnings, self.lease = run_state.warnings, run_state.lease
        if retry:
            self._clear_partial_files(None)

    def _clear_partial_files(self, claim: Claim | None) -> None:
        files = filter(is_relative, {*self._dest.work, *(claim.files if claim else ())})
        locations = [self._folder / file for file in sorted(files)]
        own = [*map(records.receipt_location, locations), self._claim_location]
        self._folder.store.clear_partial([each.path for each in locations], [each.path for each in own])

    def _withdraw(self, present: Mapping[str, Info], to_do: list[Task]) -> None:
        """While shards are replaced, nothing may present a mixture of old and new as one model."""
        pending = {task.file for task in to_do}
        marks = [PIPELINE_INDEX] if self._spec.is_pipeline else []
        for family in self._spec.families:
            if family.count > 1 and pending.intersection(family.files):
                if family.index is None:
                    marks += [file for file in family.files if file in pending]
                elif family.index in self._receipts or present.keys() & pending.intersection(family.files):
                    marks.append(family.index)
        for file in marks:
            if file in present and file in self._dest.work:
                self._receipts.pop(file, None)
                self._delete(file)

    def _delete(self, file: str) -> None:
        location = self._folder / file
        location.store.delete(location.path)
        location.store.delete(records.receipt_location(location).path)

    def _save_claim(self, seen: Info | None, *, finished: bool) -> Info:
        spec = self._spec
        claim = Claim(
            self._dest.fingerprints,
            spec.tasks[0].format,
            self._beside_source,
            finished,
            receipts={file: self._receipts[file] for file in self._dest.work} if finished else {},
            superseded={} if finished else self._superseded,
            run=self.lease.run,
            whole_folder=self._whole_folder,
        )
        return self.lease.save(self._folder, claim, seen, fsync=spec.settings.fsync and not finished)

    def _write_extras(self, extras: list[Extra]) -> None:
        folder, settings = self._folder, self._spec.settings
        extras = [extra for extra in extras if extra.file not in self._receipts]
        receipts = self._dest.map(lambda extra: write_extra(extra, folder, settings, self.lease), extras)
        if written := {extra.file: receipt for extra, receipt in zip(extras, receipts)}:
            self.lease.confirm(folder, written, weights=False)
            self._note(written)

    def _note(self, receipts: Mapping[str, Receipt]) -> None:
        self._receipts.update(receipts)
        self._written += sum(receipt.size for receipt in receipts.values())

    def finish(self, receipts: Mapping[str, Receipt]) -> Report:
        """`receipts` has one for each task that `begin` returned, by its file."""
        spec = self._spec
        self._note(receipts)
        overflows = overflow_doubts(
            name for task in spec.tasks for name in self._receipts[task.file].overflowed
        )
        refuse_doubts(
            overflows if spec.settings.strict else ()
        )  # those of an earlier run that was not strict
        if not self._nothing_to_do:
            log.info("publishing %s", spec.dest)
            source_crcs.check_shared(spec, self._receipts)
            version = self.lease.check(self._folder)
            # An old index goes before its shards, so that it never names a missing one.
            self._dest.map(self._delete, [file for file in self._stale if file.endswith(".json")])
            if not self._has_last_file:  # the new weights are already on show, so their config cannot wait
                self._write_extras(self._extras)
            self._dest.map(self._delete, [file for file in self._stale if not file.endswith(".json")])
            for _, extras in groupby(sorted(self._extras, key=publishing_order), publishing_order):
                self._write_extras(list(extras))
            self._save_claim(version, finished=True)
        unchecked = source_crcs.unchecked_copies(spec, self._receipts)
        return Report(
            source=spec.source,
            dest=spec.dest,
            status="skipped" if self._nothing_to_do else "converted",
            files=[(self._folder / file).url for file in spec.files],
            bytes=self._written,
            seconds=time.monotonic() - self._start,
            warnings=[*spec.warnings, *self._warnings, *unchecked, *overflows],
            doubts=[*spec.doubts, *overflows],
            copied=[extra.file for extra in spec.extras],
            left_out=spec.left_out,
        )
