"""`Checkpoint.load_into`: matching a checkpoint with a torch module, and then filling the module."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from ckptio._checks.source import input_notes
from ckptio._core.dtypes import DTYPES
from ckptio._core.errors import PlanError, UnsupportedError, quote, quote_list
from ckptio._core.names import alignment
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, in_order, noted
from ckptio._core.options import Options
from ckptio._core.progress import metered
from ckptio._ops import casting
from ckptio._quant.weights import CODE_DTYPES
from ckptio._repo.model import Model

_MOST_LISTED = 5
# The module itself shows which tensors are missing, and it takes no files.
_SETTLED = frozenset({"partial-source", "unindexed-shard", "tokenizer-missing"})


class Unmatched(NamedTuple):
    """As `load_state_dict` returns them."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Slot(NamedTuple):
    """A place where a module keeps a parameter or a buffer."""

    name: str
    owner: Any
    attribute: str
    tensor: Any


def _slots(module: Any) -> Iterator[_Slot]:
    own = {"recurse": False, "remove_duplicate": False}
    for path, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in chain(owner.named_parameters(**own), owner.named_buffers(**own)):
            yield _Slot(f"{path}.{attribute}".removeprefix("."), owner, attribute, tensor)


def _check_fillable(torch: Any, name: str, target: Any, held: set[int]) -> None:
    if id(target) not in held:
        what = "is made by a hook, and is not one of its parameters or buffers"
    elif torch.nn.parameter.is_lazy(target):
        what = "has no shape yet"
    elif type(target.data) is not torch.Tensor or target.layout != torch.strided or target.is_quantized:
        what = "is not a plain, dense tensor"
    elif str(target.dtype).removeprefix("torch.") not in DTYPES:
        what = f"has the dtype {target.dtype}"
    else:
        return
    raise UnsupportedError(f"the module's {quote(name)} {what}: use module.load_state_dict(ckpt.to_torch())")


def _ties(targets: Mapping[str, Any]) -> list[list[str]]:
    """The names of each distinct tensor. Two parameters may also be tied by sharing their memory."""
    groups: defaultdict[object, list[str]] = defaultdict(list)
    for name, t in targets.items():
        groups[(t.device, t.data_ptr() or id(t), t.dtype, t.shape, t.stride())].append(name)
    return list(groups.values())


def _check_match(model: Model, targets: Mapping[str, Any], unmatched: Unmatched, strict: bool) -> None:
    problems = []
    if shapes := [
        f"{quote(name)} is {list(node.shape)} in the checkpoint and {list(targets[name].shape)} in the module"
        for name, node in model.stored.items()
        if name in targets and node.shape != tuple(targets[name].shape)
    ]:
        rest = len(shapes) - _MOST_LISTED
        problems += [*shapes[:_MOST_LISTED], *([f"{rest:,} more shapes differ"] if rest > 0 else [])]
    if strict and unmatched.missing_keys:
        problems.append(f"the checkpoint lacks {quote_list(unmatched.missing_keys)}")
        problems += [
            f"{quote(name)} was skipped: {model.skipped[name]}"
            for name in unmatched.missing_keys
            if name in model.skipped
        ][:1]
    if strict and unmatched.unexpected_keys:
        problems.append(f"the module lacks {quote_list(unmatched.unexpected_keys)}")
    if problems:
        advice = alignment(model.stored, targets, "ckpt", None)
        advice = advice or ("" if shapes else "With strict=False, the rest is loaded")
        raise PlanError(f"nothing was loaded: {'; '.join(problems)}" + (advice and f". {advice}"))


def _as_module_takes_it(model: Model, targets: Mapping[str, Any]) -> Model:
    """Each quantised weight as its codes and scales if the module has a place for the codes, or as values."""
    values, stored, nodes = model.values, model.stored, dict[str, Node]()
    for name in values:
        weight, target = values.weight(name), targets.get(values.stored_name(name))
        if (
            weight
            and target is not None
            and (weight.codes.dtype, weight.codes.shape) == (target.dtype, target.shape)
        ):
            nodes |= {each: stored[each] for each in values.stored_names(name)}
        elif weight and name in targets and str(targets[name].dtype).removeprefix("torch.") in CODE_DTYPES:
            raise PlanError(
                f"nothing was loaded: {quote(name)} is quantised with {quote(weight.method)}, and the "
                "module's in another way"
            )
        else:
            nodes[name] = values[name]
    shared = (name for names in values.shared.values() for name in names if name in targets)
    return model.with_tensors(nodes | {name: stored[name] for name in shared})


