"""The two ways in which a repo stores a mixture's experts: a matrix for each, or stacked in one tensor."""

from collections.abc import Container, Mapping

from ckptio._core.nodes import Node
from ckptio._ops import layout

GATE_UP, DOWN = "gate_up_proj", "down_proj"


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


def split_experts(nodes: Mapping[str, Node], kept: Container[str]) -> tuple[dict[str, Node], list[str]]:
    """The tensors with a matrix for each expert, as in quantised repos, and the stacks that are left."""
    result: dict[str, Node] = {}
    stacked = []
    for name, node in nodes.items():
        module, _, last = name.rpartition(".")
        is_stack = len(node.shape) == 3 and "expert" in module.rpartition(".")[2]
        is_kept = any(f"{module}.{each}" in kept for each in (GATE_UP, DOWN))
        has_bias = f"{module}.{DOWN}_bias" in nodes
        if not is_stack or is_kept or has_bias or not has_outputs_first(nodes, module):
            result[name] = node
            stacked += [name] if is_stack else []
            continue
        half = node.shape[1] // 2
        parts = {DOWN: None} if last == DOWN else {"gate_proj": range(half), "up_proj": range(half, 2 * half)}
        for expert in range(node.shape[0]):
            result |= {
                f"{module}.{expert}.{p}.weight": matrix_of(node, expert, rows) for p, rows in parts.items()
            }
    return result, stacked
