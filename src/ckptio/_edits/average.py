"""`ckptio.average`."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce

from ckptio._checkpoint import casting, dense
from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._checkpoint.state import State
from ckptio._model.errors import ArgumentError, PlanError, quote, quote_list
from ckptio._model.nodes import Node
from ckptio._model.sizes import MIB
from ckptio._ops import arithmetic
from ckptio._ops.table import as_arguments
from ckptio._repo.opening import open
from ckptio._storage.urls import Url


def checked_weights(weights: Iterable[float | str] | None, count: int) -> list[float]:
    try:
        numbers = [1.0] * count if weights is None else list(map(float, weights))
    except (TypeError, ValueError):
        raise ArgumentError(f"the weights must be numbers, not {weights!r}") from None
    if len(numbers) != count or not count:
        raise ArgumentError(f"there are {count:,} checkpoints to average, and {len(numbers):,} weights")
    if not math.isfinite(sum(numbers)) or sum(numbers) == 0:
        raise ArgumentError("the weights must be finite, and must not add up to zero")
    return numbers


def _check_alike(first: State, other: State, label: str) -> None:
    if method := dense.method_of(other):
        raise PlanError(f"{label} is quantised with {quote(method)}: add --dequantize to average its values")
    if other.skipped and other is not first:
        raise PlanError(f"{label} has tensors that cannot be read: {quote_list(list(other.skipped))}")
    for how, names in ("lacks", first.nodes.keys() - other.nodes), ("adds", other.nodes.keys() - first.nodes):
        if names:
            raise PlanError(f"{label} {how} {quote_list(sorted(names))}, and names must agree to average")
    for name, node in other.nodes.items():
        if node.dtype.kind == "quantized":
            raise PlanError(f"tensor {quote(name)} of {label} is {node.dtype}: add --dequantize")
        wanted = first.nodes[name]
        if node.shape != wanted.shape or _is_averaged(node) != _is_averaged(wanted):
            raise PlanError(
                f"tensor {quote(name)} is {node.dtype} {list(node.shape)} in {label}, and {wanted.dtype} "
                f"{list(wanted.shape)} in the first"
            )


def _is_averaged(node: Node) -> bool:
    return node.dtype.kind in ("float", "complex")


def _mean(name: str, nodes: Sequence[Node], weights: Sequence[float]) -> Node:
    """Dividing last keeps the average of equal tensors equal to them."""
    largest = max(map(abs, weights))
    terms = [
        node
        if weight == largest
        else arithmetic.elementwise("multiply", [node], as_arguments(weight / largest, 1))
        for node, weight in zip(nodes, weights)
        if weight
    ]
    total = reduce(partial(arithmetic.binary, "add"), terms)
    return casting.cast(
        name,
        arithmetic.elementwise("divide", [total], as_arguments(sum(weights) / largest, 1)),
        nodes[0].dtype,
    )


def _digests(state: State, names: Sequence[str]) -> dict[str, int]:
    import xxhash

    running = {name: xxhash.xxh3_128() for name in names}
    with closing(
        state.with_nodes({name: state.nodes[name] for name in names}).stream(32 * MIB, 8 * MIB, 1)
    ) as filled:
        for parts, buffer in filled:
            for part in parts:
                running[part.name].update(buffer[part.at : part.end])
    return {name: each.intdigest() for name, each in running.items()}


def averaged(states: Sequence[State], weights: Sequence[float]) -> State:
    """The first has the metadata, the config and the other files."""
    first = states[0]
    for number, state in enumerate(states, 1):
        _check_alike(first, state, state.url or f"checkpoint {number}")
    nodes = {
        name: _mean(name, [state.nodes[name] for state in states], weights) if _is_averaged(node) else node
        for name, node in first.nodes.items()
    }
    result = replace(
        first, nodes=nodes, stores=list(dict.fromkeys(s for each in states for s in each.stores))
    )
    # These are counters and indices, which are small, so it is cheap to compare them now.
    others = [name for name, node in nodes.items() if not _is_averaged(node)]
    digests = [_digests(state, others) for state in states] if others else []
    if differing := [name for name in others if any(each[name] != digests[0][name] for each in digests)]:
        note = f"{quote_list(differing)} differ, but are not floats, so the first checkpoint's are kept"
        return result.with_notes(note)
    return result


def average(checkpoints: Iterable[Url | Checkpoint], weights: Iterable[float] | None = None) -> Checkpoint:
    """The weighted mean of checkpoints with the same names and shapes, lazily, in the first one's dtypes.

    Args:
        checkpoints: URLs or checkpoints. The config, the other files and all but floats come from the first.
        weights: One number for each, which are normalised. By default they are equal.

    >>> ckptio.average(["model", "tuned"])["embed.weight"][0].to_numpy()
    array([0.5, 1.5, 2.5], dtype=float32)
    """
    if isinstance(checkpoints, str | Checkpoint):
        raise ArgumentError("average takes a list of checkpoints or URLs")
    given = list(checkpoints)
    numbers = checked_weights(weights, len(given))
    states = [state_of(each if isinstance(each, Checkpoint) else open(each)) for each in given]
    return from_state(averaged(states, numbers))
