"""The changes that a conversion makes to the tensors, in their fixed order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._edits import borrowing, recipes
from ckptio._edits.cast import cast_with_notes, dequantized_for_writing
from ckptio._edits.rename import Renaming, check_renaming, renamed
from ckptio._edits.subtree import pick_model, wrapper_of
from ckptio._model.doubts import Doubt
from ckptio._model.dtypes import DType, as_dtype
from ckptio._model.errors import ArgumentError, PlanError, quote_list
from ckptio._ops.model_rows import ROUNDED
from ckptio._repo.reading import adapter_at
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, Url, locate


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
    adapter: Url | Checkpoint | None
    quantize: str | None
    files_from: Url | None
    source_options: Options | None
    """For the adapter and `files_from` too."""

    def check(self) -> None:
        """Refuse what would suit no checkpoint."""
        if self.cast is not None:
            Checkpoint({}).cast(self.cast)
        elif self.keep and self.quantize is None:
            raise ArgumentError(
                "--keep names the tensors that --cast or --quantize leaves alone: give --cast too"
            )
        if self.quantize is not None:
            from ckptio._edits.quantize import scheme_named

            scheme_named(self.quantize)
            if self.cast is not None and as_dtype(self.cast) not in ROUNDED:
                raise ArgumentError(
                    f"--quantize takes weights in one of {', '.join(ROUNDED)}, and not {self.cast}"
                )
        check_renaming(self.rename)
        if isinstance(self.recipe, str) and self.recipe != "mila":
            recipes.load(self.recipe)

    def apply(self, sources: Sequence[Checkpoint], weights: Sequence[float], notes: list[str]) -> Checkpoint:
        """Several sources are each edited and then averaged. Only their average is cast or quantised."""
        dtype = None if self.cast is None else as_dtype(self.cast)
        limits = state_of(sources[0]).limits
        lender = None if self.files_from is None else locate(self.files_from, self.source_options, limits)
        edited = [self._before_cast(each, lender, dtype, notes) for each in sources]
        checkpoint = edited[0]
        if len(edited) > 1:
            from ckptio._edits.average import averaged

            checkpoint = from_state(averaged(list(map(state_of, edited)), weights))
        notes += borrowing.differences(state_of(checkpoint), lender) if lender else ()
        if dtype is not None:
            # With --quantize, a kept tensor is spared that, and still takes the type of the rest.
            checkpoint = cast_with_notes(checkpoint, dtype, () if self.quantize else self.keep, notes)
        if self.quantize is not None:
            checkpoint = checkpoint.quantize(self.quantize, keep=self.keep)
        if wrapper := wrapper_of(checkpoint):
            doubt = f"every name starts with '{wrapper}.', which no loader expects: --subtree auto strips it"
            notes.append(Doubt(doubt))
        return checkpoint

    def _before_cast(
        self, checkpoint: Checkpoint, lender: Location | None, dtype: DType | None, notes: list[str]
    ) -> Checkpoint:
        if self.subtree == "auto":
            checkpoint = pick_model(checkpoint, notes)
        elif self.subtree:
            checkpoint = checkpoint.subtree(self.subtree)
        if self.select or self.exclude:
            checkpoint = checkpoint.select(*_as_list(self.select), exclude=self.exclude)
        self._check_skipped(checkpoint, notes)
        checkpoint = renamed(checkpoint, self.rename)
        if lender:  # first, since the other edits read and change the config
            checkpoint = from_state(borrowing.with_files_from(state_of(checkpoint), lender))
        if self.dequantize:
            checkpoint = dequantized_for_writing(checkpoint, dtype)
        if (adapter := self.adapter) is not None:
            if not isinstance(adapter, Checkpoint):
                adapter = from_state(
                    adapter_at(locate(adapter, self.source_options, state_of(checkpoint).limits))
                )
            checkpoint = checkpoint.merge_adapter(adapter)
        if self.recipe is not None:
            checkpoint = recipes.apply(self.recipe, checkpoint, dtype, notes)
        return checkpoint

    def _check_skipped(self, checkpoint: Checkpoint, notes: list[str]) -> None:
        skipped = checkpoint.skipped
        if not skipped:
            return
        problem = f"{quote_list(list(skipped))} cannot be read ({next(iter(skipped.values()))})"
        if not self.allow_skipped:
            raise PlanError(f"{problem}: convert the rest with --allow-skipped (allow_skipped=True)")
        notes.append(Doubt(f"left out: {problem}"))
