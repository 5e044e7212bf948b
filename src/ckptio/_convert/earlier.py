"""What earlier runs wrote at a destination, and which of it nobody has edited since."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ckptio._core.errors import NotFoundError, StorageError
from ckptio._records import checksums
from ckptio._records.ledger import Ledger
from ckptio._records.records import Claim, Receipt, Switch
from ckptio._repo.filenames import is_weights
from ckptio._storage.store import File, Location, is_relative


class Earlier:
    """The receipts in some `claims`. `own` is the claim of the output that is to be written."""

    def __init__(
        self,
        ledger: Ledger,
        own: Claim | None,
        claims: Iterable[Claim],
        switches: Iterable[Switch],
        is_streamed: bool,
    ) -> None:
        self._ledger, self._own, self.is_streamed = ledger, own, is_streamed
        self._receipts: dict[str, list[Receipt]] = {}
        self._unfinished: set[str] = set()
        self._written: set[str] = set()
        for claim in claims:
            for file, receipt in (*claim.receipts.items(), *claim.superseded.items(), *claim.pending.items()):
                self._receipts.setdefault(file, []).append(receipt)
            self._written.update(claim.receipts, claim.superseded)
            self._unfinished.update(() if claim.finished else filter(is_weights, claim.files))
        for file, change in (each for switch in switches for each in switch.changes.items()):
            self._receipts.setdefault(file, []).append(change.receipt)

    @property
    def files(self) -> list[str]:
        return sorted(filter(is_relative, {*self._receipts, *self._unfinished}))

    def claimed(self, file: str) -> str | None:
        """The fingerprint of what the last run to this output meant to write there."""
        return self._own.files.get(file) if self._own else None

    def wrote(self, file: str, receipts: Sequence[Receipt]) -> bool:
        return file in self._written or any(each.stored_version for each in receipts)

    def receipts(self, file: str, *, is_shard: bool) -> list[Receipt]:
        """The file's receipts, the latest first. A shard's own is newer than an unfinished claim."""
        known = self._receipts.get(file, [])
        own = self._ledger.receipt(file) if file in self._unfinished or (is_shard and not known) else None
        return [own, *known] if own else known

    @staticmethod
    def unedited(stored: File, receipts: Sequence[Receipt]) -> Receipt | None:
        """The receipt that the file still matches, with the file's present version."""
        with suppress(NotFoundError):
            for receipt in receipts:
                if receipt.has_version_of(stored.pin):
                    return receipt
            # A checksum leaves out what the store copied, so it would not show an edit there.
            for receipt in {each.xxh3: each for each in reversed(receipts) if not each.copied}.values():
                if checksums.matches(stored, receipt):
                    return replace(receipt, stored_version=stored.pin.version)
        return None


def in_other_outputs(folder: Location, files: Collection[str]) -> set[str]:
    """The files that lie in a folder which has since become a finished output of its own."""
    below = {file: {file[:at] for at, char in enumerate(file) if char == "/"} for file in files}
    outputs = {
        path
        for path in set[str]().union(*below.values())
        if any(claim.finished and claim.whole_folder for claim in Ledger(folder / path).claims())
    }
    return {file for file in files if below[file] & outputs}


def were_carried_here(folder: Location, files: Collection[str]) -> bool:
    """Whether these are only copies, which converting the repo one folder up carried over."""
    with suppress(StorageError):
        for claim in Ledger(folder.parent).claims():
            known = claim.superseded | claim.receipts
            receipts = {file: known.get(f"{folder.name}/{file}") for file in files}
            # A shard has a receipt of its own, and a carried file has none.
            if all(
                receipt
                and not Ledger(folder).receipt(file)
                and checksums.matches((folder / file).current(), receipt)
                for file, receipt in receipts.items()
            ):
                return True
    return False
