"""The order of a model's `named_parameters()`, from its stored names and `_tables/orders.zip`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ckptio import _tables

LAYER = ["weight", "bias"]
"""What a module holds if the table does not say."""
_DEEPEST = 40
_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


class ModuleParameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    is_joined: bool = False
    """Whether it is stored as several tensors, as experts are. Its `shape` is then only its size."""
    is_decayed: bool = True
    is_frozen: bool = False


class ParameterOrder(Struct):
    """How one version of transformers builds one model type. In its names, # stands for a number."""

    classes: list[str]
    """Those for which the rest gives the true order."""
    modules: dict[str, list[list[str]]]
    """Each module's own tensors and then its children, in order, as each class and setting has them."""
    in_memory: dict[str, str] = {}
    """The stored tensors that have another name once they are loaded. It keeps their first numbers."""
    undecayed: frozenset[str] = frozenset()
    """The parameters of the Trainer's second group, but for the biases."""
    frozen: frozenset[str] = frozenset()
    buffers: frozenset[str] = frozenset()


def outline(name: str) -> str:
    return _NUMBER.sub("#", name)


def orders_of(model_type: str) -> dict[str, ParameterOrder]:
    """By major version of transformers."""
    return msgspec.convert(_tables.entry("orders", model_type) or {}, dict[str, ParameterOrder])


class _Unknown(Exception):
    pass


def _in_order(order: ParameterOrder, module: str, tree: dict[str, Any]) -> Iterator[str]:
    children = {outline(child) for child in tree}
    chains = (chain for chain in order.modules.get(outline(module), [LAYER]) if children.issubset(chain))
    ways = {tuple(child for child in chain if child in children) for chain in chains}
    if len(ways) != 1:
        raise _Unknown
    place = ways.pop().index
    for child in sorted(tree, key=lambda child: (place(outline(child)), len(child), child)):
        name = f"{module}.{child}" if module else child
        yield from _in_order(order, name, tree[child]) if tree[child] else [name]


def parameters(order: ParameterOrder, shapes: Mapping[str, tuple[int, ...]]) -> list[ModuleParameter] | None:
    """The parameters that the stored tensors are. None if the table has not seen such a module."""
    parts: dict[str, list[str]] = defaultdict(list)
    for name in shapes:
        if "#" in name or name.count(".") > _DEEPEST:
            return None
        loaded = order.in_memory.get(outline(name))
        if (loaded or outline(name)) not in order.buffers:
            parts[loaded.replace("#", "{}").format(*_NUMBER.findall(name)) if loaded else name].append(name)
    tree: dict[str, Any] = {}
    for name in parts:
        branch = tree
        for word in name.split("."):
            branch = branch.setdefault(word, {})

    def parameter(name: str) -> ModuleParameter:
        is_decayed = outline(name) not in order.undecayed and not name.endswith(".bias")
        stored, flags = parts[name], (is_decayed, outline(name) in order.frozen)
        if len(stored) == 1:
            return ModuleParameter(stored[0], shapes[stored[0]], False, *flags)
        return ModuleParameter(name, (sum(math.prod(shapes[each]) for each in stored),), True, *flags)

    try:
        names = list(_in_order(order, "", tree))
    except _Unknown:
        return None
    return list(map(parameter, names)) if parts.keys() == set(names) else None
