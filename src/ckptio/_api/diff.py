"""`ckptio.diff`."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ckptio._api.checkpoint import Checkpoint, model_of
from ckptio._api.opening import open
from ckptio._api.tensor import Tensor, as_tensor, label_of
from ckptio._core.errors import ArgumentError, blaming
from ckptio._core.progress import Progress
from ckptio._edits import naming
from ckptio._explore import diff as comparing
from ckptio._repo.model import Model
from ckptio._storage.urls import Readable, is_open_file

if TYPE_CHECKING:
    import torch

    from ckptio._ops.units import Array


def _models(a: Any, b: Any, stack: ExitStack) -> list[Model]:
    """Both sides as models. Two tensors each become a model of one, under the first one's name."""
    whole = [isinstance(side, str | os.PathLike | Mapping) or is_open_file(side) for side in (a, b)]
    if all(whole):
        sides = [side if isinstance(side, Mapping) else stack.enter_context(open(side)) for side in (a, b)]
        return [model_of(side if isinstance(side, Checkpoint) else Checkpoint(side)) for side in sides]
    if any(whole):
        raise ArgumentError("diff compares two checkpoints or two tensors, and not one of each")
    a, b = as_tensor(a, "a"), as_tensor(b, "b")
    return [model_of(side).with_tensors({label_of(a): side._node}) for side in (a, b)]


def _lined_up(models: list[Model]) -> list[Model]:
    """A GGUF takes transformers' names and order of rows, where that gives it more of the other's names."""
    a, b = models
    if a.stored.keys() == b.stored.keys():
        return models
    from ckptio._edits.llama_cpp.families import as_transformers

    def shared(pair: list[Model]) -> int:
        return len(pair[0].values.names.keys() & pair[1].values.names.keys())

    if shared(models) == min(len(a.values), len(b.values)):
        return models
    return max([models, [as_transformers(a) or a, b], [a, as_transformers(b) or b]], key=shared)


def diff(
    a: "Readable | Mapping[str, Any] | Tensor | Array | torch.Tensor",
    b: "Readable | Mapping[str, Any] | Tensor | Array | torch.Tensor",
    *globs: str,
    data: bool = True,
    atol: float = 0.0,
    memory: int | str = "512MiB",
    progress: Progress = None,
) -> pa.Table:
    """Compare two checkpoints or two tensors, streaming: one row for each name in either.

    `status` is equal, changed, only_a, only_b, shape, dtype or unread. `max_abs`, `rel_l2` (relative to a)
    and `cosine` are over the positions where both sides are finite. They are null if there are none, or if
    the only changes are at the others, which `not_finite` counts. A GGUF is lined up with its source.

    Args:
        a, b: Checkpoints, URLs, open files or state dicts; or lazy tensors, numpy arrays or torch tensors.
        globs: Compare only the tensors that match any of these, on either side.
        data: If False, compare only names, shapes and dtypes, and read no data.
        atol: A tensor is equal if no two values are further apart than this. NaN equals NaN.
        memory: The most tensor data to hold at a time.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

    >>> ckptio.diff("model", "tuned").select(["name", "status", "max_abs"]).to_pylist()[0]
    {'name': 'embed.weight', 'status': 'changed', 'max_abs': 1.0}
    """
    if not atol >= 0:
        with blaming("atol"):
            raise ArgumentError(f"atol must be zero or more, not {atol}")
    with ExitStack() as stack:
        models = _lined_up(_models(a, b, stack))
        models = naming.selected_in_each(models, globs) if globs else models
        return comparing.diff(*models, data=data, atol=atol, memory=memory, progress=progress)
