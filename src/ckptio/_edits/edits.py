"""The changes that a conversion makes to the tensors, in their fixed order."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint
from ckptio._edits import recipes
from ckptio._edits.cast import cast_with_notes
from ckptio._edits.rename import Renaming, check_renaming, renamed
from ckptio._edits.subtree import pick_model, wrapper_of
from ckptio._model.dtypes import as_dtype
from ckptio._model.errors import ArgumentError, PlanError, quote_list


def _as_list(globs: str | Iterable[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


@dataclass(frozen=True)
class Edits:
    subtree: str | None
    select: str | Iterable[str]
    exclude: str | Iterable[str]
    rename: Renaming | None
    recipe: recipes.Recipe | None
    dequantize: bool
    cast: Any
    keep: str | Iterable[str]
    allow_skipped: bool

    def check(self) -> None:
        """Refuse what would suit no checkpoint."""
        if self.cast is not None:
            Checkpoint({}).cast(self.cast)
        elif self.keep:
            raise ArgumentError("--keep names the tensors that --cast leaves alone: give --cast too")
        check_renaming(self.rename)
        if isinstance(self.recipe, str) and self.recipe != "mila":
            recipes.load(self.recipe)

    def apply(self, checkpoint: Checkpoint, notes: list[str]) -> Checkpoint:
        if self.subtree == "auto":
            checkpoint, note = pick_model(checkpoint)
            notes += [note] if note else []
        elif self.subtree:
            checkpoint = checkpoint.subtree(self.subtree)
        if self.select or self.exclude:
            checkpoint = checkpoint.select(*_as_list(self.select), exclude=self.exclude)
        self._check_skipped(checkpoint, notes)
        checkpoint = renamed(checkpoint, self.rename)
        dtype = None if self.cast is None else as_dtype(self.cast)
        if self.dequantize:
            checkpoint = checkpoint.dequantize()
        if self.recipe is not None:
            checkpoint = recipes.apply(self.recipe, checkpoint, dtype, notes)
        if dtype is not None:
            checkpoint = cast_with_notes(checkpoint, dtype, self.keep, notes)
        if wrapper := wrapper_of(checkpoint):
            notes.append(
                f"every name starts with '{wrapper}.', which no loader expects: --subtree auto strips it"
            )
        return checkpoint

    def _check_skipped(self, checkpoint: Checkpoint, notes: list[str]) -> None:
        skipped = checkpoint.skipped
        if not skipped:
            return
        problem = f"{quote_list(list(skipped))} cannot be read ({next(iter(skipped.values()))})"
        if not self.allow_skipped:
            raise PlanError(f"{problem}: convert the rest with --allow-skipped (allow_skipped=True)")
        notes.append(f"left out: {problem}")
