"""Translating tensors to and from the names and layouts of transformers, by the maps in `_tables/names`."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from ckptio import _tables
from ckptio._core.errors import PlanError, quote
from ckptio._core.nodes import Node
from ckptio._ops import layout
from ckptio._repo.model import Model

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


class Rule(Struct, array_like=True):
    """A regex and its replacement, and how the tensors that it matches are laid out."""

    pattern: str
    replacement: str
    layout: Literal["", "kernel", "squeezed"] = ""


class NameMap(Struct, forbid_unknown_fields=True):
    """How one format names transformers' weights: by `modules`, or by `rules`, which go only one way."""

    modules: dict[str, str] = {}
    """transformers' name for each of the format's modules, with # for a layer's number."""
    rotary: list[str] = []
    """Its modules whose rows rotate in neighbouring pairs, where transformers pairs the halves of a head."""
    dropped: str = ""
    """A regex for the tensors, of either side, that the other side computes for itself."""
    rules: list[Rule] = []
    """They are applied in turn."""
    model_types: dict[str, list[Rule]] = {}
    """Those on which the rules have been tried, each with the further rules that it needs."""
    classes: dict[str, str] = {}
    """transformers' names for the classes that a config may call otherwise."""
    own_heads: list[str] | None = None
    """If given, only these model types can have a head apart from the embedding, whatever a config says."""
    sign: str = ""
    """A regex that finds something only in names to which the rules have not been applied."""
    group: str = ""
    """A regex for the part of a name in which the copies of one tensor differ."""
    scope: str = ""
    """A regex whose group spells the class that saved a tensor."""


class Translation(NamedTuple):
    nodes: dict[str, Node]
    """In the source's order."""
    old_names: dict[str, str]
    """What each of the `nodes` was called."""
    unknown: list[str]
    """Those that the map has no name for, and that keep their own."""


@cache
def name_map(format: str) -> NameMap | None:
    """The map of the format with this name, if it has one."""
    try:
        return msgspec.convert(_tables.load(f"names/{format}"), NameMap)
    except FileNotFoundError:
        return None


def main_dtype(model: Model) -> str:
    """The type for a translated model's config: that of a cast, or else that of its largest tensor."""
    largest = max(model.stored.values(), key=lambda node: node.count, default=None)
    return str(model.dtype or (largest.dtype if largest else ""))


def _permuted(name: str, node: Node, head_dim: int, *, to_halves: bool) -> Node:
    """The rows of each head, from (0, 1, 2, 3...) to (0, 2... 1, 3...), or back."""
    if not node.shape or head_dim <= 0 or head_dim % 2 or node.shape[0] % head_dim:
        raise PlanError(
            f"tensor {quote(name)} has the shape {list(node.shape)}, "
            f"whose rows are not rotary heads of size {head_dim}"
        )
    rows, *rest = node.shape
    pairs = (head_dim // 2, 2) if to_halves else (2, head_dim // 2)
    heads = layout.reshape(node, (rows // head_dim, *pairs, *rest))
    return layout.reshape(layout.transpose(heads, (0, 2, 1, *range(3, len(heads.shape)))), node.shape)


def _by_rules(name: str, node: Node, rules: list[Rule]) -> tuple[str, Node]:
    for rule in rules:
        name, count = re.subn(rule.pattern, rule.replacement, name)
        if count and rule.layout == "kernel":  # A convolution's height and width keep their order.
            rank = len(node.shape)
            node = layout.transpose(node, (3, 2, 0, 1) if rank == 4 else tuple(reversed(range(rank))))
        elif count and rule.layout == "squeezed" and node.shape[:1] == (1,):
            node = layout.reshape(node, node.shape[1:])
    return name, node


def translated(
    nodes: Mapping[str, Node],
    names: NameMap,
    *,
    to_transformers: bool,
    head_dim: int | None = None,
    model_type: str = "",
) -> Translation:
    """The tensors under the other side's names. With a `head_dim`, the rotary ones are permuted too."""
    modules = names.modules if to_transformers else {ours: theirs for theirs, ours in names.modules.items()}
    rules = [*names.rules, *names.model_types.get(model_type, ())] if to_transformers else []
    result = Translation({}, {}, [])
    for old, node in nodes.items():
        if names.dropped and re.fullmatch(names.dropped, old):
            continue
        module, _, parameter = old.rpartition(".")
        outline = _LAYER.sub("#", module, 1)
        if rules:
            new, node = _by_rules(old, node, rules)
        elif "#" in module or outline not in modules or parameter not in ("weight", "bias"):
            result.unknown.append(new := old)
        else:
            new = f"{modules[outline].replace('#', ''.join(_LAYER.findall(module)))}.{parameter}"
            if head_dim is not None and (outline if to_transformers else modules[outline]) in names.rotary:
                node = _permuted(old, node, head_dim, to_halves=to_transformers)
        first = result.old_names.setdefault(new, old)
        is_copy = first == old or re.sub(names.group, "", first) == re.sub(names.group, "", old)
        if result.nodes.setdefault(new, node).shape != node.shape or not is_copy:
            raise PlanError(f"both {quote(first)} and {quote(old)} would be named {quote(new)}")
    return result
