"""A quantised model's true values: the dense model, and what can stand in for its codes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ckptio._checkpoint import casting
from ckptio._checkpoint.state import State
from ckptio._model.dtypes import DType
from ckptio._model.errors import PlanError, quote, quote_list
from ckptio._model.nodes import Map, Node
from ckptio._quant.scheme import FILES, METADATA_KEYS, METHODS, Scheme, without_scheme
from ckptio._quant.weights import CODE_DTYPES, UNUSED, Weight, all_weights, stray_scales


def schemes(state: State) -> list[Scheme]:
    return [scheme for model, _ in state.components() if (scheme := state.scheme_of(model))]


def weights_in(state: State) -> dict[str, Weight]:
    """The quantised weights, by their present names."""
    weights = all_weights(state.scales)
    return {name: weights[node] for name, node in state.nodes.items() if node in weights} if weights else {}


def method_of(state: State) -> str | None:
    methods = [scheme.method for scheme in schemes(state)]
    return methods[0] if methods else next((weight.method for weight in weights_in(state).values()), None)


def check_cast(state: State, remedy: str) -> None:
    """Refuse a checkpoint in which a cast has changed codes or scales."""
    cast = {node.inputs[0] for node in state.nodes.values() if type(node) is Map and node.op == "cast"}
    found = [(scheme.method, f"see {scheme.file}") for scheme in schemes(state)]
    for weight in all_weights(state.scales).values() if cast and not found else ():
        if weight.codes in cast or not cast.isdisjoint(weight.parts.values()):
            found.append((weight.method, f"it has {quote_list(list(weight.parts))}"))
    for method, evidence in found[:1]:
        raise PlanError(
            f"the model is quantised with {quote(method)} ({evidence}), and a cast would part the weights "
            f"from their scales: {remedy}"
        )


def _is_unused(name: str, node: Node, scheme: Scheme) -> bool:
    """The KV cache's scales belong to no weight. Some dense models have a learnt vector of such a name."""
    is_expected = node.count == 1 or bool(scheme.settings.get("kv_cache_scheme"))
    return is_expected and UNUSED.fullmatch(name.rpartition(".")[2]) is not None


def dequantized(state: State, dtype: Callable[[str], DType], blocks: DType) -> State:
    """`dtype` gives the type for a weight with separate scales, and `blocks` is that for GGUF's types."""
    declared, weights = schemes(state), weights_in(state)
    if not declared and not weights:
        return state.with_nodes({n: casting.dequantized(n, node, blocks) for n, node in state.nodes.items()})
    for model, _ in state.components():
        state.config_of(model)  # a damaged config, which opening overlooks, is the cause to name here
    if state.cast_to:
        check_cast(state, "dequantize it before the cast")
    spent = {
        node for each in all_weights(state.scales).values() for node in (*each.parts.values(), *each.unused)
    }
    nodes: dict[str, Node] = {}
    for name, node in state.nodes.items():
        if weight := weights.get(name):
            dense_name = weight.dense_name(name)
            if dense_name in nodes or (dense_name != name and dense_name in state.nodes):
                raise PlanError(f"cannot dequantize tensor {quote(name)}: there is a {quote(dense_name)} too")
            nodes[dense_name] = casting.cast(name, weight.values, dtype(name))
        elif (
            node not in spent
            and name != "scaled_fp8"
            and not any(_is_unused(name, node, s) for s in declared)
        ):
            nodes[name] = casting.dequantized(name, node, blocks)
    _check_nothing_is_left(nodes, declared)
    dense = replace(
        state,
        nodes=nodes,
        own_config=state.own_config and without_scheme(state.own_config),
        is_dequantized=True,
        scales=(),
        dropped_files=state.dropped_files.union(FILES),
    )
    return dense.with_metadata({k: v for k, v in state.metadata.values.items() if k not in METADATA_KEYS})


def _check_nothing_is_left(nodes: dict[str, Node], declared: list[Scheme]) -> None:
    for scheme in declared:
        if scheme.method not in METHODS:
            codes = [name for name, node in nodes.items() if node.dtype in CODE_DTYPES] or list(nodes)
            raise PlanError(
                f"cannot dequantize {quote_list(codes, 1)}: ckptio does not read the method "
                f"{quote(scheme.method)} (see {scheme.file})"
            )
    if strays := list(stray_scales(nodes)):
        raise PlanError(f"cannot dequantize: {quote_list(strays)} has no quantised weight that ckptio knows")


class TrueValues(NamedTuple):
    values: dict[str, Node]
    """Of the weights that keep their name and shape."""
    notes: dict[str, str]
    """For the other tensors of codes."""


def true_values(state: State) -> TrueValues:
    found = TrueValues({}, {})
    for name, weight in weights_in(state).items():
        try:
            found.values[name] = weight.in_place()
        except PlanError as error:
            found.notes[name] = f"{weight.method} codes, not values: {error}"
    return found


def without_scales(state: State) -> Iterator[str]:
    """The names of the weights whose scales are not all among the tensors."""
    weights = weights_in(state)
    present = set(state.nodes.values()) if weights else set()
    for name, weight in weights.items():
        if not weight.parts or not present.issuperset(weight.parts.values()):
            yield name
