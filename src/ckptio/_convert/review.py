"""Whether the tensors that are about to be written are a whole model that computes what its source did."""

import re
from collections.abc import Iterator, Mapping

from ckptio._checkpoint import dense, float32
from ckptio._checkpoint.state import State
from ckptio._formats import registry
from ckptio._model.doubts import Doubt
from ckptio._model.dtypes import FLOAT32, DType
from ckptio._model.errors import PlanError, quote_list
from ckptio._model.nodes import Map, Node, Stored, Tiled, View
from ckptio._model.sizes import counted
from ckptio._repo import neighbours, soundness
from ckptio._repo.neighbours import Kind, Kinds
from ckptio._repo.origin import Model

# Loaders make these anew, in their own type.
_NOT_LOADED = re.compile(r"(inv_freq|masked_bias|attn\.bias|attention\.bias)$")


def uncast(node: Node) -> Node:
    return node.inputs[0] if type(node) is Map and node.op == "cast" else node


def _rounded(nodes: Mapping[str, Node], model: Model | None) -> list[str]:
    """The float32 tensors that a cast rounds, if most of the model was in 16 bits already."""
    before = {name: uncast(node) for name, node in nodes.items()}
    writer = registry.named(model.format).writer if model else None
    names = [
        name
        for name, node in before.items()
        if node is not nodes[name] and node.dtype is FLOAT32 and isinstance(node, Stored | View | Tiled)
    ]
    halves = sum(node.count for node in before.values() if node.dtype.unit_bytes == 2) if names else 0
    if halves <= sum(
        node.count for node in before.values() if node.dtype is FLOAT32 and type(node) is not Map
    ):
        return []
    # Where a format has all its vectors in float32, that says nothing about the model.
    return [
        name
        for name in names
        if nodes[name].count > 1
        and not _NOT_LOADED.search(name)
        and not (writer and writer.needs_float32(name, nodes[name].shape))
    ]


def _of_cast(state: State, dtype: DType) -> Iterator[str]:
    dense.check_cast(state, "add --dequantize, or convert it without --cast")
    precise = state.needing_float32(dtype)
    if kept := [
        n
        for n, node in state.nodes.items()
        if n in precise and node.dtype.kind == "float" and node.dtype is not dtype
    ]:
        yield (
            f"the cast keeps {counted(len(kept), 'tensor')} that the model needs in float32: "
            f"{quote_list(kept)}"
        )
    for model, nodes in state.components() if dtype.unit_bytes == 2 else ():
        if not float32.is_in_table(state.readable_config_of(model)) and (names := _rounded(nodes, model)):
            yield Doubt(
                f"the cast rounds {quote_list(names)}, which this 16-bit model has in float32, "
                "perhaps because it "
                "needs to: spare them with --keep"
            )


def _of_source(state: State, kinds: Kinds) -> Iterator[str]:
    for component, model in state.models.items():
        if problem := neighbours.only_a_part(model, kinds[component]):
            raise PlanError(problem)
        yield from (*model.doubts, *soundness.rivals(model, kinds[component]))
        if state.origin and not state.origin.is_repo:
            yield from soundness.named_alone(model, state.nodes.values())
    yield from filter(None, [soundness.empty_parameters(state.nodes)])
    if bare := list(dense.without_scales(state)):
        yield (
            f"{quote_list(bare)} would be quantised codes without their scales: keep those too, or "
            "--dequantize"
        )


def review(state: State, kinds: Kinds, *, is_file: bool) -> Iterator[str]:
    """Notes and doubts. It raises where the result is sure to be wrong."""
    yield from state.notes
    yield from _of_cast(state, state.cast_to) if state.cast_to else ()
    yield from map(Doubt, _of_source(state, kinds))
    if not is_file and state.format and not registry.named(state.format).keeps_module_names:
        yield Doubt(
            f"exporters to {state.format.upper()} rename and transpose weights, so a repo made from "
            "one may not "
            "load as the model that it was"
        )
    side = [file for each in kinds.values() for file, kind in each.items() if kind is Kind.SIDE]
    if is_file and side:
        yield Doubt(
            f"one file leaves out {quote_list(side)}, which the model may need: end the destination with '/'"
        )
    if is_file and (state.own_config is not None or state.borrowed):
        note = "the destination is one file, so the config is not written: end it with '/'"
        yield Doubt(note) if state.borrowed or dense.schemes(state) else note
