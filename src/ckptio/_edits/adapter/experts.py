"""Adapters on a mixture's stacked experts, which PEFT calls `target_parameters`."""

from collections.abc import Iterator, Mapping

from ckptio._core.errors import PlanError, quote
from ckptio._core.nodes import Node
from ckptio._edits.adapter.config import LoraConfig
from ckptio._edits.adapter.names import BaseNames
from ckptio._edits.adapter.updates import updated
from ckptio._edits.experts import DOWN, GATE_UP, has_outputs_first, matrix_of
from ckptio._ops import layout

_WRAPPER = ".base_layer"


def parameter_of(module: str, settings: LoraConfig) -> tuple[str, str] | None:
    """The experts' module and the parameter that these factors are for, whose name is not in theirs.

    PEFT wraps the module once for each parameter in turn, so the first is the most deeply nested.
    """
    path = module.replace(_WRAPPER, "")
    targets = settings.target_parameters or ()
    chosen = [name for name in (GATE_UP, DOWN) if any(f".{path}.{name}".endswith(f".{t}") for t in targets)]
    depth = module.count(_WRAPPER)
    return (path, chosen[-1 - depth]) if depth < len(chosen) else None


def _rows(matrix: Node, rows: range) -> Node:
    return layout.narrow(matrix, [rows, range(matrix.shape[1])])


def updated_experts(
    nodes: Mapping[str, Node],
    names: BaseNames,
    path: str,
    parameter: str,
    a: Node,
    b: Node,
    settings: LoraConfig,
) -> Iterator[tuple[str, Node]]:
    rank, scale = settings.rank(f"{path}.{parameter}"), settings.scale(f"{path}.{parameter}")
    if len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or rank < 1 or a.shape[0] % rank:
        raise PlanError(f"the shapes {list(a.shape)} and {list(b.shape)} are not those of rank {rank}")
    count = a.shape[0] // rank
    # An expert has consecutive rows of A, but interleaved columns of B.
    rows_of_a = (_rows(a, range(e * rank, (e + 1) * rank)) for e in range(count))
    columns_of_b = (layout.narrow(b, [range(b.shape[0]), range(e, b.shape[1], count)]) for e in range(count))
    factors = list(zip(rows_of_a, columns_of_b))
    if name := names.find(f"{path}.{parameter}"):
        stack = nodes[name]
        if len(stack.shape) != 3 or stack.shape[0] != count:
            raise PlanError(f"it has {count:,} experts, and the base's {quote(name)} is {list(stack.shape)}")
        turned = has_outputs_first(nodes, name.rpartition(".")[0]) is False
        each = (
            updated(matrix_of(stack, e), *factors[e], scale, turned=turned, rounds_twice=True)
            for e in range(count)
        )
        yield name, layout.concat([layout.reshape(matrix, (1, *matrix.shape)) for matrix in each], 0)
        return
    half = b.shape[0] // 2
    halves = {"gate_proj": range(half), "up_proj": range(half, 2 * half)}
    parts = {DOWN: range(b.shape[0])} if parameter == DOWN else halves
    if names.find(f"{path}.{count}.{DOWN}.weight"):
        raise PlanError(f"it has {count:,} experts, and the base has more")
    for expert, (own_a, own_b) in enumerate(factors):
        for part, rows in parts.items():
            if (name := names.find(wanted := f"{path}.{expert}.{part}.weight")) is None:
                raise PlanError(f"the base has neither {quote(f'{path}.{parameter}')} nor {quote(wanted)}")
            if nodes[name].shape != (len(rows), a.shape[1]):
                raise PlanError(
                    f"its factors do not make the base's {quote(name)}, {list(nodes[name].shape)}"
                )
            own_rows = _rows(own_b, rows)
            yield name, updated(nodes[name], own_a, own_rows, scale, turned=False, rounds_twice=True)
