"""Stored tensors that hold several of an adapter's layers, as equal runs of rows."""

import re
from collections.abc import Collection, Iterator, Mapping
from math import prod

from ckptio._core.nodes import Node
from ckptio._edits.adapter.updates import joined, rows_of
from ckptio._edits.experts import DOWN, GATE_UP, has_outputs_first
from ckptio._ops import layout
from ckptio._repo.architectures import layouts
from ckptio._repo.module_names import Naming

_OF_EXPERT = re.compile(r"\.experts\.\d+\.(\w+)$")
_FEW_EXPERTS = 1024


def _joined_layers(nodes: Mapping[str, Node], naming: Naming) -> Iterator[tuple[str, list[str]]]:
    """What transformers cuts as it loads, such as one matrix for query, key and value."""
    rules = [rule for kind in sorted(set(naming.types)) for rule in layouts().chunks.get(kind, ())]
    for name in nodes if rules else ():
        path = naming.in_memory(name)
        for regex, parts in rules:
            if match := re.search(rf"{regex}(?!\w)", path):
                yield name, [path.replace(match[0], part, 1) for part in parts]
                break


def _stacks(nodes: Mapping[str, Node], modules: Collection[str]) -> Iterator[tuple[str, list[str]]]:
    """Stacks of experts, where the adapter has factors for each expert, as under transformers 4."""
    words = {match[1] for module in modules if (match := _OF_EXPERT.search(module))}
    for name, node in nodes.items() if words else ():
        module, _, last = name.rpartition(".")
        if last in (GATE_UP, DOWN) and has_outputs_first(nodes, module):
            layers = next((each for each in layouts().stacks[last] if words.intersection(each)), [])
            experts = range(node.shape[0] if node.shape[0] <= max(len(modules), _FEW_EXPERTS) else 0)
            yield name, [f"{module}.{expert}.{layer}.weight" for expert in experts for layer in layers]


def _flat(node: Node) -> Node:
    return layout.reshape(node, (prod(node.shape[:2]), node.shape[2])) if len(node.shape) == 3 else node


def chunks_in(nodes: Mapping[str, Node], naming: Naming, modules: Collection[str]) -> dict[str, list[str]]:
    """Each such tensor, with the names of its parts. `modules` are those that the adapter has factors for."""
    found = (*_joined_layers(nodes, naming), *_stacks(nodes, modules))
    return {
        name: parts
        for name, parts in found
        if parts and nodes[name].shape and nodes[name].count and not _flat(nodes[name]).shape[0] % len(parts)
    }


def cut(node: Node, parts: list[str]) -> dict[str, Node]:
    rows = (flat := _flat(node)).shape[0] // len(parts)
    return {part: rows_of(flat, range(n * rows, (n + 1) * rows)) for n, part in enumerate(parts)}


def rejoined(whole: Node, parts: list[Node]) -> Node:
    return layout.reshape(joined(parts), whole.shape)
