"""The steps around a plan's tasks: see what is done, claim the destination, and publish it."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ckptio._convert import hashing, records, safety, serial, superseded
from ckptio._convert.lease import Lease
from ckptio._convert.records import Claim, Receipt
from ckptio._convert.report import Report
from ckptio._convert.shard import expected_receipt, write_extra
from ckptio._convert.spec import Extra, Spec, Task
from ckptio._formats import registry
from ckptio._model.blobs import Memory
from ckptio._model.errors import FormatError, PlanError, quote, some
from ckptio._model.log import log
from ckptio._model.nodes import Node
from ckptio._repo.filenames import PIPELINE_INDEX, STATE_FOLDER, parse
from ckptio._storage.store import File, Info, Listing, Location, is_relative
from ckptio._storage.workers import parallel_map

T = TypeVar("T")
R = TypeVar("R")

_SMALL_FILE_THREADS = 8


class _State(Enum):
    DONE = auto()
    TO_DO = auto()
    FOREIGN = auto()
    EDITED = auto()


class RunState(NamedTuple):
    """What `finish` needs to know of `begin`, where another process calls it."""

    receipts: dict[str, Receipt]
    stale: list[str]
    written: int
    warnings: list[str]
    lease: Lease


def literal(file: str, data: bytes) -> Extra:
    return Extra(file, hashing.byte_range(Memory(data), 0, len(data)))


def indexes_of(spec: Spec) -> list[Extra]:
    tasks, indexes = {task.file: task for task in spec.tasks}, []
    for family in spec.families:
        if family.index:
            own = [tasks[file] for file in family.files]
            weight_map = {name: task.file.rpartition("/")[2] for task in own for name in task.names}
            index = {"metadata": {"total_size": sum(task.nbytes for task in own)}, "weight_map": weight_map}
            indexes.append(literal(family.index, json.dumps(index, indent=2).encode() + b"\n"))
    return indexes


class Execution:
    """Call `begin`, write the tasks that it returns in any order and anywhere, then call `finish`."""

    def __init__(self, spec: Spec, folder: Location, *, overwrite: bool, streamed: bool = False) -> None:
        """`streamed` means that the data comes from the caller, so no fingerprint can vouch for it."""
        self._spec, self._folder, self._overwrite, self._streamed = spec, folder, overwrite, streamed
        self._start = time.monotonic()
        self._extras = [*spec.extras, *indexes_of(spec)]
        work: list[Task | Extra] = [*spec.tasks, *self._extras]
        self._work = {each.file: each for each in work}
        self._fingerprints = {file: serial.fingerprint(each) for file, each in self._work.items()}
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

    def _survey(self) -> tuple[dict[str, Info], bool]:
        """The files in the folders that we write to, and whether a run may have been there."""
        if not self._spec.families:  # one file, perhaps among millions that are not worth listing
            file = self._spec.tasks[0].file
            info = (self._folder / file).stat()
            return {file: info} if info else {}, True
        folders = sorted({"", *(file.rpartition("/")[0] for file in self._work)})
        listings = self._each(lambda name: (self._folder / name).list() or Listing(), folders)
        present = {
            f"{folder}/{name}".removeprefix("/"): info
            for folder, listing in zip(folders, listings)
            for name, info in listing.files.items()
        }
        return present, STATE_FOLDER in listings[0].folders

    def _each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        remote = self._folder.store.remote or not (self._spec.source or "/").startswith("/")
        return parallel_map(function, items, _SMALL_FILE_THREADS if remote else 1)

    def _is_same_work(self, file: str, fingerprint: str | None) -> bool:
        return fingerprint == self._fingerprints[file] or (
            fingerprint is not None and fingerprint == serial.fingerprint(self._work[file], released=True)
        )

    def _resumes(self, claim: Claim | None) -> bool:
        if claim is None or claim.files.keys() != self._work.keys():
            return False
        return all(self._is_same_work(*each) for each in claim.files.items())

    def _state_of(self, file: str, info: Info, claim: Claim | None) -> _State:
        work, fingerprint = self._work[file], self._fingerprints[file]
        stored = (self._folder / file).current(info)
        if self._streamed and (claim is None or claim.finished):
            return _State.FOREIGN
        receipt = claim.receipts.get(file) if claim else None
        if isinstance(work, Extra):
            if (
                receipt
                and self._is_same_work(file, receipt.fingerprint)
                and self._is_unchanged(work, info, receipt)
            ):
                return self._done(file, receipt)
            if info.size == work.content.nbytes:
                receipt = Receipt(fingerprint, *info, hashing.digest([work.content]))
                if hashing.matches(stored, receipt):
                    return self._done(file, receipt)
            was_written = (
                claim is not None and claim.finished and self._is_same_work(file, claim.files.get(file))
            )
            return _State.EDITED if was_written else _State.FOREIGN
        receipt = receipt or records.load(records.receipt_location(stored.location), Receipt)
        if receipt and self._is_same_work(file, receipt.fingerprint):
            return self._state_by_receipt(work, stored, receipt)
        if claim is None or not self._is_same_work(file, claim.files.get(file)):
            return _State.FOREIGN
        return self._state_by_content(work, stored)

    def _done(self, file: str, receipt: Receipt) -> _State:
        self._receipts[file] = receipt
        return _State.DONE

    def _is_unchanged(self, work: Task | Extra, info: Info, receipt: Receipt) -> bool:
        return bool(info.version) and receipt.info == info and self._is_pinned(work)

    def _is_pinned(self, work: Task | Extra) -> bool:
        """Whether the same fingerprint is sure to mean the same data."""
        nodes: list[Node] = work.nodes if isinstance(work, Task) else [work.content]
        return not self._streamed and all(each.file().pin.version for each in safety.source_locations(nodes))

    def _state_by_receipt(self, task: Task, stored: File, receipt: Receipt) -> _State:
        """A shard that this same work once wrote."""
        if not (stored.pin.version and receipt.info == stored.pin):
            if receipt.copied:  # its checksum leaves those ranges out
                return self._state_by_content(task, stored)
            if not hashing.matches(stored, receipt):
                return _State.EDITED if self._opens(stored) else _State.TO_DO
        if not self._is_pinned(task):
            return _State.TO_DO
        return self._done(task.file, replace(receipt, stored_version=stored.pin.version))

    def _state_by_content(self, task: Task, stored: File) -> _State:
        """Either a run was killed before this shard's receipt, or somebody has put other weights here."""
        if self._overwrite or not self._opens(stored):
            return _State.TO_DO
        if self._streamed:
            return _State.FOREIGN
        receipt = replace(
            expected_receipt(task, self._folder, self._spec.settings), stored_version=stored.pin.version
        )
        if not hashing.matches(stored, receipt):
            return _State.FOREIGN
        self._recovered.append(task.file)
        return self._done(task.file, receipt)

    def _opens(self, stored: File) -> bool:
        """If it does not, then nobody's weights are lost with it."""
        try:
            registry.read(stored, None, self._spec.settings.limits)
        except FormatError:
            return False
        return True

    def _refuse_conflicts(self, states: Mapping[str, _State], others: list[str]) -> None:
        if edited := [file for file, state in states.items() if state is _State.EDITED]:
            problem = f"has changed since ckptio wrote it ({some(edited)})"
        elif (
            foreign := [file for file, state in states.items() if state is _State.FOREIGN]
            + self._stale
            + others
        ):
            problem = f"already holds other weights or files ({some(foreign)})"
        else:
            return
        raise PlanError(
            f"{self._spec.dest} {problem}: choose another destination, or replace them with --overwrite "
            "(overwrite=True)"
        )

    def _judge(self, present: Mapping[str, Info], claim: Claim | None) -> dict[str, _State]:
        """What to keep, write and delete. It raises if that would cost somebody's files."""
        spec, folder = self._spec, self._folder
        self._receipts, self._recovered = {}, []
        existing = [file for file in self._work if file in present]
        states = dict(
            zip(existing, self._each(lambda file: self._state_of(file, present[file], claim), existing))
        )
        self._stale, others = safety.in_the_way(spec, present)
        if not self._overwrite:
            self._refuse_conflicts(states, [] if self._resumes(claim) else others)
        elif spec.extras and not self._beside_source:
            self._superseded = superseded.unedited_files(folder, claim, self._work)
            self._stale += self._superseded
            self._warnings = superseded.warnings_about(present.keys() - {*self._work, *self._stale})
        safety.protect(
            safety.source_locations(spec.nodes), [folder / file for file in (*self._work, *self._stale)]
        )
        return states

    def begin(self) -> list[Task]:
        """The tasks that are left to do."""
        spec, folder = self._spec, self._folder
        present, visited = self._survey()
        claim, version = records.load_pinned(self._claim_location, Claim) if visited else (None, None)
        states = self._judge(present, claim)
        finished = claim is not None and claim.finished and self._resumes(claim)
        if finished and len(self._receipts) == len(self._work) and not self._stale:
            log.info("%s is already converted", spec.dest)
            self._nothing_to_do = True
            return []
        version = self._save_claim(version, finished=False)
        rivals = self._whole_folder and self.lease.revoke_others(folder)
        if rivals or (claim and (self._streamed or not self._resumes(claim))):
            # The run that had the destination until now may have written more since we looked.
            try:
                states = self._judge(present := self._survey()[0], claim)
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
            if states[file] is _State.FOREIGN:  # its receipt would pass it off as this run's own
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
        files = filter(is_relative, {*self._work, *(claim.files if claim else ())})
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
            if file in present and file in self._work:
                self._receipts.pop(file, None)
                self._delete(file)

    def _delete(self, file: str) -> None:
        location = self._folder / file
        location.store.delete(location.path)
        location.store.delete(records.receipt_location(location).path)

    def _save_claim(self, seen: Info | None, *, finished: bool) -> Info:
        spec = self._spec
        claim = Claim(
            self._fingerprints,
            spec.tasks[0].format,
            self._beside_source,
            finished,
            receipts={file: self._receipts[file] for file in self._work} if finished else {},
            superseded={} if finished else self._superseded,
            run=self.lease.run,
            whole_folder=self._whole_folder,
        )
        return self.lease.save(self._folder, claim, seen, fsync=spec.settings.fsync and not finished)

    def _write_extras(self, extras: list[Extra]) -> None:
        folder, settings = self._folder, self._spec.settings
        extras = [extra for extra in extras if extra.file not in self._receipts]
        receipts = self._each(lambda extra: write_extra(extra, folder, settings, self.lease), extras)
        if written := {extra.file: receipt for extra, receipt in zip(extras, receipts)}:
            self.lease.confirm(folder, written, weights=False)
            self._note(written)

    def _note(self, receipts: Mapping[str, Receipt]) -> None:
        self._receipts.update(receipts)
        self._written += sum(receipt.size for receipt in receipts.values())

    def finish(self, receipts: Mapping[str, Receipt]) -> Report:
        """`receipts` has one for each task that `begin` returned, by its file."""
        spec = self._spec
        if not self._nothing_to_do:
            log.info("publishing %s", spec.dest)
            self._note(receipts)
            version = self.lease.check(self._folder)
            # An old index goes before its shards, so that it never names a missing one.
            self._each(self._delete, [file for file in self._stale if file.endswith(".json")])
            if not self._has_last_file:  # the new weights are already on show, so their config cannot wait
                self._write_extras(self._extras)
            self._each(self._delete, [file for file in self._stale if not file.endswith(".json")])
            for _, extras in groupby(sorted(self._extras, key=_publishing_order), _publishing_order):
                self._write_extras(list(extras))
            self._save_claim(version, finished=True)
        overflows = [
            f"tensor {quote(name)} has finite values that overflowed in the cast: "
            "leave it as it is with --keep"
            for task in spec.tasks
            for name in self._receipts[task.file].overflowed
        ]
        return Report(
            source=spec.source,
            dest=spec.dest,
            status="skipped" if self._nothing_to_do else "converted",
            files=[(self._folder / file).url for file in spec.files],
            bytes=self._written,
            seconds=time.monotonic() - self._start,
            warnings=[*spec.warnings, *self._warnings, *overflows],
            copied=[extra.file for extra in spec.extras],
            left_out=spec.left_out,
        )


def _publishing_order(extra: Extra) -> int:
    """Small files, then indexes, then the file that makes a pipeline whole."""
    parsed = parse(extra.file.rpartition("/")[2])
    return 2 if extra.file == PIPELINE_INDEX else int(parsed is not None and parsed.role == "index")
