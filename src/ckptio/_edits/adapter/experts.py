"""Factors for a parameter and not a layer, which PEFT calls `target_parameters`: mostly stacked experts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._edits.adapter.chunks import cut
from ckptio._edits.adapter.config import LoraConfig
from ckptio._edits.adapter.names import BaseNames
from ckptio._edits.adapter.roles import WRAPPED
from ckptio._edits.adapter.updates import joined, rows_of, updated
from ckptio._edits.experts import matrix_of
from ckptio._ops import layout
from ckptio._repo.architectures import layouts
from ckptio._repo.module_names import Naming

# The order in which modules declare them.
_ORDER = """weight gate_up_proj gate_up_proj_bias gate_proj up_proj w1 v1 down_proj down_proj_bias
    w2""".split()  # noqa: SIM905
_MOST_KINDS, _MOST_EXPERTS = 64, 65_536


class Parameter(NamedTuple):
    path: str
    whole: str | None
    """The stored name, unless each expert has matrices of its own."""
    experts: str = ""
    """If it has, what comes before an expert's number in their names."""
    layers: Sequence[str] = ()
    """The layers whose rows make up one expert's matrix."""


class Parameters:
    """The base's tensors that an adapter names as parameters, which need not be stored under those names."""

    def __init__(self, nodes: Mapping[str, Node], names: BaseNames, naming: Naming, settings: LoraConfig):
        self._nodes, self._names, self._types, self._settings = nodes, names, set(naming.types), settings
        self._words = sorted({each.rpartition(".")[2] for each in settings.target_parameters or ()})
        if len(self._words) > _MOST_KINDS:
            raise PlanError(f"its config has over {_MOST_KINDS} kinds of target_parameters")
        self._seen_turned: set[bool] = set()

    def _stored(self, module: str, word: str) -> Parameter | None:
        path = f"{module}.{word}"
        for layers in layouts().stacks.get(word, ()):
            ending = f"0.{layers[0]}.weight"
            if (first := self._names.find(f"{module}.{ending}")) and first.endswith(ending):
                return Parameter(path, None, first.removesuffix(ending), layers)
        return Parameter(path, whole) if (whole := self._names.find(path)) else None

    def of(self, wrapper: str) -> Parameter | None:
        """The parameter that this module's factors are for, whose name is not in theirs.

        PEFT wraps the module once for each parameter in turn, so the first is the most deeply nested.
        """
        module, depth = wrapper.replace(WRAPPED, ""), wrapper.count(WRAPPED)
        words = [word for word in self._words if self._settings.targets(f"{module}.{word}")]
        found = {word: each for word in words if (each := self._stored(module, word))}
        if len(found) > 1 and not found.keys() <= set(_ORDER):
            raise PlanError(f"its names do not say which of {quote_list(list(found))} its factors are for")
        ordered = sorted(found, key=_ORDER.index) if len(found) > 1 else list(found)
        return found[ordered[-1 - depth]] if depth < len(ordered) else None

    def _matrices(self, parameter: Parameter, expert: int) -> list[str]:
        names = (f"{parameter.experts}{expert}.{layer}.weight" for layer in parameter.layers)
        return [name for name in names if name in self._nodes]

    def _shape(self, parameter: Parameter) -> tuple[int, ...]:
        """That of one expert's matrix."""
        if parameter.whole:
            return self._nodes[parameter.whole].shape[1:]
        shapes = [self._nodes[name].shape for name in self._matrices(parameter, 0)]
        return (sum(shape[0] for shape in shapes), shapes[0][1]) if {*map(len, shapes)} == {2} else ()

    def as_stored(self, path: str, node: Node) -> dict[str, Node]:
        """A tensor that was saved whole: as it is, or as the base's matrices for each of its experts."""
        own = self._stored(*path.rpartition(".")[::2]) if len(node.shape) == 3 else None
        if own is None or own.whole:
            return {path: node}
        names = [
            name for e in range(min(node.shape[0], _MOST_EXPERTS) + 1) for name in self._matrices(own, e)
        ]
        if node.shape[1:] != self._shape(own) or len(names) != node.shape[0] * len(own.layers):
            raise PlanError(
                f"its {quote(path)} has the shape {list(node.shape)}, and the base's experts do not"
            )
        return cut(node, names)

    def is_stack(self, parameter: Parameter) -> bool:
        return len(self._shape(parameter)) == 2

    def observe(self, parameter: Parameter, a: Node) -> None:
        """A stack that is not square shows which way round this adapter has the factors of all."""
        if self.is_stack(parameter) and self._types.isdisjoint(layouts().turned_on_disk):
            rows, columns = self._shape(parameter)
            self._seen_turned |= {a.shape[1:] == (rows,)} if rows != columns else set()

    def _is_turned(self) -> bool:
        """Whether the update of a square stack is the transpose of B times A."""
        if len(self._seen_turned) == 1:
            return True in self._seen_turned
        # PEFT has recorded its version since 0.18. Up to then, every update was the transpose.
        version = tuple(map(int, re.findall(r"\d{1,9}", self._settings.peft_version or "")[:3]))
        if version < (0, 19):
            return True
        is_transposed = not self._types.isdisjoint(layouts().transposed)
        # 0.19.0 swapped the factors for the other kind of stack than its successors do.
        return is_transposed != (version == (0, 19, 0))

    def updated(self, parameter: Parameter, a: Node, b: Node) -> Iterator[tuple[str, Node]]:
        """The stored tensors of a stack, each with its update."""
        rank, shape = self._settings.rank(parameter.path), self._shape(parameter)
        if len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or rank < 1 or a.shape[0] % rank or not a.count:
            raise PlanError(f"the shapes {list(a.shape)} and {list(b.shape)} are not those of rank {rank}")
        made, count, scale = (
            (b.shape[0], a.shape[1]),
            a.shape[0] // rank,
            self._settings.scale(parameter.path),
        )
        if count > _MOST_EXPERTS:
            raise PlanError(f"its factors are for {count:,} experts, which no model has")
        if shape not in (made, made[::-1]) or 0 in shape:
            raise PlanError(f"its factors do not make the base's experts, of the shape {list(shape)}")
        is_turned = self._is_turned() if made == made[::-1] else shape != made

        def factors(expert: int) -> tuple[Node, Node]:
            # An expert has consecutive rows of A, but interleaved columns of B.
            own_a = rows_of(a, range(expert * rank, (expert + 1) * rank))
            own_b = layout.narrow(b, [range(b.shape[0]), range(expert, b.shape[1], count)])
            if is_turned:
                return layout.transpose(own_b, (1, 0)), layout.transpose(own_a, (1, 0))
            return own_a, own_b

        if name := parameter.whole:
            if (stack := self._nodes[name]).shape[0] != count:
                raise PlanError(
                    f"it has {count:,} experts, and the base's {quote(name)} is {list(stack.shape)}"
                )
            each = (updated(matrix_of(stack, e), *factors(e), scale, turned=False) for e in range(count))
            yield name, joined([layout.reshape(matrix, (1, *shape)) for matrix in each])
            return
        if self._matrices(parameter, count):
            raise PlanError(f"it has {count:,} experts, and the base has more")
        height = shape[0] // len(parameter.layers)
        for expert in range(count):
            own_a, own_b = factors(expert)
            if len(names := self._matrices(parameter, expert)) < len(parameter.layers):
                raise PlanError(f"it has {count:,} experts, and the base lacks some of expert {expert:,}")
            for place, name in enumerate(names):
                rows = rows_of(own_b, range(place * height, (place + 1) * height))
                yield name, updated(self._nodes[name], own_a, rows, scale, turned=False)
