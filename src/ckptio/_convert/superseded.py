"""The small files of a repo that is overwritten. Loaders would mix its tokenizer with the new one."""

from collections.abc import Collection, Container, Iterable
from contextlib import suppress

from ckptio._convert import hashing, records
from ckptio._convert.records import Claim, Receipt
from ckptio._model.errors import NotFoundError, StorageError, quote_list
from ckptio._repo import filenames
from ckptio._repo.sidecars import USUAL_NAMES
from ckptio._storage.store import Location, is_relative
from ckptio._storage.workers import parallel_map


def unedited_files(folder: Location, claim: Claim | None, planned: Container[str]) -> dict[str, Receipt]:
    """Those that an earlier run wrote, that nobody has edited since, and that this run will not replace."""
    earlier = claim.superseded | claim.receipts if claim else {}
    files = [
        file
        for file in earlier
        if file not in planned and is_relative(file) and not filenames.parse(file.rpartition("/")[2])
    ]

    def is_unedited(file: str) -> bool:
        with suppress(NotFoundError):
            return hashing.matches((folder / file).current(), earlier[file])
        return False

    return {file: earlier[file] for file, same in zip(files, parallel_map(is_unedited, files, 8)) if same}


def were_carried_here(folder: Location, files: Collection[str]) -> bool:
    """Whether these are only copies, which converting the repo one folder up carried over."""
    with suppress(StorageError):
        for claim in records.claims_in(folder.parent):
            receipts = {file: claim.receipts.get(f"{folder.name}/{file}") for file in files}
            # A shard has a receipt of its own, and a carried file has none.
            if all(
                receipt
                and not records.receipt_location(folder / file).stat()
                and hashing.matches((folder / file).current(), receipt)
                for file, receipt in receipts.items()
            ):
                return True
    return False


def warnings_about(kept: Iterable[str]) -> list[str]:
    """For those that are not ours to delete."""
    loaded = sorted(set(kept).intersection(USUAL_NAMES) - {"README.md", "LICENSE"})
    return (
        [f"kept {quote_list(loaded)}, which the source lacks: delete any that are the old model's"]
        if loaded
        else []
    )
