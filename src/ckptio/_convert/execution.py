"""The steps around a plan's tasks: see what is done, claim the destination, and publish it."""

import dataclasses
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ckptio._convert import plan_json, records, safety, source_crcs, superseded
from ckptio._convert.copies import size_of
from ckptio._convert.destination import Destination
from ckptio._convert.extras import publishing_order
from ckptio._convert.lease import Lease
from ckptio._convert.read_back import read_back
from ckptio._convert.records import Claim, Receipt
from ckptio._convert.report import JobAction, Report
from ckptio._convert.resume import Action, FileState, action_for, refusal
from ckptio._convert.shard import expected_of_extra, overflow_doubts, segments_of, write_extra
from ckptio._convert.spec import Extra, Spec, Task, writer_for
from ckptio._convert.superseded import Earlier
from ckptio._formats.base import StreamWriter
from ckptio._model.doubts import refuse_doubts
from ckptio._model.errors import PlanError
from ckptio._model.log import log
from ckptio._repo.filenames import PIPELINE_INDEX
from ckptio._storage.store import Info, Location, is_relative


class Verdict(NamedTuple):
    """What follows from the files that were at the destination."""

    action: JobAction
    stale: list[str]
    """The files to delete."""
    kept: dict[str, Receipt]
    """Files of ours that the output lacks, and that this run may not delete or leaves to another job."""
    bystanders: dict[str, Info]
    """All that stays in the output's folders without being part of it."""
    warnings: list[str]
    unproven: list[str]
    """What an unfinished run wrote, and may not have lived to read back."""
    depends_on_mode: bool
    """Whether a rerun would delete or warn otherwise with update or overwrite than without."""


class EndState(NamedTuple):
    folders: list[str]
    """Those that the output has files in. There are none if the destination is one file."""
    files: dict[str, Info]
    claim: tuple[Location, Info]
    depends_on_mode: bool


class RunState(NamedTuple):
    """What `finish` needs to know of `begin`, where another process calls it."""

    receipts: dict[str, Receipt]
    verdict: Verdict
    written: int
    lease: Lease


