"""What earlier runs wrote at a destination, and which of it nobody has edited since."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from ckptio._convert import hashing, records
from ckptio._convert.records import Claim, Receipt
from ckptio._model.errors import NotFoundError, StorageError, quote_list
from ckptio._repo import filenames, sidecars
from ckptio._storage.store import Info, Location, is_relative


def is_weights(file: str) -> bool:
    return filenames.parse(file.rpartition("/")[2]) is not None


class Earlier:
    def __init__(self, folder: Location, claims: Iterable[Claim]) -> None:
        self._folder = folder
        self._receipts: dict[str, list[Receipt]] = {}
        self._unfinished: set[str] = set()
        self._written: set[str] = set()
        for claim in claims:
            for file, receipt in (*claim.receipts.items(), *claim.superseded.items(), *claim.pending.items()):
                self._receipts.setdefault(file, []).append(receipt)
            self._written.update(claim.receipts, claim.superseded)
            self._unfinished.update(() if claim.finished else filter(is_weights, claim.files))

    @property
    def files(self) -> list[str]:
        return sorted(filter(is_relative, {*self._receipts, *self._unfinished}))

    def wrote(self, file: str) -> bool:
        return file in self._written

    def last_receipt(self, file: str) -> Receipt | None:
        return next(iter(self._receipts.get(file, ())), None)

    def unedited(self, file: str, info: Info | None) -> Receipt | None:
        """The receipt that the file still matches. `info` is what a listing said of it, if there was one."""
        location, receipts = self._folder / file, self._receipts.get(file, [])
        if file in self._unfinished and (own := records.load(records.receipt_location(location), Receipt)):
            receipts = [own, *receipts]
        stored = location.current(info)
        with suppress(NotFoundError):
            for receipt in receipts:
                if receipt.has_version_of(stored.pin):
                    return receipt
            # A checksum leaves out what the store copied, so it would not show an edit there.
            for receipt in {each.xxh3: each for each in receipts if not each.copied}.values():
                if hashing.matches(stored, receipt):
                    return receipt
        return None


def is_still_in_source(file: str, left_out: Mapping[str, str]) -> bool:
    """Whether the file is missing from the plan only since another job has it, or it could not be read."""
    parts = file.split("/")
    paths = [file, *("/".join(parts[:depth]) + "/" for depth in range(1, len(parts)))]
    return any(left_out.get(path) in (sidecars.OTHER_JOB, sidecars.UNREADABLE) for path in paths)


def in_other_outputs(folder: Location, files: Collection[str]) -> set[str]:
    """Those that lie in a folder which has since become a finished output of its own."""
    below = {file: {file[:at] for at, char in enumerate(file) if char == "/"} for file in files}
    outputs = {
        path
        for path in set[str]().union(*below.values())
        if any(claim.finished and claim.whole_folder for claim in records.claims_in(folder / path))
    }
    return {file for file in files if below[file] & outputs}


def were_carried_here(folder: Location, files: Collection[str]) -> bool:
    """Whether these are only copies, which converting the repo one folder up carried over."""
    with suppress(StorageError):
        for claim in records.claims_in(folder.parent):
            known = claim.superseded | claim.receipts
            receipts = {file: known.get(f"{folder.name}/{file}") for file in files}
            # A shard has a receipt of its own, and a carried file has none.
            if all(
                receipt
                and not records.receipt_location(folder / file).stat()
                and hashing.matches((folder / file).current(), receipt)
                for file, receipt in receipts.items()
            ):
                return True
    return False


def loaded_among(kept: Iterable[str]) -> list[str]:
    """Loaders would mix an old repo's tokenizer with the new one."""
    return sorted(set(kept).intersection(sidecars.USUAL_NAMES) - {"README.md", "LICENSE"})


def warnings_about(ours: list[str], others: list[str]) -> list[str]:
    """Both are files that stay although the source lacks them."""
    notes = {
        "which the source no longer has: --update (update=True) deletes such files": ours,
        "which the source lacks: delete any that are the old model's": others,
    }
    return [f"kept {quote_list(files)}, {text}" for text, files in notes.items() if files]
