"""Reading a file back, as `bulk --verify` does as soon as it is written, and so before its index appears."""

from contextlib import suppress

from ckptio._convert import records
from ckptio._convert.records import Receipt
from ckptio._convert.verify import Verification, check_receipt
from ckptio._model.errors import StorageError
from ckptio._storage.store import File, Location


def holds(file: File, receipt: Receipt) -> bool:
    if receipt.has_version_of(file.pin):
        return True
    check_receipt(file, receipt, True, result := Verification(file.url))
    return not (result.problems or result.unchecked)


def read_back(location: Location, receipt: Receipt, memory: int) -> None:
    """A wrong file is deleted, since a later run would go by its version and take it for done."""
    result = Verification(location.url)
    check_receipt(location.current(receipt.info), receipt, True, result, memory)
    if result.problems:
        remedy = "Delete it, and run the command again"
        with suppress(StorageError):
            location.store.delete(location.path)
            location.store.delete(records.receipt_location(location).path)
            remedy = "It has been deleted: run the command again"
        raise StorageError(f"{location.url} does not read back as it was written. {remedy}")
    if result.unchecked:
        raise StorageError(f"cannot verify {location.url}: {result.unchecked[0]}")
