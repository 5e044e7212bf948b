"""Telling which parameter each of an optimizer's numbers stands for, or refusing to."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.layer_order import in_layer_order
from ckptio._core.nodes import Node, first_names
from ckptio._core.sizes import counted
from ckptio._repo.architectures import architecture_of
from ckptio._repo.config import Json
from ckptio._repo.parameters import ModuleParameter, orders_of, parameters
from ckptio._repo.training import NOT_LEARNT

Shapes = set[tuple[int, ...]]
"""Those of one parameter's state. It has none if it never got a gradient."""
Groups = list[list[ModuleParameter]]

# Who is in the decayed group: by the Trainer's rule, and by those of most hand-written loops.
_SPLITS: tuple[Callable[[ModuleParameter], bool], ...] = (
    lambda each: each.is_decayed,
    lambda each: each.is_joined or len(each.shape) > 1,
    lambda each: not each.name.endswith("bias"),
)


def unsure(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"the optimizer's state is numbered, and ckptio cannot be sure of the names: {reason}. Open its file "
        "with ckptio.open for the numbers. An optimizer saves the names if it is given named_parameters()"
    )


def by_table(nodes: Mapping[str, Node], config: Json | None) -> list[list[ModuleParameter]]:
    """The parameters in each order that transformers is known to have for this config."""
    architecture = config and architecture_of(config, needs_head=False, takes_any_class=False)
    # A repo's own code may build a model of a known type in any order.
    if not config or not architecture or config.get("auto_map"):
        return []
    orders = orders_of(config["model_type"])
    major = str(config.get("transformers_version")).partition(".")[0]
    known = {key: each for key, each in orders.items() if architecture.name in each.classes}
    if major.isdecimal() and major not in known:
        return []
    shapes, same = {name: node.shape for name, node in nodes.items()}, first_names(nodes)
    # Some writers store a copy of a tied weight.
    copies = {name: names[0] for names in architecture.ties for name in names[1:]}
    found = filter(None, (parameters(order, shapes) for order in known.values()))
    return [_untied(order, ties) for order in found for ties in (same, copies)]


def _untied(order: list[ModuleParameter], ties: Mapping[str, str]) -> list[ModuleParameter]:
    """Each parameter once, where it first comes."""
    first: dict[str, ModuleParameter] = {}
    for each in order:
        first.setdefault(ties.get(each.name, each.name), each)
    return list(first.values())


def _is_buffer(name: str, node: Node) -> bool:
    is_bias = name.endswith(".bias") and len(node.shape) == 1  # Other biases of attention are masks.
    return name.endswith(("running_mean", "running_var")) or bool(NOT_LEARNT.search(name) and not is_bias)


def as_saved(nodes: Mapping[str, Node]) -> list[list[ModuleParameter]]:
    """The order of a state dict that has only well-known buffers, if its file can be trusted to have kept it.

    Names in the alphabet's order may have been sorted. Then only their numbers tell two of one shape apart.
    """
    names = list(nodes)
    by_layer = in_layer_order(by_alphabet := sorted(names))
    is_sorted = names in (by_alphabet, by_layer)
    order = [
        ModuleParameter(name, node.shape, is_decayed=len(node.shape) > 1)
        for name in (by_layer if is_sorted else names)
        if (node := nodes[name]).dtype.kind in ("float", "complex") and not _is_buffer(name, node)
    ]
    order = _untied(order, first_names(nodes))
    kinds = {(each.shape, re.sub(r"[0-9]+", "#", each.name)) for each in order}
    return [] if is_sorted and len(kinds) > len(dict(kinds)) else [order]


def _groupings(order: list[ModuleParameter], count: int) -> Iterator[Groups]:
    for given in (order, [each for each in order if not each.is_frozen]):
        if count == 1:
            yield [given]
        for is_first in _SPLITS if count == 2 else ():
            pair = [[each for each in given if is_first(each) == wanted] for wanted in (True, False)]
            yield from (pair, pair[::-1])


def _fits(parameter: ModuleParameter, state: Shapes) -> bool:
    shape, state = parameter.shape, state - {()}
    if not state:
        return True
    if parameter.is_joined:
        # Adafactor keeps only the means of rows and of columns.
        ends = min(state), max(state)
        sizes = {math.prod(rows) * columns[-1] for rows, columns in (ends, ends[::-1])}
        return shape[0] in {*map(math.prod, state), *sizes}
    factored = [{shape[:-1], shape[:-2] + shape[-1:]}, {(*shape[:-1], 1), (*shape[:-2], 1, *shape[-1:])}]
    return shape in state or (len(shape) > 1 and any(each <= state for each in factored))


def _misfit(groups: Groups, states: Sequence[Sequence[Shapes]]) -> tuple[int, str] | None:
    """How far the two agree, and where they do not."""
    if (sizes := list(map(len, states))) != list(map(len, groups)):
        total = sum(map(len, groups))
        if total == sum(sizes):
            return -1, f"its groups of {sizes[0]:,} and {sizes[1]:,} parameters are not the usual two"
        return -2, (
            f"it has {counted(sum(sizes), 'parameter')} and the model has {total:,}, as when some are frozen"
        )
    pairs = (pair for group, state in zip(groups, states) for pair in zip(group, state))
    for at, (parameter, state) in enumerate(pairs):
        if not _fits(parameter, state):
            return at, f"state of the shape {list(max(state))} lies where {quote(parameter.name)} should be"
    return None


def names_of(states: Sequence[Sequence[Shapes]], orders: list[list[ModuleParameter]]) -> list[str]:
    """The name of each parameter in each group in turn, if every order that fits the shapes gives it."""
    if len(states := [group for group in states if group]) > 2:
        raise unsure(f"it has {len(states)} groups of parameters, and only one or two are usual")
    if not any(state - {()} for group in states for state in group):
        raise unsure("none of it has a shape to check them by")
    tried = [(each, _misfit(each, states)) for order in orders for each in _groupings(order, len(states))]
    if not (fitting := [groups for groups, misfit in tried if misfit is None]):
        raise unsure(max(misfit for _, misfit in tried if misfit)[1])
    # Some loops sort each group by name, which puts layer 10 before layer 2.
    rivals = ([sorted(group) for group in groups] for groups in fitting)
    fitting += [groups for groups in rivals if _misfit(groups, states) is None]
    first, *others = ([each.name for group in groups for each in group] for groups in fitting)
    for a, b in (pair for other in others for pair in zip(first, other)):
        if a != b:
            raise unsure(f"{quote(a)} and {quote(b)} have one shape, and either may have come first")
    return first
