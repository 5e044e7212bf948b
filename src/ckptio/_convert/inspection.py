"""Step 2, inspect: the state of each file at the destination. Nothing here writes."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from ckptio._convert import safety, shard
from ckptio._convert.compare import receipt_if_held
from ckptio._convert.earlier import Earlier, in_other_outputs, were_carried_here
from ckptio._convert.planner import Planned
from ckptio._convert.safety import is_within
from ckptio._core.errors import FormatError
from ckptio._core.limits import DEFAULT_LIMITS, Limits
from ckptio._core.workers import parallel_map
from ckptio._formats import registry
from ckptio._ops.user_function import is_repeatable
from ckptio._records import checksums, plan_json
from ckptio._records.records import Claim, Receipt, Stamp, Switch
from ckptio._records.spec import Extra, Spec, Task
from ckptio._repo import filenames
from ckptio._storage.store import File, FileVersion, Listing, Location

T = TypeVar("T")
R = TypeVar("R")
_SMALL_FILE_THREADS = 8
_STILL_IN_SOURCE = ("left-out-other-job", "left-out-unreadable")


class FileState(Enum):
    # A file that has the name of one of the output's.
    CURRENT = auto()
    """It is what this conversion writes."""
    REDO = auto()
    """One of our shards that no longer opens, or whose source or function has no version to vouch for it."""
    OUTDATED = auto()
    """We wrote other bytes there, and nobody has edited them."""
    EDITED = auto()
    FOREIGN = auto()
    # Any other file. The first three are somebody else's, and the rest ours and unedited.
    STALE = auto()
    """An old shard, index or model that a loader could take for the new one."""
    UNRELATED = auto()
    """Other weights, such as an adapter."""
    BESIDE = auto()
    """Such weights beside an earlier version of this output."""
    OBSOLETE = auto()
    """Like STALE."""
    FORMER = auto()
    """Like UNRELATED: what the same source gave before it changed its kind."""
    SUPERSEDED = auto()
    """A small file that the source no longer has."""
    SPARE = auto()
    """Weights that the source no longer has, or a small file that bare new weights may still need."""
    WAITING = auto()
    """The source still has it, but another job converts it, or it could not be read."""


class Finding(NamedTuple):
    state: FileState
    receipt: Receipt | None = None
    """That of a file which is ours and unedited."""
    is_recorded: bool = True
    """False if the file turned out to be current by its bytes, and no stored receipt says so yet."""


class Inspection(NamedTuple):
    stamps: dict[str, Stamp]
    """Of each file of the output."""
    present: dict[str, FileVersion]
    """All the files in the folders that the output has files in."""
    findings: dict[str, Finding]
    claim: Claim | None
    claim_version: FileVersion | None
    has_records: bool
    """Whether a run may have been there."""
    is_handed_over: bool
    """Whether all that is in the way was carried here by the conversion of the folder above."""
    standing: list[Claim]
    """The claims of the whole outputs that this one would replace."""
    switches: dict[str, Switch]
    broken: list[str]
    """The source's JSON files that do not parse, and that would replace others."""

    @property
    def receipts(self) -> dict[str, Receipt]:
        """Of the files that are ours and unedited."""
        return {file: each.receipt for file, each in self.findings.items() if each.receipt}

    @property
    def resumes(self) -> bool:
        """Whether the claim is for this very output."""
        return _resumes(self.claim, self.stamps, self.findings)


def _resumes(claim: Claim | None, stamps: Mapping[str, Stamp], findings: Mapping[str, Finding]) -> bool:
    current = {file for file, found in findings.items() if found.state is FileState.CURRENT}
    return (
        claim is not None
        and claim.files.keys() == stamps.keys()
        and all(file in current or claim.files[file] == stamp.fingerprint for file, stamp in stamps.items())
    )


