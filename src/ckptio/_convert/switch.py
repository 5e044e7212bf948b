"""The switch: putting an update's staged files in the place of the old ones.

It is recorded before it begins, and each of its steps is safe to repeat, so any later run can finish it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from ckptio._convert.target import target_of
from ckptio._core.errors import Error, NotFoundError, StorageError
from ckptio._core.log import log
from ckptio._core.options import Options
from ckptio._core.workers import CONNECTIONS, parallel_map
from ckptio._records.checksums import holds
from ckptio._records.lease import Lease
from ckptio._records.ledger import Ledger
from ckptio._records.records import Claim, Receipt, Switch
from ckptio._records.spec import Spec
from ckptio._repo import filenames
from ckptio._storage.store import Conflict, Expected, FileVersion
from ckptio._storage.urls import Url

R = TypeVar("R")


class _DataGone(StorageError):
    """The staged data of a file is gone, or somebody has written another file in its place."""


def _is_entry(name: str) -> bool:
    parsed = filenames.parse(name)
    return name in filenames.ENTRY_NAMES or (parsed is not None and parsed.role == "index")


def to_withdraw(spec: Spec, written: Collection[str], deleted: Collection[str]) -> list[str]:
    """The files that must be away while these others change, so that no loader takes a mixture.

    A config goes too, since a loader that globs does not miss the index.
    """
    if len(written) + len(deleted) < 2:
        return []
    folders = {"", *(file.rpartition("/")[0] for file in (*written, *deleted))}
    paths = ((file, *file.rpartition("/")[::2]) for file in (*spec.files, *deleted))
    is_entry = _is_entry if spec.tasks else filenames.is_config  # A tokenizer's loader starts from its own.
    entries = [file for file, folder, name in paths if folder in folders and is_entry(name)]
    if not any(file in spec.files for file in entries):
        entries += [task.file for task in spec.tasks if task.file in written][:1]
    first = [name for name in filenames.ENTRY_NAMES if name in entries]
    return list(dict.fromkeys([*first, *entries]))


def _each(ledger: Ledger, function: Callable[[str], R], files: Iterable[str]) -> list[R]:
    return parallel_map(function, files, CONNECTIONS if ledger.folder.store.remote else 1)


def versions(ledger: Ledger, files: Iterable[str]) -> dict[str, FileVersion]:
    """Those of the files that are there now."""
    names = list(dict.fromkeys(files))
    found = _each(ledger, lambda file: (ledger.folder / file).stat(), names)
    return {file: info for file, info in zip(names, found) if info}


def _commit(ledger: Ledger, switch: Switch, file: str, fsync: bool) -> Receipt:
    location, change = ledger.folder / file, switch.changes[file]
    expected = Expected(None if file in switch.withdrawn else switch.before.get(file))
    try:
        if change.staged:
            info = location.store.resume(location.path, change.staged, fsync=fsync).commit(expected)
        else:
            info = location.put(change.content, fsync=fsync, expected=expected)
    except (Conflict, NotFoundError):
        found = location.stat()
        if found is None or not holds(location.current(found), change.receipt):
            cause = "its new data is gone" if found == expected.info else "another program has written it"
            raise _DataGone(f"cannot replace {location.url}, as {cause}: run the command again") from None
        info = found
    return replace(change.receipt, stored_version=info.version)


def _perform(lease: Lease, switch: Switch, commit: Callable[[str], Receipt], gone: Collection[str]) -> Claim:
    """Take every step, and give the finished claim. `gone` has the old files that have already left."""
    ledger, receipts = lease.ledger, dict[str, Receipt]()
    first, others = switch.withdrawn[:1], switch.withdrawn[1:]

    def withdraw(file: str) -> None:
        ledger.folder.store.delete((ledger.folder / file).path)

    def put(file: str) -> None:
        receipts[file] = commit(file)

    for delete, files in ((withdraw, first), (withdraw, others), (ledger.delete, switch.deleted)):
        _each(ledger, delete, [file for file in files if file in switch.before and file not in gone])
    try:
        for files in ([file for file in switch.changes if file not in switch.withdrawn], others, first):
            _each(ledger, put, [file for file in files if file in switch.changes])
    finally:
        # Where the rest is lost, only these show that a shard which the store copied is ours.
        lease.check()
        shards = [file for file in receipts if switch.changes[file].is_shard]
        _each(ledger, lambda file: ledger.save_receipt(file, receipts[file]), shards)
    known = switch.claim.receipts | receipts
    return replace(switch.claim, receipts={file: known[file] for file in switch.claim.files})


def carry_out(
    lease: Lease, switch: Switch, rewrite: Callable[[str], Receipt] | None, *, fsync: bool
) -> tuple[Claim, FileVersion]:
    """Switch, and save the finished claim. `rewrite` writes a file whose staged data will not commit."""
    ledger = lease.ledger

    def commit(file: str) -> Receipt:
        change = switch.changes[file]
        try:
            return _commit(ledger, switch, file, fsync)
        except StorageError as error:
            # Some stores refuse parts of unequal size, as copies give, and say so only now.
            if rewrite is None or not (isinstance(error, _DataGone) or change.receipt.copied):
                raise
            lease.check()
            ledger.clear_partial([file])
            return rewrite(file)

    ledger.save_switch(lease.name, switch, fsync=fsync)
    version = lease.check()
    claim = _perform(lease, switch, commit, ())
    version = lease.save(claim, version)
    ledger.end_switch(lease.name)
    return claim, version


def _gone(switch: Switch, now: dict[str, FileVersion]) -> Collection[str]:
    """The old files that have left. One that came back with the same bytes may have its old ETag."""
    changed = {file for file in (*now, *switch.before) if now.get(file) != switch.before.get(file)}
    others = {*switch.changes, *switch.deleted}.difference(switch.withdrawn)
    are_back = all(file in now for file in switch.withdrawn if file in switch.changes)
    is_complete = are_back and (others <= changed or changed.issuperset(switch.withdrawn[:1]))
    return changed.union(set(switch.withdrawn) & switch.changes.keys() if is_complete else ())


def finish_switches(ledger: Ledger, switches: dict[str, Switch]) -> None:
    """Finish what stopped runs began. A switch that has lost its data stays, for a conversion to replace."""
    for name, switch in switches.items():
        claim, version = ledger.claim(name)
        if claim is None or (claim.run != switch.claim.run and not claim.finished):
            continue  # A later run has taken the destination over.
        now = versions(ledger, (*switch.changes, *switch.deleted))
        # One that has changed nothing yet leaves the old model whole, whatever became of its data.
        if not claim.finished and now != switch.before:
            log.info("finishing the update of %s, which an earlier run began", ledger.folder.url)
            lease = Lease(ledger, name, claim.run)
            try:
                commit = partial(_commit, ledger, switch, fsync=True)
                lease.save(_perform(lease, switch, commit, _gone(switch, now)), version)
            except _DataGone as error:
                log.info("%s", error)
                continue
            ledger.clear_partial(switch.changes, name)
        ledger.end_switch(name)


def finish_if_able(ledger: Ledger, name: str | None, options: Options) -> None:
    """Finish the switches for a run that has failed before it could look at them. None names them all."""
    with suppress(Error):
        if not options.dry_run:
            finish_switches(ledger, ledger.switches(name))


@contextmanager
def finishing_switches(dest: Url, options: Options) -> Iterator[None]:
    """If planning fails, still finish a switch at the destination, which needs no source."""
    try:
        yield
    except Error:
        with suppress(Error):
            target = target_of(dest, options)
            finish_if_able(Ledger(target.folder), target.location.name if target.is_file else None, options)
        raise
