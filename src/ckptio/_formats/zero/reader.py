"""A step's folder as one model: its trained and frozen parameters, its buffers and its ties."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from ckptio._core.blobs import Folder
from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import FormatError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._formats.base import Contents, Metadata
from ckptio._formats.torch.ranks import Ranks, not_joined, of_different_runs
from ckptio._formats.zero import unflatten
from ckptio._formats.zero.files import RANK_FILE, WHOLE_MODEL, model_file, optimizer_file
from ckptio._formats.zero.states import (
    ModelState,
    OptimizerState,
    Share,
    model_state_in,
    optimizer_state_in,
    share_in,
)
from ckptio._ops import layout

RankState = TypeVar("RankState", Share, OptimizerState)

_PARALLEL_FILES = {
    "expert": re.compile(r"(expp_rank|(layer_\d+_)?expert)_\d+_mp_rank_\d+_\w+_states\.pt"),
    "pipeline": re.compile(r"layer_\d+-(model_\d+-)?model_states\.pt"),
    "tensor": re.compile(r"(\w+_)?mp_rank_0*[1-9]\d*_(model|optim)_states\.pt"),
}
_NOT_SAVED = "a parameter that is in neither the optimizer's groups nor the frozen ones"


def read(folder: Folder, limits: Limits) -> Contents | None:
    names = folder.names or ()
    for kind, pattern in _PARALLEL_FILES.items():
        if found := next(filter(pattern.fullmatch, names), None):
            raise not_joined(kind, f"it saved {quote(found)}")
    is_stage_3 = any(name.startswith("zero_") and name.endswith(WHOLE_MODEL) for name in names)
    if folder.names is None:
        is_stage_3 = folder.find(model_file(0)) is not None
        if not is_stage_3 and folder.find(WHOLE_MODEL) is None:
            return None
    elif not is_stage_3 and WHOLE_MODEL not in names:
        raise FormatError(f"the folder has no model file, {quote(WHOLE_MODEL)} or {quote(model_file(0))}")

    ranks = Ranks(folder, limits)
    (model,) = ranks.read(model_file if is_stage_3 else lambda _: WHOLE_MODEL, range(1), model_state_in)
    name = partial(optimizer_file, _optimizer_prefix(folder, is_stage_3))
    (first,) = ranks.read(name, range(1), optimizer_state_in)
    if first.is_stage_3 != is_stage_3:
        raise of_different_runs(model.share.file, first.file, "the stage")
    pieces = len(first.vectors) + is_stage_3 * sum(map(len, (*model.groups, model.frozen)))
    limits.check("max_tensors", pieces * first.world, "the number of tensors in all the ranks")
    others = range(1, first.world)
    optimizers = list(_agreeing(first, ranks.read(name, others, optimizer_state_in)))
    shares = list(_agreeing(model.share, ranks.read(model_file, others, share_in) if is_stage_3 else ()))
    ranks.refuse_others(filter(RANK_FILE.fullmatch, names))

    contents = _whole_model(model, shares, optimizers)
    contents.checksums = ranks.checksums
    return contents


def _optimizer_prefix(folder: Folder, is_stage_3: bool) -> str:
    """What the optimizer's file names start with. Rank 1 is tried too, so that a missing rank 0 is named."""
    for rank in range(2):
        for prefix in ("bf16_", ""):
            if folder.find(optimizer_file(prefix, rank)):
                return prefix
    remedy = "" if is_stage_3 else f", or open {quote(WHOLE_MODEL)} by its name for the 16-bit ones"
    raise FormatError(
        f"rank 0 is missing: the folder has no {quote(optimizer_file('', 0))}, with or without 'bf16_' "
        f"before it. The optimizer's files hold the float32 weights: copy them too{remedy}"
    )


def _agreeing(first: RankState, others: Iterable[RankState]) -> Iterator[RankState]:
    """Yield `first` and the others, each checked to be from the same save."""
    yield first
    for other in others:
        for what, mark in first.marks.items():
            if other.marks[what] != mark:
                raise of_different_runs(first.file, other.file, what)
        other.marks.clear()  # They hold every parameter's name, and there may be thousands of ranks.
        yield other


def _whole_model(
    model: ModelState, shares: Sequence[Share], optimizers: Sequence[OptimizerState]
) -> Contents:
    """Join the ranks' parameters, and add the module's buffers and ties."""
    is_stage_3, module = optimizers[0].is_stage_3, model.module.tensors
    trained = unflatten.of_stage_3 if is_stage_3 else unflatten.of_stages_1_and_2
    joined = dict(unflatten.frozen(model.frozen, shares)) | dict(trained(model.groups, optimizers))
    # A state dict's hooks may rename parameters, and a stale 16-bit copy must not pass for another tensor.
    is_renamed = any(name not in module for group in model.groups for name in group)
    # Older releases record no ties, but before stage 3 the module's storages show them.
    sources = {module[name]: name for name in joined if name in module and module[name].count}
    tensors: dict[str, Node] = {}
    skipped = {name: reason for name, reason in model.module.skipped.items() if name not in joined}
    for name in dict.fromkeys([*module, *joined, *model.aliases]):
        saved = module.get(name)
        source = name if name in joined else model.aliases.get(name) or (saved and sources.get(saved))
        if source and source in joined:
            tensors[name] = joined[source]
        elif saved is None:
            continue
        elif name in model.buffers:
            is_narrow = saved.dtype in ("float16", "bfloat16")
            tensors[name] = layout.mapped(saved, "cast", FLOAT32) if is_narrow else saved
        elif is_renamed or (is_stage_3 and saved.shape == (0,)):
            skipped[name] = _NOT_SAVED
        else:
            tensors[name] = saved
    contents = Contents(tensors, Metadata(model.module.metadata.values, "zero"), skipped)
    if model.lacks_frozen:
        text = "the run was saved with exclude_frozen_parameters, so only the trained parameters are here"
        contents.notes = [noted("partial-source", text, remedy="add the frozen ones with a recipe")]
    return contents
