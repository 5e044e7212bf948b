"""Finding out the state of the files at a destination. Nothing here writes or deletes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ckptio._convert import hashing, plan_json, records, safety
from ckptio._convert.extras import indexes_of
from ckptio._convert.records import Claim, Receipt
from ckptio._convert.resume import FileState
from ckptio._convert.shard import expected_of_extra, expected_receipt
from ckptio._convert.spec import Extra, Spec, Task
from ckptio._convert.superseded import Earlier
from ckptio._formats import registry
from ckptio._model.errors import FormatError
from ckptio._model.nodes import Node
from ckptio._repo.filenames import STATE_FOLDER
from ckptio._storage.store import File, Info, Listing, Location
from ckptio._storage.workers import parallel_map

T = TypeVar("T")
R = TypeVar("R")

_SMALL_FILE_THREADS = 8


class Finding(NamedTuple):
    state: FileState
    receipt: Receipt | None = None
    """That of a file which is current or outdated."""
    lacks_receipt: bool = False
    """The shard turned out whole, and its receipt is yet to be saved."""


class Destination:
    def __init__(self, spec: Spec, folder: Location, *, overwrite: bool, streamed: bool) -> None:
        """With `overwrite`, a shard that has no receipt is not worth the cost of comparing."""
        self._spec, self._folder, self._overwrite, self._streamed = spec, folder, overwrite, streamed
        work: list[Task | Extra] = [*spec.tasks, *spec.extras, *indexes_of(spec)]
        self.work = {each.file: each for each in work}
        self.folders = sorted({"", *(file.rpartition("/")[0] for file in self.work)}) if spec.families else []
        self.fingerprints = {file: plan_json.fingerprint(each) for file, each in self.work.items()}

    def list_files(self) -> tuple[dict[str, Info], bool]:
        """The files in the folders that we write to, and whether a run may have been there."""
        if not self._spec.families:  # one file, perhaps among millions that are not worth listing
            file = self._spec.tasks[0].file
            info = (self._folder / file).stat()
            return {file: info} if info else {}, True
        listings = self.map(lambda name: (self._folder / name).list() or Listing(), self.folders)
        present = {
            f"{folder}/{name}".removeprefix("/"): info
            for folder, listing in zip(self.folders, listings)
            for name, info in listing.files.items()
        }
        return present, STATE_FOLDER in listings[0].folders

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        remote = self._folder.store.remote or not (self._spec.source or "/").startswith("/")
        return parallel_map(function, items, _SMALL_FILE_THREADS if remote else 1)

    def _is_same_work(self, file: str, fingerprint: str | None) -> bool:
        return fingerprint == self.fingerprints[file] or (
            fingerprint is not None and fingerprint == plan_json.fingerprint(self.work[file], released=True)
        )

    def resumes(self, claim: Claim | None) -> bool:
        if claim is None or claim.files.keys() != self.work.keys():
            return False
        return all(self._is_same_work(*each) for each in claim.files.items())

    def examine(self, file: str, info: Info, claim: Claim | None, earlier: Earlier) -> Finding:
        work = self.work[file]
        stored = (self._folder / file).current(info)
        if self._streamed and (claim is None or claim.finished):
            return Finding(FileState.FOREIGN)
        receipt = claim.receipts.get(file) if claim else None
        if isinstance(work, Extra):
            if (
                receipt
                and self._is_same_work(file, receipt.fingerprint)
                and self._is_unchanged(work, info, receipt)
            ):
                return Finding(FileState.CURRENT, receipt)
            if info.size == work.content.nbytes:
                receipt = replace(expected_of_extra(work, self._spec.settings), stored_version=info.version)
                if hashing.matches(stored, receipt):
                    return Finding(FileState.CURRENT, receipt)
            return self._outdated(file, info, earlier) or self._not_ours(file, earlier)
        receipt = receipt or records.load(records.receipt_location(stored.location), Receipt)
        if receipt and self._is_same_work(file, receipt.fingerprint):
            return self._state_by_receipt(work, stored, receipt)
        if outdated := self._outdated(file, info, earlier):
            return outdated
        if claim is None or not self._is_same_work(file, claim.files.get(file)):
            return self._not_ours(file, earlier)
        return self._state_by_content(work, stored)

    def _outdated(self, file: str, info: Info, earlier: Earlier) -> Finding | None:
        receipt = None if self._overwrite else earlier.unedited(file, info)
        return Finding(FileState.OUTDATED, receipt) if receipt else None

    def _not_ours(self, file: str, earlier: Earlier) -> Finding:
        return Finding(FileState.EDITED if earlier.wrote(file) else FileState.FOREIGN)

    def _is_unchanged(self, work: Task | Extra, info: Info, receipt: Receipt) -> bool:
        return receipt.has_version_of(info) and self._is_pinned(work)

    def _is_pinned(self, work: Task | Extra) -> bool:
        """Whether the same fingerprint is sure to mean the same data."""
        nodes: list[Node] = work.nodes if isinstance(work, Task) else [work.content]
        return not self._streamed and all(each.file().pin.version for each in safety.source_locations(nodes))

    def _state_by_receipt(self, task: Task, stored: File, receipt: Receipt) -> Finding:
        """A shard that this same work once wrote."""
        if not receipt.has_version_of(stored.pin):
            if receipt.copied:  # its checksum leaves those ranges out
                return self._state_by_content(task, stored)
            if not hashing.matches(stored, receipt):
                return Finding(FileState.EDITED if self._opens(stored) else FileState.REDO)
        if not self._is_pinned(task):
            return Finding(FileState.REDO)
        return Finding(FileState.CURRENT, replace(receipt, stored_version=stored.pin.version))

    def _state_by_content(self, task: Task, stored: File) -> Finding:
        """Either a run was killed before this shard's receipt, or somebody has put other weights here."""
        if self._overwrite or not self._opens(stored):
            return Finding(FileState.REDO)
        if self._streamed:
            return Finding(FileState.FOREIGN)
        expected = expected_receipt(
            task, self._spec.crcs.get(task.file, ()), self._folder, self._spec.settings
        )
        receipt = replace(expected, stored_version=stored.pin.version)
        if not hashing.matches(stored, receipt):
            return Finding(FileState.FOREIGN)
        return Finding(FileState.CURRENT, receipt, lacks_receipt=True)

    def _opens(self, stored: File) -> bool:
        """If it does not, then nobody's weights are lost with it."""
        try:
            registry.read(stored, None, self._spec.settings.limits)
        except FormatError:
            return False
        return True
