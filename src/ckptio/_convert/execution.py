"""The steps around a plan's tasks: see what is done, claim the destination, and publish it."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from itertools import groupby
from typing import TypeVar

from ckptio._checkpoint.filenames import PIPELINE_INDEX, STATE_FOLDER, parse
from ckptio._convert import hashing, records, safety, serial
from ckptio._convert.records import Claim, Receipt
from ckptio._convert.report import Report
from ckptio._convert.shard import write_extra
from ckptio._convert.spec import Extra, Spec, Task
from ckptio._formats import registry
from ckptio._model.blobs import Memory
from ckptio._model.errors import FormatError, PlanError, quote, some
from ckptio._storage.store import Info, Listing, Location, is_relative
from ckptio._storage.workers import parallel_map

T = TypeVar("T")
R = TypeVar("R")

_SMALL_FILE_THREADS = 8


class _State(Enum):
    DONE = auto()
    TO_DO = auto()
    FOREIGN = auto()
    EDITED = auto()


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
        self._work: dict[str, Task | Extra] = {each.file: each for each in (*spec.tasks, *self._extras)}
        self._fingerprints = {file: serial.fingerprint(each) for file, each in self._work.items()}
        first = spec.families[0] if spec.families else None
        name = f"{first.stem}{first.variant}{first.extension}" if first else spec.tasks[0].file
        self._claim_location = records.claim_location(folder, PIPELINE_INDEX if spec.is_pipeline else name)
        self._receipts: dict[str, Receipt] = {}
        self._stale: list[str] = []
        self._written = 0
        self._nothing_to_do = False

    def _survey(self) -> tuple[dict[str, Info], bool]:
        """The files in the folders that we write to, and whether any run has been there."""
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

    def _state_of(self, file: str, info: Info, claim: Claim | None) -> _State:
        work, location = self._work[file], self._folder / file
        receipt = claim.receipts.get(file) if claim else None
        if receipt is None and claim and isinstance(work, Task):
            receipt = records.load(records.receipt_location(location), Receipt)
        if self._streamed and (claim is None or claim.finished):
            return _State.FOREIGN
        if isinstance(work, Extra) and receipt and receipt.info != info:
            receipt = None
        if receipt and receipt.fingerprint == self._fingerprints[file]:
            return self._judge(file, info, receipt)
        if isinstance(work, Extra) and info.size == work.content.nbytes:
            digest = hashing.digest([work.content])
            if digest == hashing.digest([hashing.byte_range(location.file(info), 0, info.size)]):
                self._receipts[file] = Receipt(self._fingerprints[file], *info, digest)
                return _State.DONE
        if claim is None or claim.files.get(file) != self._fingerprints[file]:
            return _State.FOREIGN
        return _State.EDITED if claim.finished else _State.TO_DO

    def _judge(self, file: str, info: Info, receipt: Receipt) -> _State:
        """A file that this same work once wrote."""
        work, stored = self._work[file], (self._folder / file).file(info)
        if not (info.version and receipt.info == info) and not hashing.matches(stored, receipt):
            try:
                registry.read(stored, None, self._spec.settings.limits)
            except FormatError:
                return _State.TO_DO  # it no longer opens, so nobody's weights are lost
            return _State.EDITED
        nodes = work.nodes if isinstance(work, Task) else [work.content]
        unversioned = any(not location.file().pin.version for location in safety.source_locations(nodes))
        if self._streamed or unversioned:
            return _State.TO_DO
        self._receipts[file] = receipt
        return _State.DONE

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

    def begin(self) -> list[Task]:
        """The tasks that are left to do."""
        spec, folder = self._spec, self._folder
        present, visited = self._survey()
        claim = records.load(self._claim_location, Claim) if visited else None
        existing = [file for file in self._work if file in present]
        states = dict(
            zip(existing, self._each(lambda file: self._state_of(file, present[file], claim), existing))
        )
        resuming = claim is not None and claim.files == self._fingerprints
        self._stale, others = safety.in_the_way(spec, present)
        if not self._overwrite:
            self._refuse_conflicts(states, [] if resuming else others)
        safety.protect(
            safety.source_locations(spec.nodes), [folder / file for file in (*self._work, *self._stale)]
        )
        to_do = [task for task in spec.tasks if task.file not in self._receipts]
        if (
            claim
            and claim.finished
            and resuming
            and len(self._receipts) == len(self._work)
            and not self._stale
        ):
            self._nothing_to_do = True
            return []
        if visited:
            self._clear_partial_files(claim)
        self._save_claim(finished=False)
        if to_do:
            self._withdraw(present, to_do)
        if not self._has_last_file():
            self._write_extras(self._extras)
        return to_do

    def _has_last_file(self) -> bool:
        """Without an index to go last, the weights themselves are the sign that all is there."""
        return self._spec.is_pipeline or any(family.index for family in self._spec.families)

    def _clear_partial_files(self, claim: Claim | None) -> None:
        files = {*self._work, *(claim.files if claim else ())} - self._receipts.keys()
        locations = [self._folder / file for file in sorted(files) if is_relative(file)]
        locations += [*map(records.receipt_location, locations), self._claim_location]
        self._each(lambda location: location.store.clear_partial(location.path), locations)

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

    def _save_claim(self, *, finished: bool) -> None:
        spec = self._spec
        beside = any(family.beside_source for family in spec.families)
        receipts = {file: self._receipts[file] for file in self._work} if finished else {}
        claim = Claim(self._fingerprints, spec.tasks[0].format, beside, finished, receipts)
        records.save(self._claim_location, claim, fsync=spec.settings.fsync and not finished)

    def _write_extras(self, extras: list[Extra]) -> None:
        extras = [extra for extra in extras if extra.file not in self._receipts]
        receipts = self._each(lambda extra: write_extra(extra, self._folder, self._spec.settings), extras)
        self._note({extra.file: receipt for extra, receipt in zip(extras, receipts)})

    def _note(self, receipts: Mapping[str, Receipt]) -> None:
        self._receipts.update(receipts)
        self._written += sum(receipt.size for receipt in receipts.values())

    def finish(self, receipts: Mapping[str, Receipt]) -> Report:
        """`receipts` has one for each task that `begin` returned, by its file."""
        spec = self._spec
        if not self._nothing_to_do:
            self._note(receipts)
            # An old index goes before its shards, so that it never names a missing one.
            for file in sorted(self._stale, key=lambda file: not file.endswith(".json")):
                self._delete(file)
            for _, extras in groupby(sorted(self._extras, key=_publishing_order), _publishing_order):
                self._write_extras(list(extras))
            self._save_claim(finished=True)
        overflows = [
            f"tensor {quote(name)} has finite values that overflowed in the cast: leave it as it is with --keep"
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
            warnings=[*spec.warnings, *overflows],
            copied=[extra.file for extra in spec.extras],
            left_out=spec.left_out,
        )


def _publishing_order(extra: Extra) -> int:
    """Small files, then indexes, then the file that makes a pipeline whole."""
    parsed = parse(extra.file.rpartition("/")[2])
    return 2 if extra.file == PIPELINE_INDEX else int(parsed is not None and parsed.role == "index")
