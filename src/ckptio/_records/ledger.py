"""Reading and writing the records under a destination's `.ckptio/`. Nothing else touches that folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from ckptio._core.errors import AccessDeniedError, NotFoundError, SourceChangedError, UnsupportedError
from ckptio._core.workers import parallel_map
from ckptio._records.records import VERSION, Claim, Outcome, Receipt, Record, Switch
from ckptio._repo.filenames import STATE_FOLDER, SWITCH_SUFFIX
from ckptio._storage.store import Expected, FileVersion, Location, is_relative

R = TypeVar("R", bound=Record)
CLAIM_SUFFIX, OUTCOME_SUFFIX = ".run.json", ".outcome.json"


def _load(location: Location, kind: type[R]) -> tuple[R | None, FileVersion | None]:
    """The record with its file's version. It is None if absent or torn: its work is then done again."""
    for last in (False, False, True):
        file = location.current()
        try:
            file.limits.check("max_json_bytes", file.size, f"the size of {location.url}")
            text = file.read(0, file.size)
            break
        except NotFoundError:
            return None, None
        except SourceChangedError:  # another run has just replaced it
            if last:
                raise
    try:
        if (version := msgspec.json.decode(text, type=Record).version) > VERSION:
            raise UnsupportedError(
                f"{location.url} has version {version}, from a newer ckptio: upgrade this one"
            )
        return msgspec.json.decode(text, type=kind), file.pin
    except (ValueError, RecursionError):
        return None, file.pin


def _record_path(file: str, suffix: str) -> str:
    folder, slash, name = file.rpartition("/")
    return f"{folder}{slash}{STATE_FOLDER}/{name}{suffix}"


def receipt_path(file: str) -> str:
    return _record_path(file, ".receipt.json")


@dataclass(frozen=True)
class Ledger:
    """The records of the conversions to one folder. Files go by their paths from it, and claims by name."""

    folder: Location

    def claim_location(self, name: str) -> Location:
        return self.folder / STATE_FOLDER / f"{name}{CLAIM_SUFFIX}"

    def claim(self, name: str) -> tuple[Claim | None, FileVersion | None]:
        """The claim, with the version of its file."""
        return _load(self.claim_location(name), Claim)

    def _names(self, suffix: str) -> list[str]:
        listing = (self.folder / STATE_FOLDER).list()
        files = sorted(listing.files) if listing else []
        return [name.removesuffix(suffix) for name in files if name.endswith(suffix)]

    def claim_names(self) -> list[str]:
        return self._names(CLAIM_SUFFIX)

    def claims(self) -> list[Claim]:
        return [claim for name in self.claim_names() if (claim := self.claim(name)[0])]

    def save_claim(
        self, name: str, claim: Claim, seen: FileVersion | None, *, fsync: bool = False
    ) -> FileVersion:
        """Replace the version that was `seen`, or raise `Conflict`."""
        return self.claim_location(name).put(msgspec.json.encode(claim), fsync=fsync, expected=Expected(seen))

    def _switch_location(self, name: str) -> Location:
        return self.folder / STATE_FOLDER / f"{name}{SWITCH_SUFFIX}"

    def switches(self, name: str | None = None) -> dict[str, Switch]:
        """The switches that have not ended, by their claims' names: all of them, or the named one."""
        names = [name] if name else self._names(SWITCH_SUFFIX)
        return {each: found for each in names if (found := _load(self._switch_location(each), Switch)[0])}

    def save_switch(self, name: str, switch: Switch, *, fsync: bool) -> None:
        self._switch_location(name).put(msgspec.json.encode(switch), fsync=fsync)

    def end_switch(self, name: str) -> None:
        location = self._switch_location(name)
        try:
            location.store.delete(location.path)
        except AccessDeniedError:  # Replacing one file takes no right to delete.
            location.put(b"{}", fsync=False)

    def trial_location(self, file: str) -> Location:
        """Where a new file can be read back, in a store whose staged data cannot be."""
        return self.folder / _record_path(file, ".trial")

    def clear_trials(self, files: Iterable[str]) -> None:
        if not self.folder.store.stages_in_files:
            paths = [self.trial_location(file).path for file in files if is_relative(file)]
            self.folder.store.clear_partial(paths)
            parallel_map(self.folder.store.delete, paths)

    def receipt(self, file: str) -> Receipt | None:
        return _load(self.folder / receipt_path(file), Receipt)[0]

    def save_receipt(self, file: str, receipt: Receipt, expected: Expected | None = None) -> FileVersion:
        location = self.folder / receipt_path(file)
        return location.put(msgspec.json.encode(receipt), fsync=False, expected=expected)

    def forget(self, file: str) -> None:
        self.folder.store.delete((self.folder / receipt_path(file)).path)

    def delete(self, file: str) -> None:
        """Delete the file, and then its receipt."""
        self.folder.store.delete((self.folder / file).path)
        self.forget(file)

    def clear_partial(self, files: Iterable[str], claim: str | None = None) -> None:
        """Remove what killed writers left of these files, of their receipts and of the named claim."""
        names = sorted(filter(is_relative, set(files)))
        records = [self.folder / receipt_path(name) for name in names]
        records += [self.claim_location(claim), self._switch_location(claim)] if claim else []
        paths = [(self.folder / name).path for name in names]
        self.folder.store.clear_partial(paths, [each.path for each in records])

    def outcome_location(self, file: str | None) -> Location:
        """For the output `file`, or the whole folder. It must be found without a plan."""
        return self.folder / STATE_FOLDER / f"{file or 'job'}{OUTCOME_SUFFIX}"

    def outcome(self, file: str | None) -> Outcome | None:
        return _load(self.outcome_location(file), Outcome)[0]

    def save_outcome(self, file: str | None, outcome: Outcome) -> None:
        self.outcome_location(file).put(msgspec.json.encode(outcome), fsync=False)
