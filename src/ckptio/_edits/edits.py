"""The changes that a conversion makes to the tensors, in their fixed order."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint
from ckptio._edits import recipes
from ckptio._model.dtypes import as_dtype
from ckptio._model.errors import ArgumentError, PlanError, quote, some
from ckptio._model.sizes import counted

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
_OPTIMIZER = re.compile(r"(\w+_)?optim(i[sz]er)?s?(_?\d+|_[a-zA-Z]|_state\w*)?")
_WRAPPERS = ("module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_INNER_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(_WRAPPERS[1:])})\.")


def _is_wrapped(checkpoint: Checkpoint) -> str | None:
    tops = {name.partition(".")[0] if "." in name else "" for name in checkpoint}
    return top if len(tops) == 1 and (top := tops.pop()) in _WRAPPERS else None


def _container(checkpoint: Checkpoint, tops: set[str], in_training: bool) -> str | None:
    model = checkpoint._origin.models.get("") if checkpoint._origin else None
    # In a flat state dict, "model." is only the start of a name.
    nested = tops if in_training else tops & {*_ALWAYS_CONTAINERS, *(model.containers if model else ())}
    if "state" in nested and any(name.startswith("state.model.") for name in checkpoint):  # Composer's
        return "state.model"
    return next((key for key in _CONTAINERS if key in nested), None)


def pick_model(checkpoint: Checkpoint) -> tuple[Checkpoint, str | None]:
    """The model in a training checkpoint, and a sentence on what was done, if anything."""
    tops = {name.partition(".")[0] for name in checkpoint if "." in name}
    in_training = any(map(_OPTIMIZER.fullmatch, tops))
    container = _container(checkpoint, tops, in_training)
    if in_training and container is None:
        return (
            checkpoint,
            f"subtree auto cannot tell which of {some(sorted(tops))} is the model, and keeps all",
        )
    path = [container] if container else []
    picked = checkpoint.subtree(path[0]) if path else checkpoint
    while wrapper := _is_wrapped(picked):
        picked = picked.subtree(wrapper)
        path.append(wrapper)
    done = [f"chose {quote('.'.join(path))}"] if path else []
    if len(picked) < len(checkpoint):
        others = {name.partition(".")[0] for name in checkpoint if not name.startswith(f"{container}.")}
        done.append(f"left out {counted(len(checkpoint) - len(picked), 'tensor')} of {some(sorted(others))}")
    if any(map(_INNER_WRAPPER.search, picked)):
        picked = picked.rename(lambda name: _INNER_WRAPPER.sub("", name))
        done.append("removed wrappers from inside the names")
    return picked, f"subtree auto {' and '.join(done)}" if done else None


def _expression(pattern: str, replacement: str) -> re.Pattern[str]:
    try:
        expression = re.compile(pattern)
        expression.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise ArgumentError(f"cannot rename {quote(pattern)} to {quote(replacement)}: {error}") from None
    return expression


def _substitute(checkpoint: Checkpoint, pattern: str, replacement: str) -> Checkpoint:
    expression = _expression(pattern, replacement)
    if not any(map(expression.search, checkpoint)):
        raise ArgumentError(f"the renaming pattern {quote(pattern)} matches no tensor")
    return checkpoint.rename(lambda name: expression.sub(replacement, name))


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
        for rule in self.rename if isinstance(self.rename, Sequence) else ():
            if isinstance(rule, str) or len(rule) != 2:
                raise ArgumentError("rename takes a mapping, a function or a list of (regex, new) pairs")
            _expression(*rule)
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
        if isinstance(self.rename, Mapping) or callable(self.rename):
            checkpoint = checkpoint.rename(self.rename)
        else:
            for pattern, replacement in self.rename or ():
                checkpoint = _substitute(checkpoint, pattern, replacement)
        dtype = None if self.cast is None else as_dtype(self.cast)
        if self.dequantize:
            checkpoint = checkpoint.dequantize()
        if self.recipe is not None:
            checkpoint = recipes.apply(self.recipe, checkpoint, dtype, notes)
        if dtype is not None:
            checkpoint = checkpoint.cast(dtype, keep=self.keep)
            _note_uncast(checkpoint, notes)
        if wrapper := _is_wrapped(checkpoint):
            notes.append(
                f"every name starts with '{wrapper}.', which no loader expects: --subtree auto strips it"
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
