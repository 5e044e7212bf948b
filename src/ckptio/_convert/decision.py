"""Step 3, decide: what to do with each file at the destination. docs/resuming.md has the same table."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from ckptio._convert.guards import guards
from ckptio._convert.inspection import FileState, Inspection
from ckptio._convert.safety import changing_an_input, is_within
from ckptio._convert.shard import spoiled_notes
from ckptio._core.errors import quote_list
from ckptio._core.notes import Note, noted
from ckptio._core.options import Options
from ckptio._records import plan_json
from ckptio._records.lease import Refusal, refuse_to_replace
from ckptio._records.records import Receipt
from ckptio._records.report import JobAction
from ckptio._records.spec import Spec
from ckptio._repo import filenames
from ckptio._repo.filenames import LOADED_NAMES


class Action(Enum):
    KEEP = auto()
    WRITE = auto()
    DELETE = auto()
    REFUSE = auto()


# By default, with update, and with overwrite.
_ACTIONS = {
    FileState.CURRENT: (Action.KEEP, Action.KEEP, Action.KEEP),
    FileState.REDO: (Action.WRITE, Action.WRITE, Action.WRITE),
    FileState.OUTDATED: (Action.REFUSE, Action.WRITE, Action.WRITE),
    FileState.EDITED: (Action.REFUSE, Action.REFUSE, Action.WRITE),
    FileState.FOREIGN: (Action.REFUSE, Action.REFUSE, Action.WRITE),
    FileState.STALE: (Action.REFUSE, Action.REFUSE, Action.DELETE),
    FileState.UNRELATED: (Action.REFUSE, Action.REFUSE, Action.KEEP),
    FileState.BESIDE: (Action.REFUSE, Action.KEEP, Action.KEEP),
    FileState.OBSOLETE: (Action.REFUSE, Action.DELETE, Action.DELETE),
    FileState.FORMER: (Action.REFUSE, Action.DELETE, Action.KEEP),
    FileState.SUPERSEDED: (Action.KEEP, Action.DELETE, Action.DELETE),
    FileState.SPARE: (Action.KEEP, Action.DELETE, Action.KEEP),
    FileState.WAITING: (Action.KEEP, Action.KEEP, Action.KEEP),
}


@dataclass(frozen=True)
class Decision:
    action: JobAction
    """What it comes to for the whole output."""
    done: dict[str, Receipt]
    """The files of the output that are already right. All its other files are to be written."""
    deleted: list[str]
    kept: dict[str, Receipt]
    """Files of ours that the output lacks, and that stay."""
    notes: list[Note]
    depends_on_mode: bool
    """Whether a rerun would delete or warn otherwise with update or overwrite than without."""


def _action(state: FileState, options: Options) -> Action:
    by_default, updating, overwriting = _ACTIONS[state]
    if options.overwrite and not (options.update and updating is Action.DELETE):
        return overwriting
    return updating if options.update else by_default


def _refusal(dest: str, refused: Mapping[str, FileState]) -> Refusal:
    if edited := [file for file, state in refused.items() if state is FileState.EDITED]:
        return refuse_to_replace(dest, edited, were_ours=True)
    ours = (FileState.OUTDATED, FileState.OBSOLETE, FileState.FORMER)
    if others := [file for file, state in refused.items() if state not in ours]:
        return refuse_to_replace(dest, others, were_ours=False)
    return Refusal(
        f"{dest} already holds an earlier conversion, but the source changed since, or the options did, or "
        f"ckptio has corrected an operation ({quote_list(list(refused))}): bring it up to date with --update "
        "(update=True), which unlike --overwrite replaces only what ckptio wrote"
    )


def _notes_on_kept(ours: list[str], others: Iterable[str]) -> Iterator[Note]:
    if ours:
        text = f"kept {quote_list(ours)}, which the source no longer has"
        yield noted("old-files-kept", text, ours, "--update (update=True) deletes such files")
    if others := sorted(set(others).difference(ours)):
        text = f"kept {quote_list(others)}, which the source lacks"
        yield noted("old-files-kept", text, others, "delete any that are the old model's")


def _old_tokenizer(spec: Spec, found: Inspection) -> list[str]:
    """The files of another model's tokenizer, which a loader would mix with the new repo's."""
    others = set(found.present).difference(found.stamps, found.findings)
    if not (spec.extras and spec.has_whole_folder):
        return []
    return sorted(file for file in others if filenames.is_tokenizer_file(file))


def _spare_inputs(spec: Spec, found: Inspection, changed: Iterable[str]) -> None:
    """Raise if one of these files is an input's. Beside its source, a run may replace its own output."""
    own = {file for each in spec.families if each.beside_source for file in (*each.files, each.index)}
    if (claim := found.claim) and claim.source in ("", plan_json.hash_of_url(spec.source or "")):
        own |= found.receipts.keys() & {*claim.files, *claim.superseded}
    for file in changed:
        if any(file == path or (is_within(file, path) and file not in own) for path in spec.spared):
            raise changing_an_input(f"{spec.folder}/{file}")


def decide(spec: Spec, found: Inspection, options: Options, *, is_mirror: bool) -> Decision:
    """What the run is to do, with no I/O. It raises at a doubt, or if somebody's files would be lost."""
    findings, ours = found.findings, found.receipts
    done = {file: receipt for file, receipt in ours.items() if findings[file].state is FileState.CURRENT}
    options.refuse_doubts([*spec.notes, *spoiled_notes(done.values())])
    actions = {file: _action(each.state, options) for file, each in findings.items()}
    actions |= dict.fromkeys(_old_tokenizer(spec, found) if options.overwrite else (), Action.DELETE)
    _spare_inputs(
        spec, found, [file for file, action in actions.items() if action in (Action.WRITE, Action.DELETE)]
    )
    if refused := {file: findings[file].state for file, action in actions.items() if action is Action.REFUSE}:
        if not found.is_handed_over or ours.keys() & refused.keys():
            raise _refusal(spec.dest, refused)
        actions |= {file: _ACTIONS[state][-1] for file, state in refused.items()}
    deleted = [file for file, action in actions.items() if action is Action.DELETE]
    action: JobAction = "keep"
    if deleted or len(done) < len(found.stamps):
        replaces = deleted or Action.WRITE in actions.values() or (found.claim and found.claim.stands)
        action = "update" if replaces else "write"
    is_guarded = action == "update" and options.update and not options.overwrite
    doubts = list(guards(spec, found, deleted, is_mirror=is_mirror)) if is_guarded else []
    options.refuse_doubts(doubts)
    staying = [f for f in (*found.present, *findings) if f not in found.stamps and f not in deleted]
    kept = {file: ours[file] for file in staying if file in ours}
    lost = [file for file in kept if findings[file].state is not FileState.WAITING]
    # Loaders would mix an old repo's tokenizer with the new one.
    loaded = LOADED_NAMES.intersection(staying if spec.extras and spec.has_whole_folder else ())
    notes = [*_notes_on_kept(lost, loaded if options.overwrite or options.update else ()), *doubts]
    return Decision(action, done, deleted, kept, notes, bool(lost or loaded))
