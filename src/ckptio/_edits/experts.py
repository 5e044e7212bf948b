"""The two ways in which a repo stores a mixture's experts: a matrix for each, or stacked in one tensor."""

import re
from collections.abc import Collection, Mapping

from ckptio._core.errors import PlanError, quote
from ckptio._core.nodes import Node
from ckptio._ops import layout

GATE_UP, DOWN = "gate_up_proj", "down_proj"
LLAMA4 = frozenset({"llama4", "llama4_text"})
# Far more than any model has. A tiny file can describe any number, and each becomes several tensors.
_MOST_EXPERTS = 4096
_EXPERT = re.compile(r"(.*\.experts)\.(expert_)?\d+\.")
_STACK = re.compile(r"(.*?)\.(experts\..*|((gate|up|down|gate_up)_proj|(in|out)put_linear)\.weight)")


def matrix_of(stack: Node, expert: int, rows: range | None = None) -> Node:
    box = range(expert, expert + 1), rows or range(stack.shape[1]), range(stack.shape[2])
    return layout.reshape(layout.narrow(stack, box), (len(box[1]), len(box[2])))


def has_outputs_first(nodes: Mapping[str, Node], module: str) -> bool | None:
    """Whether a stack is `[experts, outputs, inputs]`. gpt-oss and Llama 4 have inputs first."""
    match [nodes[name].shape if (name := f"{module}.{each}") in nodes else () for each in (GATE_UP, DOWN)]:
        case [(_, rows, columns), (_, down_rows, down_columns)]:
            if (rows, columns) == (2 * down_columns, down_rows):
                return True
            return False if (rows, columns) == (down_columns, 2 * down_rows) else None
    return None


def module_of_expert(name: str) -> str | None:
    """The module of all of a layer's routed experts, if this tensor is one expert's."""
    match = _EXPERT.match(name)
    return match and match[1]


def stacks_in(nodes: Mapping[str, Node]) -> dict[str, str]:
    """Each tensor that holds a layer of all the experts, with what the loaders call the experts' module."""
    # DBRX has its experts one below another, in a matrix.
    names = (name for name, node in nodes.items() if len(node.shape) == 3 or ".experts.mlp." in name)
    return {name: f"{match[1]}.experts" for name in names if (match := _STACK.fullmatch(name))}


def split(
    nodes: Mapping[str, Node], module: str, layers: Collection[str], *, may_turn: bool
) -> dict[str, dict[str, Node]]:
    """The matrices of each of a module's stacks. There are none unless the stacks have the usual form.

    `layers` are the model's names for an expert's layers. With `may_turn`, a stack may have its inputs first.
    """
    gate, up, down = ("w1", "w3", "w2") if "w1" in layers else ("gate_proj", "up_proj", DOWN)
    is_gated = f"{module}.{GATE_UP}" in nodes
    parts: dict[str, tuple[str, ...]] = (
        {f"{module}.{GATE_UP}": (gate, up)} if is_gated else {f"{module}.up_proj": (up,)}
    )
    parts[f"{module}.{DOWN}"] = (down,)
    outputs_first = has_outputs_first(nodes, module) if is_gated else True
    has_values = all(name in nodes and len(nodes[name].shape) == 3 and nodes[name].count for name in parts)
    is_usual = outputs_first or (may_turn and outputs_first is False)
    if not has_values or not is_usual or f"{module}.{DOWN}_bias" in nodes:
        return {}
    result: dict[str, dict[str, Node]] = {}
    for name, own in parts.items():
        stack = nodes[name] if outputs_first else layout.transpose(nodes[name], (0, 2, 1))
        count, rows = stack.shape[0], stack.shape[1] // len(own)
        if count > _MOST_EXPERTS:
            raise PlanError(f"{quote(name)} has {count:,} experts, and ckptio splits up to {_MOST_EXPERTS:,}")
        result[name] = {
            f"{module}.{expert}.{layer}.weight": matrix_of(stack, expert, range(at * rows, (at + 1) * rows))
            for expert in range(count)
            for at, layer in enumerate(own)
        }
    return result


def stacked(matrices: Mapping[str, Node], module: str) -> dict[str, Node] | None:
    """The two stacks for all the tensors of a module's experts, or None unless those have the usual form."""
    count, stacks = len(matrices) // 3, {}
    for stack, layers in ((GATE_UP, ("gate_proj", "up_proj")), (DOWN, (DOWN,))):
        names = [f"{module}.{expert}.{layer}.weight" for expert in range(count) for layer in layers]
        found = [matrices[name] for name in names if name in matrices]
        if len(found) < len(names) or len(matrices) % 3 or len({(n.dtype, n.shape) for n in found}) != 1:
            return None
        rows, columns = found[0].shape
        halves = [layout.reshape(node, (1, rows, columns)) for node in found]
        experts = [
            layout.concat(halves[at : at + len(layers)], 1) for at in range(0, len(found), len(layers))
        ]
        stacks[f"{module}.{stack}"] = layout.concat(experts, 0)
    return stacks


def as_llama4_has_them(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """The tensors with all experts stacked, inputs first. Only a quantised Llama 4 has a matrix for each."""
    modules: dict[str | None, dict[str, Node]] = {}
    for name, node in nodes.items():
        modules.setdefault(module_of_expert(name), {})[name] = node
    result = modules.pop(None, {})
    for module, own in modules.items():
        stacks = stacked(own, str(module))
        result |= (
            {name: layout.transpose(node, (0, 2, 1)) for name, node in stacks.items()} if stacks else own
        )
    return result
