"""What to do with each file that is already at the destination. docs/trust.md has the same table."""

from collections.abc import Mapping
from enum import Enum, auto

from ckptio._model.errors import PlanError, quote_list


class FileState(Enum):
    CURRENT = auto()
    """It is what this conversion writes."""
    REDO = auto()
    """One of our shards that no longer opens, or whose source has no version to vouch for it."""
    OUTDATED = auto()
    """We wrote it from another source or with other options, and nobody has edited it."""
    OBSOLETE = auto()
    """Unedited weights or an index of ours, which the new output lacks and would be confused with."""
    EDITED = auto()
    FOREIGN = auto()
    """It has the name of one of our files, but other contents."""
    STALE = auto()
    """An old shard, index or model that a loader could take for the new one."""
    UNRELATED = auto()
    """Other weights, such as an adapter."""
    SUPERSEDED = auto()
    """Any other unedited file of ours that the new output lacks."""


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
    FileState.OBSOLETE: (Action.REFUSE, Action.DELETE, Action.DELETE),
    FileState.EDITED: (Action.REFUSE, Action.REFUSE, Action.WRITE),
    FileState.FOREIGN: (Action.REFUSE, Action.REFUSE, Action.WRITE),
    FileState.STALE: (Action.REFUSE, Action.REFUSE, Action.DELETE),
    FileState.UNRELATED: (Action.REFUSE, Action.REFUSE, Action.KEEP),
    FileState.SUPERSEDED: (Action.KEEP, Action.DELETE, Action.DELETE),
}


class Refusal(PlanError):
    """Going on would cost files at the destination that this run has no leave to replace."""


def action_for(state: FileState, *, overwrite: bool, update: bool = False) -> Action:
    return _ACTIONS[state][2 if overwrite else update]


def refusal(dest: str, refused: Mapping[str, FileState], *, by_first_release: bool) -> Refusal:
    remedy = "choose another destination, or replace them with --overwrite (overwrite=True)"
    ours = (FileState.OUTDATED, FileState.OBSOLETE)
    if edited := [file for file, state in refused.items() if state is FileState.EDITED]:
        problem = f"has changed since ckptio wrote it ({quote_list(edited)})"
    elif others := [file for file, state in refused.items() if state not in ours]:
        problem = f"already holds other weights or files ({quote_list(others)})"
    else:
        problem = (
            f"already holds an earlier conversion, but the source changed since, or the options did "
            f"({quote_list(list(refused))})"
        )
        if by_first_release:
            problem += ". An earlier release of ckptio wrote it, so a correction may also be the cause"
        remedy = (
            "bring it up to date with --update (update=True), which unlike --overwrite replaces only what "
            "ckptio wrote"
        )
    return Refusal(f"{dest} {problem}: {remedy}")
