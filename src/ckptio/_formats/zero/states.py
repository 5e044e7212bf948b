"""What one rank's model file and optimizer file say."""

import struct
from typing import Any, NamedTuple

from ckptio._core.dtypes import FLOAT32, Shape
from ckptio._core.errors import FormatError, UnsupportedError, quote
from ckptio._core.nodes import Node, Stored
from ckptio._formats.base import Contents, checked_size
from ckptio._formats.pickle.values import Call
from ckptio._formats.torch.embedded import shape_of
from ckptio._formats.torch.objects import mapping_entries
from ckptio._formats.torch.ranks import RankFile, named_entries, not_joined
from ckptio._formats.torch.storages import is_count, malformed
from ckptio._formats.torch.tensors import is_tensor
from ckptio._formats.torch.text import json_scalar, valid
from ckptio._ops import layout

Marks = dict[str, object]
"""What every rank of one save agrees on, under the words that an error has for it."""

_STAGE_3, _STAGES_1_AND_2 = "fp32_flat_groups", "single_partition_of_fp32_groups"


class Share(NamedTuple):
    """One rank's part of the model file."""

    file: str
    marks: Marks
    fragments: dict[str, Node]
    """Of the frozen parameters."""


class ModelState(NamedTuple):
    share: Share
    groups: list[dict[str, Shape]]
    """The trained parameters, in the order in which they were flattened."""
    frozen: dict[str, Shape]
    module: Contents
    buffers: set[str]
    aliases: dict[str, str]
    lacks_frozen: bool


class OptimizerState(NamedTuple):
    file: str
    marks: Marks
    is_stage_3: bool
    world: int
    vectors: list[Node]
    paddings: list[list[int]] | None
    """By group, the elements that follow each parameter."""


def _plain(value: Any) -> object:
    """The value if it is safe to compare."""
    return json_scalar(value) if type(value) in (int, float, str) else None


def _list(value: Any, what: str) -> list[Any]:
    if type(value) is not list:
        raise malformed(what)
    return value


def _refuse_parallelism(state: dict[str, Any]) -> None:
    degrees = named_entries(state.get("checkpoint_parallel_dimensions"))
    automatic = named_entries(named_entries(state.get("ds_config")).get("tensor_parallel"))
    for kind, holder, key in (
        ("pipeline", degrees, "pp_degree"),
        ("tensor", degrees, "tp_degree"),
        ("tensor", state, "mp_world_size"),
        ("tensor", automatic, "autotp_size"),
    ):
        if is_count(degree := holder.get(key, 1)) and degree > 1:
            raise not_joined(kind, f"its {key} is {degree}")
    if "module" in state and state["module"] is None:
        raise not_joined("pipeline", "its layers have files of their own")
    for key in ("num_experts", "ds_autoep_layers", "autoep_layers"):
        if state.get(key):
            raise not_joined("expert", f"it records {key}")


def _shapes(file: RankFile, mapping: Any) -> dict[str, Shape]:
    shapes = {n: shape_of(each, file.limits) for n, each in file.entries(mapping, "list of shapes").items()}
    for name, shape in shapes.items():
        checked_size(name, FLOAT32, shape, file.limits)
    return shapes


def _groups(file: RankFile, state: dict[str, Any]) -> list[dict[str, Shape]]:
    if state.get("param_shapes") is None:
        raise UnsupportedError(
            "it has no param_shapes: it was saved without ZeRO or its optimizer, or by a DeepSpeed that is "
            "too old. Open the file by its name"
        )
    groups, names = [], set[str]()
    for each in _list(state["param_shapes"], "list of shapes"):
        groups.append(shapes := _shapes(file, each))
        if twice := names.intersection(shapes):
            raise FormatError(f"its param_shapes has {quote(min(twice))} in two groups")
        names.update(shapes)
        file.limits.check("max_file_tensors", len(names), "the number of tensors in the file")
    return groups


def _parts(file: RankFile, state: dict[str, Any]) -> tuple[Share, list[dict[str, Shape]], dict[str, Shape]]:
    _refuse_parallelism(state)
    groups, frozen = _groups(file, state), _shapes(file, state.get("frozen_param_shapes"))
    saved = named_entries(state.get("frozen_param_fragments"))
    if absent := frozen.keys() - saved.keys():
        raise FormatError(f"it names the frozen parameter {quote(min(absent))}, but has no values for it")
    marks: Marks = {key: _plain(state.get(key)) for key in ("global_steps", "dp_world_size", "ds_version")}
    marks["the parameters' names or shapes"] = [list(each.items()) for each in (*groups, frozen)]
    return Share(file.name, marks, {name: file.tensor(name, saved[name]) for name in frozen}), groups, frozen