class Execution:
    """Call `begin`, write the tasks that it returns in any order and anywhere, then call `finish`."""

    def __init__(
        self,
        spec: Spec,
        folder: Location,
        *,
        overwrite: bool,
        update: bool = False,
        verify: bool = False,
        streamed: bool = False,
    ) -> None:
        """`streamed` means that the data comes from the caller, so no fingerprint can vouch for it.

        With `verify`, files are read back, apart from the tasks that `begin` returns: their writer does that.
        """
        self._update, self._verify = update, verify
        self._spec, self._folder, self._overwrite, self._streamed = spec, folder, overwrite, streamed
        self._start = time.monotonic()
        self._dest = Destination(spec, folder, overwrite=overwrite, streamed=streamed)
        self.files = spec.files
        self._extras = [each for each in self._dest.work.values() if isinstance(each, Extra)]
        first = spec.families[0] if spec.families else None
        name = f"{first.stem}{first.variant}{first.extension}" if first else spec.tasks[0].file
        self.lease = Lease(PIPELINE_INDEX if spec.is_pipeline else name, os.urandom(16).hex())
        self._claim_location = records.claim_location(folder, self.lease.name)
        self._beside_source = any(family.beside_source for family in spec.families)
        self._whole_folder = bool(spec.families) and not self._beside_source
        # A local path need not be valid Unicode.
        self._source = plan_json.fingerprint(ascii(spec.source)) if spec.source else ""
        self._receipts: dict[str, Receipt] = {}
        self._recovered: list[str] = []
        """Shards that turned out whole, and still need their receipts saved."""
        self._superseded: dict[str, Receipt] = {}
        """What earlier runs wrote. An unfinished claim keeps it, so that the next run knows it too."""
        self._verdict = Verdict("write", [], {}, {}, [], [], False)
        self._version: Info | None = None
        """The claim's."""
        self._written = 0
        self._nothing_to_do = False
        self._has_last_file = spec.is_pipeline or any(family.index for family in spec.families)

    def _earlier(self, claim: Claim | None, present: Collection[str], stale: list[str]) -> Earlier:
        """A model of another name has a claim of its own.

        It counts if that model is in our way, or is what the same source gave before it changed its kind.
        """
        if self._streamed:
            return Earlier(self._folder, [])
        weights = set(filter(superseded.is_weights, present))
        # Where both are there, somebody has chosen to have both.
        is_new = self._whole_folder and self._source and weights.isdisjoint(claim.files if claim else ())
        former = weights.difference(self._dest.work) if is_new else set()

        def counts(other: Claim) -> bool:
            is_own = other.whole_folder and other.source == self._source
            return other != claim and not other.files.keys().isdisjoint([*stale, *(former if is_own else ())])

        asks = (stale or former) and (self._update or not self._overwrite)
        rivals = filter(counts, records.claims_in(self._folder) if asks else [])
        return Earlier(self._folder, [*filter(None, [claim]), *rivals])

    def _lost(
        self, earlier: Earlier, present: Mapping[str, Info], stale: list[str]
    ) -> tuple[dict[str, Receipt], dict[str, Receipt]]:
        """The files that earlier runs wrote and this output lacks.

        First come the unedited ones that the source has lost, and then those that it still has.
        """
        files = [f for f in earlier.files if f not in self._dest.work and (f in stale or self._whole_folder)]
        files = sorted(set(files) - superseded.in_other_outputs(self._folder, files))
        waiting = {f for f in files if superseded.is_still_in_source(f, self._spec.left_out)}
        remembered = {file: receipt for file in sorted(waiting) if (receipt := earlier.last_receipt(file))}
        files = [file for file in files if file not in waiting]
        if self._overwrite and not self._update:
            # It deletes weights by their names alone, and bare weights still need the config that is there.
            files = [file for file in files if self._spec.extras and not superseded.is_weights(file)]
        found = self._dest.map(lambda file: earlier.unedited(file, present.get(file)), files)
        return {file: receipt for file, receipt in zip(files, found) if receipt}, remembered

    def _judge(self, present: Mapping[str, Info], claim: Claim | None) -> dict[str, FileState]:
        """Decide what to keep and delete, and give the state of each output file that is already there.

        It raises if going on would cost somebody's files.
        """
        spec, folder, work = self._spec, self._folder, self._dest.work
        stale, others = safety.in_the_way(spec, present)
        earlier, existing = self._earlier(claim, present, stale), [file for file in work if file in present]
        examined = self._dest.map(lambda f: self._dest.examine(f, present[f], claim, earlier), existing)
        findings = dict(zip(existing, examined))
        ours = {file: found.receipt for file, found in findings.items() if found.receipt}
        self._receipts = {
            file: each for file, each in ours.items() if findings[file].state is FileState.CURRENT
        }
        self._recovered = [file for file, found in findings.items() if found.lacks_receipt]
        # A run that resumes or updates has already been allowed to write beside the other weights.
        unrelated = [] if self._dest.resumes(claim) or (claim and self._update) else others
        lost, remembered = self._lost(earlier, present, stale)
        states = {file: found.state for file, found in findings.items()}
        states |= dict.fromkeys(stale, FileState.STALE) | dict.fromkeys(unrelated, FileState.UNRELATED)
        states |= {file: FileState.OBSOLETE if file in states else FileState.SUPERSEDED for file in lost}
        actions = {
            file: action_for(state, overwrite=self._overwrite, update=self._update)
            for file, state in states.items()
        }
        if refused := {file: states[file] for file, action in actions.items() if action is Action.REFUSE}:
            if not superseded.were_carried_here(folder, refused):
                raise refusal(spec.dest, refused, by_first_release=claim is not None and not claim.run)
            actions |= {file: action_for(state, overwrite=True) for file, state in refused.items()}
        stale = [file for file, action in actions.items() if action is Action.DELETE]
        safety.protect(safety.source_locations(spec.nodes), [folder / file for file in (*work, *stale)])
        kept = {file: receipt for file, receipt in lost.items() if file not in stale}
        bystanders = {file: info for file, info in present.items() if file not in work and file not in stale}
        loaded = superseded.loaded_among(bystanders) if spec.extras and self._whole_folder else []
        replaces = stale or len(self._receipts) < len(existing) or (claim and claim.finished)
        self._superseded = ours | lost | remembered
        self._verdict = Verdict(
            "keep" if len(self._receipts) == len(work) and not stale else "update" if replaces else "write",
            stale,
            kept | remembered,
            bystanders,
            superseded.warnings_about(list(kept), loaded if self._overwrite or self._update else []),
            list(self._receipts) if self._verify and not (claim and claim.finished) else [],
            bool(kept or loaded),
        )
        return {file: states[file] for file in existing}

    def _look(self) -> tuple[dict[str, Info], bool, Claim | None]:
        present, visited = self._dest.list_files()
        claim, self._version = records.load_pinned(self._claim_location, Claim) if visited else (None, None)
        return present, visited, claim

    def size_of(self, file: str) -> int:
        """Where a format's size depends on the data, that of the tensors."""
        work = self._dest.work[file]
        if isinstance(work, Extra):
            return work.content.nbytes
        writer = writer_for(work.format)
        if isinstance(writer, StreamWriter):
            return sum(map(size_of, writer.stored(work.shard)))
        return sum(map(size_of, segments_of(work, self._folder, self._spec.settings) or ()))

    def preview(self) -> Report:
        """What running would do. It changes nothing, and raises what `begin` and `finish` would refuse."""
        present, _, claim = self._look()
        self._judge(present, claim)
        to_do = [task for task in self._spec.tasks if task.file not in self._receipts]
        files = {*self._withdrawn(present, to_do), *(self._dest.work.keys() - self._receipts.keys())}
        return dataclasses.replace(
            self.report("planned", overflows=self._overflows()),
            would_write=sum(map(self.size_of, files)),
            would_delete=sorted(self._verdict.stale),
        )

    def begin(self) -> list[Task]:
        """The tasks that are left to do."""
        spec, folder = self._spec, self._folder
        present, visited, claim = self._look()
        states = self._judge(present, claim)
        finished = claim is not None and claim.finished and self._dest.resumes(claim)
        if finished and self._verdict.action == "keep":
            log.info("%s is already converted", spec.dest)
            self._nothing_to_do = True
            return []
        version = self._save_claim(self._version, finished=False)
        rivals = self._whole_folder and self.lease.revoke_others(folder)
        if rivals or (claim and (self._streamed or not self._dest.resumes(claim))):
            # The run that had the destination until now may have written more since we looked.
            try:
                states = self._judge(present := self._dest.list_files()[0], claim)
            except PlanError:
                if claim:
                    self.lease.save(folder, claim, version, fsync=spec.settings.fsync)
                raise
        self.lease = dataclasses.replace(
            self.lease, replaces=frozenset(states), guarded=self._guarded(present)
        )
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
        for file in self._withdrawn(present, to_do):
            self._receipts.pop(file, None)
            self._delete(file)
        # With no index to go last, the weights are the sign that all is there. But old weights keep their
        # own config for as long as they last.
        replaces_weights = self._verdict.stale or any(task.file in present for task in to_do)
        if not self._has_last_file and not replaces_weights:
            self._write_extras(self._extras)
        return to_do

    def _guarded(self, present: Mapping[str, Info]) -> dict[str, Receipt | None]:
        """An update may take hours, and a verdict is about the files as they were at its start."""
        if self._overwrite or not self._update:
            return {}
        guarded: dict[str, Receipt | None] = {file: None for file in self._dest.work if file not in present}
        for file, receipt in self._superseded.items():
            # One that was known by its checksum need not be read again.
            guarded[file] = replace(receipt, stored_version=present.get(file, receipt.info).version)
        return guarded

    def hand_over(self) -> RunState | None:
        """None if there is nothing to do."""
        run_state = RunState(dict(self._receipts), self._verdict, self._written, self.lease)
        return None if self._nothing_to_do else run_state

    def take_over(self, run_state: RunState, *, retry: bool) -> None:
        """In place of `begin`. `retry` clears what a killed `finish` left."""
        receipts, self._verdict, self._written, self.lease = run_state
        self._receipts = dict(receipts)
        if retry:
            self._clear_partial_files(None)

    def _clear_partial_files(self, claim: Claim | None) -> None:
        files = filter(is_relative, {*self._dest.work, *(claim.files if claim else ())})
        locations = [self._folder / file for file in sorted(files)]
        own = [*map(records.receipt_location, locations), self._claim_location]
        self._folder.store.clear_partial([each.path for each in locations], [each.path for each in own])

    def _withdrawn(self, present: Mapping[str, Info], to_do: list[Task]) -> list[str]:
        """While shards are replaced, nothing may present a mixture of old and new as one model."""
        pending = {task.file for task in to_do}
        marks = [PIPELINE_INDEX] if self._spec.is_pipeline and to_do else []
        for family in self._spec.families:
            if family.count > 1 and pending.intersection(family.files):
                if family.index is None:
                    marks += [file for file in family.files if file in pending]
                elif family.index in self._receipts or present.keys() & pending.intersection(family.files):
                    marks.append(family.index)
        return [file for file in marks if file in present and file in self._dest.work]

    def _delete(self, file: str) -> None:
        location = self._folder / file
        if file in self.lease.guarded:
            self.lease.spare_edit(self._folder, file, location.stat())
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
            superseded=self._verdict.kept if finished else self._superseded,
            run=self.lease.run,
            whole_folder=self._whole_folder,
            source=self._source,
            pending={} if finished else self._pending(),
        )
        return self.lease.save(self._folder, claim, seen, fsync=spec.settings.fsync and not finished)

    def _pending(self) -> dict[str, Receipt]:
        """If this run stops and the source then changes, nothing else shows that these files are ours."""
        extras = [extra for extra in self._extras if extra.file not in self._receipts]
        receipts = self._dest.map(lambda extra: expected_of_extra(extra, self._spec.settings), extras)
        return {extra.file: receipt for extra, receipt in zip(extras, receipts)}

    def _write_extras(self, extras: list[Extra]) -> None:
        folder, settings = self._folder, self._spec.settings
        extras = [extra for extra in extras if extra.file not in self._receipts]
        receipts = self._dest.map(lambda extra: write_extra(extra, folder, settings, self.lease), extras)
        if written := {extra.file: receipt for extra, receipt in zip(extras, receipts)}:
            self.lease.confirm(folder, written, weights=False)
            self._note(written)
            self._read_back(written if self._verify else ())

    def _read_back(self, files: Iterable[str]) -> None:
        for file in files:
            read_back(self._folder / file, self._receipts[file], self._spec.settings.memory)

    def _note(self, receipts: Mapping[str, Receipt]) -> None:
        self._receipts.update(receipts)
        self._written += sum(receipt.size for receipt in receipts.values())

    def _overflows(self) -> list[str]:
        """Under strict, those of an earlier run that was not strict are refused."""
        receipts = [self._receipts[task.file] for task in self._spec.tasks if task.file in self._receipts]
        doubts = overflow_doubts(name for receipt in receipts for name in receipt.overflowed)
        refuse_doubts(doubts if self._spec.settings.strict else ())
        return doubts

    def report(
        self,
        status: Literal["converted", "skipped", "planned"],
        notes: Iterable[str] = (),
        overflows: Sequence[str] = (),
    ) -> Report:
        spec = self._spec
        unchecked = source_crcs.unchecked_copies(spec, self._receipts)
        return Report(
            source=spec.source,
            dest=spec.dest,
            status=status,
            files=[(self._folder / file).url for file in spec.files],
            bytes=self._written,
            seconds=time.monotonic() - self._start,
            warnings=[*spec.warnings, *self._verdict.warnings, *unchecked, *notes, *overflows],
            doubts=[*spec.doubts, *overflows],
            copied=[extra.file for extra in spec.extras],
            left_out=spec.left_out,
            action=self._verdict.action,
        )

    def finish(self, receipts: Mapping[str, Receipt]) -> Report:
        """`receipts` has one for each task that `begin` returned, by its file."""
        spec, stale = self._spec, self._verdict.stale
        self._note(receipts)
        overflows = self._overflows()
        if self._nothing_to_do:
            return self.report("skipped", overflows=overflows)
        log.info("publishing %s", spec.dest)
        source_crcs.check_shared(spec, self._receipts)
        self._read_back(file for file in self._verdict.unproven if file in self._receipts)
        version = self.lease.check(self._folder)
        # An old index goes before its shards, so that it never names a missing one.
        self._dest.map(self._delete, [file for file in stale if file.endswith(".json")])
        if not self._has_last_file:  # the new weights are already on show, so their config cannot wait
            self._write_extras(self._extras)
        self._dest.map(self._delete, [file for file in stale if not file.endswith(".json")])
        for _, extras in groupby(sorted(self._extras, key=publishing_order), publishing_order):
            self._write_extras(list(extras))
        self._version = self._save_claim(version, finished=True)
        return self.report("converted", overflows=overflows)

    def end_state(self) -> EndState:
        """Once finished. It is put together from what the run saw and did, so no later edit is in it."""
        assert self._version is not None
        files = self._verdict.bystanders | {file: self._receipts[file].info for file in self._dest.work}
        claim = self._claim_location, self._version
        return EndState(self._dest.folders, files, claim, self._verdict.depends_on_mode)
