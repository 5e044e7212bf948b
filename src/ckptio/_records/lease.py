"""Keeping two conversions to one destination apart.

The claim names the run that may write. No run can tell a killed one from a slow one, so a later run takes the
claim over and never waits. The earlier run finds that out around its next commit, and stops.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ckptio._core.errors import NotFoundError, PlanError, StorageError, quote_list
from ckptio._records.checksums import holds
from ckptio._records.ledger import Ledger, receipt_path
from ckptio._records.records import Claim, Receipt
from ckptio._storage.store import Conflict, Expected, FileVersion

Commit = Callable[[Expected | None], FileVersion]
_MOST_COMMITS = 4


class Refusal(PlanError):
    """Going on would cost files at the destination that this run has no leave to replace."""


def refuse_to_replace(dest: str, files: list[str], *, were_ours: bool) -> Refusal:
    problem = "has changed since ckptio wrote it" if were_ours else "already holds other weights or files"
    return Refusal(
        f"{dest} {problem} ({quote_list(files)}): choose another destination, or replace them with "
        "--overwrite (overwrite=True)"
    )


@dataclass(frozen=True)
class Lease:
    """One run's right to write."""

    ledger: Ledger
    name: str
    """The claim's."""
    run: str
    replaces: frozenset[str] = frozenset()
    """The files of the output that were there when the run began."""
    expected_contents: Mapping[str, Receipt | None] = field(default_factory=dict)
    """Each file's receipt as an update began, or None if it was absent, so that a later edit is not lost."""

    def for_file(self, file: str) -> "Lease":
        """All that the writer of one shard needs."""
        expected = {file: self.expected_contents[file]} if file in self.expected_contents else {}
        return Lease(self.ledger, self.name, self.run, self.replaces & {file}, expected)

    def _taken(self) -> PlanError:
        return PlanError(
            f"another conversion is writing to {self.ledger.folder.url}, or has just done so, and this "
            "one has stopped: run one at a time to a destination"
        )

    def check_unmodified(self, file: str, found: FileVersion | None, new: Receipt | None = None) -> None:
        """Raise if the file has changed since this run inspected it, unless to its own `new` bytes."""
        if found and file in self.expected_contents:
            old, stored = self.expected_contents[file], (self.ledger.folder / file).current(found)
            if not any(holds(stored, receipt) for receipt in (old, new) if receipt):
                raise refuse_to_replace(self.ledger.folder.url, [file], were_ours=old is not None)

    def save(self, claim: Claim, seen: FileVersion | None, *, fsync: bool = False) -> FileVersion:
        """Write the claim in place of the version that was `seen`, unless another run got there first."""
        try:
            return self.ledger.save_claim(self.name, claim, seen, fsync=fsync)
        except Conflict:
            # Our own write is what conflicts, if its reply was lost and it was sent again.
            stored, version = self.ledger.claim(self.name)
            if version is None or stored != claim:
                raise self._taken() from None
            return version
        except StorageError:
            # A run that takes over clears our temporary files.
            if not self.ledger.folder.store.remote and self.ledger.claim_location(self.name).stat() != seen:
                raise self._taken() from None
            raise

    def give_back(self, claim: Claim | None) -> None:
        """Put back the claim that this run found, or raise if another run has taken over."""
        version = self.check()
        if claim:
            self.save(claim, version)
        else:
            self.ledger.folder.store.delete(self.ledger.claim_location(self.name).path)

    def revoke_others(self) -> bool:
        """Stop the runs that write another format to the whole folder. False if there never was one."""
        rivals = False
        for name in set(self.ledger.claim_names()) - {self.name}:
            claim, version = self.ledger.claim(name)
            rivals |= bool(claim and claim.whole_folder)
            if claim and claim.whole_folder and claim.run and not claim.finished:
                try:
                    self.ledger.save_claim(name, replace(claim, run=""), version)
                except Conflict:
                    raise self._taken() from None
        return rivals

    def check(self) -> FileVersion:
        """The claim's version, or an error if it is no longer ours."""
        claim, version = self.ledger.claim(self.name)
        if claim is None or version is None or claim.run != self.run:
            raise self._taken()
        return version

    @contextmanager
    def naming_takeover(self) -> Iterator[None]:
        """Blame a failed write on the run that took over, if one has: that clears our unfinished files."""
        try:
            yield
        except StorageError as error:
            if isinstance(error, NotFoundError) or not self.ledger.folder.store.remote:
                self.check()
            raise

    def commit(self, file: str, commit: Commit, new: Receipt | None = None) -> FileVersion:
        """Commit a file. It replaces only a version that was there while the claim was still ours."""
        location, exists = self.ledger.folder / file, file in self.replaces
        for _ in range(_MOST_COMMITS):
            found = location.stat() if exists else None
            if exists:
                self.check()
                self.check_unmodified(file, found, new)
            try:
                return commit(Expected(found))
            except Conflict:
                exists = True
        raise StorageError(f"cannot write {location.url}: another program keeps replacing it")

    def save_receipt(self, file: str, receipt: Receipt) -> None:
        self.commit(receipt_path(file), partial(self.ledger.save_receipt, file, receipt))

    def take_back(self, shards: Iterable[str]) -> None:
        """If another run has taken over, delete those of our new shards that it does not want.

        An upload that was cancelled may have arrived all the same.
        """
        claim, _ = self.ledger.claim(self.name)
        if claim is None or claim.run != self.run:
            wanted = {file for each in self.ledger.claims() if each.run for file in each.files}
            for file in set(shards) - wanted - self.replaces:
                self.ledger.delete(file)

    def confirm(self, written: Mapping[str, Receipt], *, weights: bool) -> None:
        """Check the claim after a commit. If it has gone, take back what could spoil the other model."""
        try:
            self.check()
        except PlanError:
            claims = [claim for claim in self.ledger.claims() if claim.run]
            for file, receipt in written.items():
                wanted = {claim.files[file] for claim in claims if file in claim.files}
                # The other run compares a new small file with its own, and may have chosen to keep ours.
                its_choice = wanted and not weights and file not in self.replaces
                location = self.ledger.folder / file
                if receipt.fingerprint not in wanted and not its_choice and location.stat() == receipt.info:
                    location.store.delete(location.path)
            raise