def _check_scales(model: Model, targets: Mapping[str, Any]) -> None:
    """Codes in a module that has no place for their scales would pass for weights."""
    loaded = {node for name, node in model.stored.items() if name in targets}
    for name, weight in model.quantized.items():
        fits = name in targets and weight.codes.dtype == targets[name].dtype
        if weight.dense_name(name) in targets and not (fits and loaded.issuperset(weight.parts.values())):
            raise PlanError(
                f"nothing was loaded: {quote(name)} is quantised with {quote(weight.method)}, and the "
                "module has no place for its scales. Load the values, into a module of 16 or 32 bits"
            )


def _values_for(model: Model, names: list[str], target: Any) -> Node:
    """The one value of tied names. Where the checkpoint stores it more than once, the copies must agree."""
    dtype = DTYPES[str(target.dtype).removeprefix("torch.")]
    nodes = {casting.cast(n, casting.dequantized(n, model.stored[n], dtype), dtype): n for n in names}
    if (
        len(nodes) > 1
        and len(set(model.with_tensors({n: node for node, n in nodes.items()}).digests().values())) > 1
    ):
        raise PlanError(
            f"nothing was loaded: the module ties {quote_list(names)}, but the checkpoint has different "
            "values for them. Untie them in the module, or keep one with ckpt.select(exclude=...)"
        )
    return next(iter(nodes))


def _materialised(torch: Any, old: Any) -> Any:
    # `empty_like` keeps a memory format, but imports torch's kernels for the meta device, which is slow.
    new = torch.empty(old.shape, dtype=old.dtype, device="cpu")
    if not old.is_contiguous():
        new = torch.empty_like(old, device="cpu")
    if isinstance(old, torch.nn.Parameter):
        new = torch.Tensor._make_subclass(type(old), new, old.requires_grad)
    vars(new).update(vars(old))
    return new


def _is_counter(name: str) -> bool:
    """Checkpoints from before BatchNorm counted its batches are common, and torch accepts them too."""
    return name.rpartition(".")[2] == "num_batches_tracked"


def doubts_about(model: Model) -> list[Note]:
    """The doubts about the model's sources and edits that a module with the right names does not settle."""
    notes = [*(note for each in model.inputs for note in each.notes), *model.notes, *input_notes(model)]
    return in_order(note for note in notes if note.level == "doubt" and note.code not in _SETTLED)


def load_into(model: Model, module: Any, strict: bool, options: Options) -> tuple[Unmatched, list[Note]]:
    # Whoever holds a module has imported torch.
    if (torch := sys.modules.get("torch")) is None or not isinstance(module, torch.nn.Module):
        raise TypeError(f"load_into takes a torch.nn.Module, not a {type(module).__name__}")
    from ckptio._stream.placing import place

    slots, targets = list(_slots(module)), module.state_dict(keep_vars=True)
    held = {id(slot.tensor) for slot in slots}
    for name, target in targets.items():
        _check_fillable(torch, name, target, held)
    model = _as_module_takes_it(model, targets)
    groups = [(names, [name for name in names if name in model.stored]) for names in _ties(targets)]
    absent = [name for names, stored in groups if not stored for name in names]
    unmatched = Unmatched(
        [name for name in absent if not _is_counter(name)],
        [name for name in model.stored if name not in targets],
    )
    _check_scales(model, targets)
    _check_match(model, targets, unmatched, strict)
    options.refuse_doubts(notes := doubts_about(model))
    values = {stored[0]: _values_for(model, stored, targets[stored[0]]) for _, stored in groups if stored}
    # The checkpoint's order is that of its files.
    nodes = model.with_tensors({name: values[name] for name in model.stored if name in values}).prepared()

    counters = [name for name in absent if _is_counter(name) and targets[name].is_meta]
    new = {id(targets[name]): _materialised(torch, targets[name]).zero_() for name in counters}
    new |= {id(targets[name]): _materialised(torch, targets[name]) for name in nodes if targets[name].is_meta}
    with metered(None, "loading", sum(node.nbytes for node in nodes.values())) as meter:
        spoiled = place(nodes, {name: new.get(id(targets[name]), targets[name]) for name in nodes}, meter)
    options.refuse_doubts(spoiled.notes())
    for slot in slots:
        if id(slot.tensor) in new:
            setattr(slot.owner, slot.attribute, new[id(slot.tensor)])

    if unfilled := [slot.name for slot in slots if slot.tensor.is_meta and id(slot.tensor) not in new]:
        text = (
            f"the checkpoint has no values for {quote_list(unfilled)}, so they are still on the meta device"
        )
        notes.append(noted("still-on-meta", text, unfilled))
    return unmatched, in_order([*notes, *spoiled.notes()])
