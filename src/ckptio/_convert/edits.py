"""The changes that a conversion makes to the tensors, in their fixed order."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint
from ckptio._convert import recipes
from ckptio._model.dtypes import as_dtype
from ckptio._model.errors import ArgumentError, PlanError, quote, some

Renaming = Mapping[str, str] | Callable[[str], str] | Sequence[tuple[str, str]]

# In order of preference. The first ones are never the name of a layer.
_ALWAYS_CONTAINERS = ("state_dict", "model_state_dict", "model_state")
_CONTAINERS = (
    *_ALWAYS_CONTAINERS,
    "model",
    "module",
    "net",
    "network",
    "weights",
    "params",
    "ema",
    "model_ema",
)
_WRAPPERS = ("module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_INNER_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(_WRAPPERS[1:])})\.")


def _is_wrapped(checkpoint: Checkpoint) -> str | None:
    tops = {name.partition(".")[0] if "." in name else "" for name in checkpoint}
    return top if len(tops) == 1 and (top := tops.pop()) in _WRAPPERS else None


def pick_model(checkpoint: Checkpoint) -> tuple[Checkpoint, str | None]:
    """The model in a training checkpoint, and a sentence on what was done. A plain state dict is left alone."""
    model = checkpoint._origin.models.get("") if checkpoint._origin else None
    tops = {name.partition(".")[0] for name in checkpoint if "." in name}
    # In a flat state dict, "model." is only the start of a name.
    beside_optimizer = any(top.startswith("optim") for top in tops)
    nested = tops if beside_optimizer else tops & {*_ALWAYS_CONTAINERS, *(model.containers if model else ())}
    path = [key for key in _CONTAINERS if key in nested][:1]
    picked = checkpoint.subtree(path[0]) if path else checkpoint
    while wrapper := _is_wrapped(picked):
        picked = picked.subtree(wrapper)
        path.append(wrapper)
    done = [f"chose {quote('.'.join(path))}"] if path else []
    if len(picked) < len(checkpoint):
        done.append(
            f"left out {len(checkpoint) - len(picked):,} tensors under {some(sorted(tops - {path[0]}))}"
        )
    if any(map(_INNER_WRAPPER.search, picked)):
        picked = picked.rename(lambda name: _INNER_WRAPPER.sub("", name))
        done.append("removed wrappers from inside the names")
    return picked, f"subtree auto {' and '.join(done)}" if done else None


def _substitute(checkpoint: Checkpoint, pattern: str, replacement: str) -> Checkpoint:
    try:
        expression = re.compile(pattern)
        if not any(map(expression.search, checkpoint)):
            raise ArgumentError(f"the renaming pattern {quote(pattern)} matches no tensor")
        return checkpoint.rename(lambda name: expression.sub(replacement, name))
    except (re.error, IndexError) as error:
        raise ArgumentError(f"cannot rename {quote(pattern)} to {quote(replacement)}: {error}") from None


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

    def apply(self, checkpoint: Checkpoint, notes: list[str]) -> Checkpoint:
        if self.subtree == "auto":
            checkpoint, note = pick_model(checkpoint)
            notes += [note] if note else []
        elif self.subtree:
            checkpoint = checkpoint.subtree(self.subtree)
        if self.select or self.exclude:
            checkpoint = checkpoint.select(*_as_list(self.select), exclude=self.exclude)
        self._check_skipped(checkpoint, notes)
        if isinstance(self.rename, Mapping) or callable(self.rename):
            checkpoint = checkpoint.rename(self.rename)
        else:
            for pattern, replacement in self.rename or ():
                checkpoint = _substitute(checkpoint, pattern, replacement)
        dtype = None if self.cast is None else as_dtype(self.cast)
        if self.dequantize:
            checkpoint = checkpoint.dequantize()
        if self.recipe is not None:
            checkpoint = recipes.apply(self.recipe, checkpoint, dtype)
        if dtype is not None:
            checkpoint = checkpoint.cast(dtype, keep=self.keep)
            _note_uncast(checkpoint, notes)
        elif self.keep:
            raise ArgumentError("--keep names the tensors that --cast leaves alone: give --cast too")
        if wrapper := _is_wrapped(checkpoint):
            notes.append(
                f"every name starts with '{wrapper}.', which loaders will not expect: --subtree auto strips it"
            )
        return checkpoint

    def _check_skipped(self, checkpoint: Checkpoint, notes: list[str]) -> None:
        skipped = checkpoint.skipped
        if not skipped:
            return
        problem = f"{some(list(skipped))} cannot be read ({next(iter(skipped.values()))})"
        if not self.allow_skipped:
            raise PlanError(f"{problem}: convert the rest with --allow-skipped (allow_skipped=True)")
        notes.append(f"left out: {problem}")


def _note_uncast(checkpoint: Checkpoint, notes: list[str]) -> None:
    if packed := [name for name, node in checkpoint._nodes.items() if node.dtype.block > 1]:
        notes.append(
            f"the cast leaves the quantised tensors {some(packed)} as they are: --dequantize includes them"
        )