def share_in(file: RankFile) -> Share:
    return _parts(file, named_entries(file.root))[0]


def model_state_in(file: RankFile) -> ModelState:
    state = named_entries(file.root)
    parts = _parts(file, state)
    if "module" not in state:
        raise FormatError("it has no 'module', and so is not a model file of DeepSpeed's")
    module = file.listed(file.entries(state["module"], "state dict"))
    buffers = {valid(n) for n in _list(state.get("buffer_names", []), "list of buffers") if type(n) is str}
    shared = file.entries(state.get("shared_params"), "list of ties")
    aliases = {alias: valid(source) for alias, source in shared.items() if type(source) is str}
    # Stage 1 never records them, and keeps them in the module unless they were excluded.
    stage = named_entries(named_entries(state.get("ds_config")).get("zero_optimization")).get("stage")
    lacks_frozen = _plain(stage) in (2, 3) and state.get("frozen_param_shapes", ()) is None
    return ModelState(*parts, module, buffers, aliases, lacks_frozen)


def _progress(file: RankFile, optimizer: dict[str, Any]) -> Marks:
    """The step and the learning rate, which are all that tells one optimizer's save from another."""
    groups, states = optimizer.get("param_groups"), mapping_entries(optimizer.get("state"))
    group = named_entries(groups[0]) if type(groups) is list and groups else {}
    step = (named_entries(states[0][1]) if states else {}).get("step", group.get("step"))
    if type(step) is Call and is_tensor(step):
        # torch's optimizers count in a tensor. It is saved first, so that it comes with the header.
        node = file.tensor("step", step)
        if type(node) is Stored and node.blob is file.source and (node.dtype, node.shape) == (FLOAT32, ()):
            (step,) = struct.unpack("<f", file.source.read(node.offset, 4))
    return {"the optimizer's step": _plain(step), "the learning rate": _plain(group.get("lr"))}


def _world(count: Any) -> int:
    """The number of ranks. Stages 1 and 2 give one for each group, and a group of experts has fewer."""
    counts = count if type(count) is list else [count]
    if not counts or not all(is_count(each) and each for each in counts):
        raise malformed("partition_count")
    if min(counts) != max(counts):
        raise not_joined("expert", f"its groups have from {min(counts)} to {max(counts)} ranks")
    return int(counts[0])


def _paddings(file: RankFile, value: Any) -> list[list[int]] | None:
    if value is None:
        return None
    groups = [_list(each, "list of paddings") for each in _list(value, "list of paddings")]
    file.limits.check("max_file_tensors", sum(map(len, groups)), "the number of tensors in the file")
    if not all(is_count(each) for group in groups for each in group):
        raise malformed("list of paddings")
    return groups


def optimizer_state_in(file: RankFile) -> OptimizerState:
    top = named_entries(file.root)
    state = named_entries(top.get("optimizer_state_dict"))
    is_stage_3 = _STAGE_3 in state
    if not is_stage_3 and _STAGES_1_AND_2 not in state:
        raise FormatError(f"it has no float32 weights, under {_STAGE_3} or {_STAGES_1_AND_2}")
    world, key = _world(state.get("partition_count")), _STAGE_3 if is_stage_3 else _STAGES_1_AND_2
    saved = _list(state[key], "list of weights")
    file.limits.check("max_file_tensors", len(saved), "the number of tensors in the file")
    if any(each is None for each in saved):
        raise UnsupportedError("its weights were offloaded to NVMe, and are not in the file")
    vectors = [layout.reshape(node, (node.count,)) for node in (file.tensor(key, each) for each in saved)]
    paddings = _paddings(file, state.get("param_alignment_paddings"))
    inner = named_entries(state.get("optimizer_state_dict" if is_stage_3 else "base_optimizer_state"))
    marks: Marks = {
        "the stage": is_stage_3,
        "the number of ranks": world,
        "ds_version": _plain(top.get("ds_version")),
        "the groups of parameters": ([each.dtype for each in vectors], paddings),
        **_progress(file, inner),
    }
    return OptimizerState(file.name, marks, is_stage_3, world, vectors, paddings)
