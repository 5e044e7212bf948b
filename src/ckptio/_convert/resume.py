"""What to do with each file that is already at the destination. docs/trust.md has the same table."""

from collections.abc import Mapping
from enum import Enum, auto

from ckptio._model.errors import PlanError, quote_list


class FileState(Enum):
    CURRENT = auto()
    """It is what this conversion writes."""
    REDO = auto()
    """One of our shards that no longer opens, or whose source has no version to vouch for it."""
    EDITED = auto()
    FOREIGN = auto()
    """It has the name of one of our files, but other contents."""
    STALE = auto()
    """An old shard, index or model that a loader could take for the new one."""
    UNRELATED = auto()
    """Other weights, such as an adapter."""
    SUPERSEDED = auto()
    """An unedited small file that we carried over from another repo, and that the new repo lacks."""


class Action(Enum):
    KEEP = auto()
    WRITE = auto()
    DELETE = auto()
    REFUSE = auto()


# Without overwrite, and with it.
_ACTIONS = {
    FileState.CURRENT: (Action.KEEP, Action.KEEP),
    FileState.REDO: (Action.WRITE, Action.WRITE),
    FileState.EDITED: (Action.REFUSE, Action.WRITE),
    FileState.FOREIGN: (Action.REFUSE, Action.WRITE),
    FileState.STALE: (Action.REFUSE, Action.DELETE),
    FileState.UNRELATED: (Action.REFUSE, Action.KEEP),
    FileState.SUPERSEDED: (Action.KEEP, Action.DELETE),
}


def action_for(state: FileState, *, overwrite: bool) -> Action:
    return _ACTIONS[state][overwrite]


def refusal(dest: str, refused: Mapping[str, FileState], *, by_first_release: bool) -> PlanError:
    if edited := [file for file, state in refused.items() if state is FileState.EDITED]:
        problem = f"has changed since ckptio wrote it ({quote_list(edited)})"
    elif by_first_release:
        problem = (
            f"already holds other weights or files ({quote_list(list(refused))}), which an earlier "
            "release of "
            "ckptio wrote. If the source and the options are the same, a correction has changed the output"
        )
    else:
        problem = f"already holds other weights or files ({quote_list(list(refused))})"
    return PlanError(
        f"{dest} {problem}: choose another destination, or replace them with --overwrite (overwrite=True)"
    )
