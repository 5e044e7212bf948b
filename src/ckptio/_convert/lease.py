"""Keeping two conversions to one destination apart.

The claim names the run that may write. No run can tell a killed one from a slow one, so a later run takes the
claim over and never waits. The earlier run finds that out around its next commit, and stops.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckptio._convert import records
from ckptio._convert.read_back import holds
from ckptio._convert.records import Claim, Receipt
from ckptio._convert.resume import FileState, refusal
from ckptio._model.errors import NotFoundError, PlanError, StorageError
from ckptio._storage.store import Conflict, Expected, Info, Location

Commit = Callable[[Expected | None], Info]

_MOST_COMMITS = 4


def _taken(folder: Location) -> PlanError:
    return PlanError(
        f"another conversion is writing to {folder.url}, or has just done so, and this one has stopped: "
        "run one at a time to a destination"
    )


@dataclass(frozen=True)
class Lease:
    """One run's right to write, as plain data that a worker can take along."""

    name: str
    """The claim's."""
    run: str
    replaces: frozenset[str] = frozenset()
    """The files of the output that were there when the run began."""
    guarded: Mapping[str, Receipt | None] = field(default_factory=dict)
    """In an update, what each file that is to be written or deleted held then, or None if it was absent."""

    def for_file(self, file: str) -> "Lease":
        """All that the writer of one shard needs."""
        guarded = {file: self.guarded[file]} if file in self.guarded else {}
        return Lease(self.name, self.run, self.replaces & {file}, guarded)

    def spare_edit(self, folder: Location, file: str, found: Info | None, new: Receipt | None = None) -> None:
        """Refuse to touch what somebody has put there since. A repeated step finds its own `new` bytes."""
        if found and file in self.guarded:
            old, stored = self.guarded[file], (folder / file).current(found)
            if not any(holds(stored, receipt) for receipt in (old, new) if receipt):
                state = FileState.EDITED if old else FileState.FOREIGN
                raise refusal(folder.url, {file: state}, by_first_release=False)

    def save(self, folder: Location, claim: Claim, seen: Info | None, *, fsync: bool) -> Info:
        """Write the claim in place of the version that was `seen`, unless another run got there first."""
        location = records.claim_location(folder, self.name)
        try:
            return records.save(location, claim, fsync=fsync, expected=Expected(seen))
        except Conflict:
            # Our own write is what conflicts, if its reply was lost and it was sent again.
            stored, version = records.load_pinned(location, Claim)
            if version is None or stored != claim:
                raise _taken(folder) from None
            return version
        except StorageError:
            # A run that takes over clears our temporary files.
            if not folder.store.remote and location.stat() != seen:
                raise _taken(folder) from None
            raise

    def revoke_others(self, folder: Location) -> bool:
        """Stop the runs that write another format to the whole folder. False if there never was one."""
        others = [
            each
            for each in records.claim_locations(folder)
            if each != records.claim_location(folder, self.name)
        ]
        rivals = False
        for location in others:
            claim, version = records.load_pinned(location, Claim)
            rivals |= bool(claim and claim.whole_folder)
            if claim and claim.whole_folder and claim.run and not claim.finished:
                try:
                    records.save(location, replace(claim, run=""), fsync=False, expected=Expected(version))
                except Conflict:
                    raise _taken(folder) from None
        return rivals

    def check(self, folder: Location) -> Info:
        """The claim's version, or an error if it is no longer ours."""
        claim, version = records.load_pinned(records.claim_location(folder, self.name), Claim)
        if claim is None or version is None or claim.run != self.run:
            raise _taken(folder)
        return version

    @contextmanager
    def naming_takeover(self, folder: Location) -> Iterator[None]:
        """A run that takes over clears our uploads and temporary files. That is the cause to name."""
        try:
            yield
        except StorageError as error:
            if isinstance(error, NotFoundError) or not folder.store.remote:
                self.check(folder)
            raise

    def commit(self, folder: Location, file: str, commit: Commit, new: Receipt | None = None) -> Info:
        """A file is replaced only in a version that was there while the claim was still ours."""
        exists = file in self.replaces
        for _ in range(_MOST_COMMITS):
            found = (folder / file).stat() if exists else None
            if exists:
                self.check(folder)
                self.spare_edit(folder, file, found, new)
            try:
                return commit(Expected(found))
            except Conflict:
                exists = True
        raise StorageError(f"cannot write {(folder / file).url}: another program keeps replacing it")

    def confirm(self, folder: Location, written: Mapping[str, Receipt], *, weights: bool) -> None:
        """After a commit. If the claim has gone, take back what could end up in the other run's model."""
        try:
            self.check(folder)
        except PlanError:
            claims = [claim for claim in records.claims_in(folder) if claim.run]
            for file, receipt in written.items():
                wanted = {claim.files[file] for claim in claims if file in claim.files}
                # The other run compares a new small file with its own, and may have chosen to keep ours.
                its_choice = wanted and not weights and file not in self.replaces
                location = folder / file
                if receipt.fingerprint not in wanted and not its_choice and location.stat() == receipt.info:
                    location.store.delete(location.path)
            raise