def map_files(planned: Planned, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Apply a function that waits for small reads or writes, in parallel unless all of them are local."""
    remote = planned.ledger.folder.store.remote or not (planned.spec.source or "/").startswith("/")
    return parallel_map(function, items, _SMALL_FILE_THREADS if remote else 1)


def _list_files(planned: Planned) -> tuple[dict[str, FileVersion], bool]:
    spec, top = planned.spec, planned.ledger.folder
    if spec.is_file:  # one file, perhaps among millions that are not worth listing
        info = (top / spec.tasks[0].file).stat()
        return {spec.tasks[0].file: info} if info else {}, True
    listings = map_files(planned, lambda name: (top / name).list() or Listing(), spec.folders)
    present = {
        f"{folder}/{name}".removeprefix("/"): info
        for folder, listing in zip(spec.folders, listings)
        for name, info in listing.files.items()
    }
    return present, filenames.STATE_FOLDER in listings[0].folders


def _in_the_way(spec: Spec, present: Iterable[str]) -> Iterator[tuple[str, FileState]]:
    """The weights that are no part of the output, and whether a loader would mistake them for it."""
    families = {(family.folder, family.variant): family for family in spec.families}
    firsts = {family.folder: family for family in reversed(spec.families)}
    for path in sorted(set(present).difference(spec.files)):
        folder, _, name = path.rpartition("/")
        parsed = filenames.weights_among([name]).get(name)
        family = families.get((folder, parsed.variant if parsed else "")) or firsts.get(folder)
        if family is None or (family.beside_source and not family.includes(name)):
            continue
        if family.includes(name) or path == filenames.PIPELINE_INDEX:
            yield path, FileState.STALE
        elif parsed and not parsed.may_be_data:
            same_role = (parsed.stem == filenames.ADAPTER_STEM) == (family.stem == filenames.ADAPTER_STEM)
            is_rival = parsed.is_conventional and same_role and parsed.variant in ("", family.variant)
            yield path, FileState.STALE if is_rival else FileState.UNRELATED


def _claims_that_count(
    planned: Planned, claim: Claim | None, present: Collection[str], stale: set[str]
) -> list[Claim]:
    """This output's claim, and those of the earlier runs under other names whose files it may replace."""
    spec, weights = planned.spec, set(filter(filenames.is_weights, present))
    # Where both the old kind of model and the new one are there, somebody has chosen to have both.
    is_new = spec.has_whole_folder and spec.source and weights.isdisjoint(claim.files if claim else ())
    former = weights.difference(spec.files) if is_new else set()

    def counts(other: Claim) -> bool:
        is_own = other.whole_folder and other.source == plan_json.hash_of_url(spec.source or "")
        return other != claim and not other.files.keys().isdisjoint(stale | former if is_own else stale)

    return [*filter(None, [claim]), *filter(counts, planned.ledger.claims() if stale or former else [])]


def _opens(stored: File) -> bool:
    with suppress(FormatError):
        return bool(registry.read(stored, None, stored.limits))
    return False


def _examine(planned: Planned, work: Task | Extra, stamp: Stamp, stored: File, earlier: Earlier) -> Finding:
    """The state of a file that has an output's name. Where its records cannot tell, its bytes do."""
    is_shard, file = isinstance(work, Task), work.file
    is_streamed = earlier.is_streamed and is_shard
    receipts = earlier.receipts(file, is_shard=is_shard)
    unedited = earlier.unedited(stored, receipts)
    if unedited and unedited.is_of(stamp):
        has_versions = all(each.file().pin.version for each in safety.source_locations(work.nodes))
        if has_versions and is_repeatable(work.nodes) and not is_streamed:
            return Finding(FileState.CURRENT, unedited)
        if is_shard:
            return Finding(FileState.REDO)
    was_this_work = stamp.fingerprint in (earlier.claimed(file), *(each.fingerprint for each in receipts))
    if is_shard and not unedited and was_this_work and not _opens(stored):
        return Finding(FileState.REDO)
    # A correction or another layout may give the same bytes. A run may also be killed before its receipt.
    was_claimed = earlier.claimed(file) or was_this_work
    may_be_same = unedited.sources in ("", stamp.sources) if unedited else was_claimed
    is_comparable = not is_streamed and (may_be_same or not is_shard)
    if is_comparable and (receipt := receipt_if_held(planned, work, stamp, stored, unedited)):
        is_recorded = bool(unedited and unedited.is_of(stamp))
        was_there = unedited.was_there if unedited else not (was_claimed or planned.options.overwrite)
        receipt = replace(receipt, stored_version=stored.pin.version, was_there=was_there)
        return Finding(FileState.CURRENT, receipt, is_recorded)
    if unedited and not is_streamed:
        return Finding(FileState.FOREIGN) if unedited.was_there else Finding(FileState.OUTDATED, unedited)
    was_ours = earlier.wrote(file, receipts) and not is_streamed
    return Finding(FileState.EDITED if was_ours else FileState.FOREIGN)


def _lacking(
    planned: Planned, earlier: Earlier, present: Mapping[str, FileVersion], states: Mapping[str, FileState]
) -> dict[str, Finding]:
    """The findings for the unedited files of earlier runs that this output lacks."""
    spec, top = planned.spec, planned.ledger.folder
    files = {f for f in earlier.files if spec.has_whole_folder or states.get(f) is FileState.STALE}
    files -= set(spec.files)
    waiting = [path for note in spec.notes if note.code in _STILL_IN_SOURCE for path in note.subjects]

    def find(file: str) -> Finding | None:
        receipts = [each for each in earlier.receipts(file, is_shard=False) if not each.was_there]
        if any(is_within(file, path) for path in waiting):
            return Finding(FileState.WAITING, receipts[0]) if receipts else None
        if (receipt := earlier.unedited((top / file).current(present.get(file)), receipts)) is None:
            return None
        if file in states:
            is_stale = states[file] is FileState.STALE
            return Finding(FileState.OBSOLETE if is_stale else FileState.FORMER, receipt)
        is_spare = filenames.is_weights(file) or not spec.extras
        return Finding(FileState.SPARE if is_spare else FileState.SUPERSEDED, receipt)

    own = sorted(files - in_other_outputs(top, files))
    return {file: found for file, found in zip(own, map_files(planned, find, own)) if found}


def _is_broken(extra: Extra, limits: Limits) -> bool:
    name = extra.file.rpartition("/")[2]
    is_loaded = name.endswith(".json") and (name in filenames.LOADED_NAMES or filenames.is_config(name))
    if not is_loaded or extra.content.nbytes > limits.max_json_bytes:
        return False
    try:
        json.loads(b"".join(map(bytes, checksums.data_of([shard.content_of(extra)]))))
    except (ValueError, RecursionError):
        return True
    return False


def _adopt_carried(folder: Location, findings: dict[str, Finding]) -> None:
    """Files that were there already are ours after all, if converting the folder above carried them here."""
    new = {file: each.receipt for file, each in findings.items() if each.receipt and not each.is_recorded}
    theirs = {file: receipt for file, receipt in new.items() if receipt.was_there}
    if theirs and were_carried_here(folder, theirs):
        for file, receipt in theirs.items():
            findings[file] = findings[file]._replace(receipt=replace(receipt, was_there=False))


def _records(planned: Planned) -> tuple[Claim | None, FileVersion | None, dict[str, Switch]]:
    spec, ledger, _ = planned
    claim, version = ledger.claim(spec.claim_name)
    if not spec.is_file:
        return claim, version, ledger.switches()
    return claim, version, ledger.switches(spec.claim_name) if claim else {}


def inspect(planned: Planned, *, is_streamed: bool = False, again: Inspection | None = None) -> Inspection:
    """Look at the destination. `is_streamed` data comes from the caller, so no stamp vouches for it.

    A run that has since replaced the claim looks `again`, and goes by the claim that it first found.
    """
    spec, ledger, _ = planned
    work = spec.work
    stamps = again.stamps if again else {file: plan_json.stamp_of(each) for file, each in work.items()}
    present, has_records = _list_files(planned)
    claim, version, switches = _records(planned) if has_records else (None, None, {})
    if again:
        claim, version, has_records = again.claim, again.claim_version, again.has_records
    states = dict(_in_the_way(spec, present))
    stale = {file for file, state in states.items() if state is FileState.STALE}
    claims = [] if is_streamed else _claims_that_count(planned, claim, present, stale)
    earlier = Earlier(ledger, claim, claims, switches.values(), is_streamed)

    def examine(file: str) -> Finding:
        if is_streamed and (claim is None or claim.stands):
            return Finding(FileState.FOREIGN)
        stored = (ledger.folder / file).current(present[file])
        return _examine(planned, work[file], stamps[file], stored, earlier)

    existing = [file for file in work if file in present]
    findings = dict(zip(existing, map_files(planned, examine, existing)))
    if _resumes(claim, stamps, findings):  # It has already been allowed to write beside the other weights.
        states = dict.fromkeys(stale, FileState.STALE)
    elif claim:
        states = {file: FileState.STALE if file in stale else FileState.BESIDE for file in states}
    findings |= {file: Finding(state) for file, state in states.items()}
    findings |= _lacking(planned, earlier, present, states)
    ours = {file for file, found in findings.items() if found.receipt}
    safety.protect(safety.source_locations(spec.nodes), [ledger.folder / f for f in (*work, *stale, *ours)])
    others = [f for f, found in findings.items() if f not in ours and found.state is not FileState.REDO]
    is_handed_over = bool(others) and were_carried_here(ledger.folder, others)
    _adopt_carried(ledger.folder, findings)
    outdated = [
        each
        for each in spec.extras
        if each.file in findings and findings[each.file].state is FileState.OUTDATED
    ]
    broken = [each.file for each in outdated if _is_broken(each, planned.options.limits or DEFAULT_LIMITS)]
    standing = [each for each in claims if each.stands]
    return Inspection(
        stamps, present, findings, claim, version, has_records, is_handed_over, standing, switches, broken
    )
