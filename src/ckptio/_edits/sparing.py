"""Which of a model's weights to quantise, and the layout of its experts that both loaders take."""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from ckptio._core.dtypes import DTYPES
from ckptio._core.errors import PlanError, quote_list
from ckptio._core.nodes import Node
from ckptio._edits import experts, linear_layers
from ckptio._edits.family import ModelFamily
from ckptio._repo.float32 import float32_names
from ckptio._repo.model import Model

STACKED = "experts that the loaders want stacked"
BESIDE_DENSE = "experts that transformers cannot load packed while others are dense"
_MISFIT, _KEPT = "a shape that does not fit", "named by --keep"
_JOINED = "joined by vLLM with a weight that is spared"

Roles = dict[str, str | None]
"""Each matrix or stack, with the reason to leave it dense, if there is one."""


class Chosen(NamedTuple):
    nodes: dict[str, Node]
    """All the model's tensors, still dense, under the names to write."""
    roles: Roles


def _with_groups_whole(roles: Roles) -> Roles:
    spared = {group for name, role in roles.items() if role for group in linear_layers.groups_of(name)}
    if not spared:
        return roles
    return {
        name: role or (None if spared.isdisjoint(linear_layers.groups_of(name)) else _JOINED)
        for name, role in roles.items()
    }


def _refuse_unknown_names(nodes: Mapping[str, Node], roles: Roles) -> None:
    layers = [name for name, role in roles.items() if role is None]
    unknown = [
        n for n, role in roles.items() if role == linear_layers.UNKNOWN and linear_layers.is_in_block(n)
    ]
    if sum(nodes[name].count for name in layers) <= sum(nodes[name].count for name in unknown):
        example = f", such as {quote_list(unknown, 2)}," if unknown else ""
        raise PlanError(
            f"cannot tell from the names{example} which tensors are the weights of linear layers: ckptio "
            "quantises models that have transformers' usual names, such as 'layers.0.self_attn.q_proj.weight'"
        )


def _without_mixed_experts(choice: Chosen, *, may_stack: bool) -> Chosen:
    """Where some layers' experts are packed, transformers loads the dense ones only if they are stacked."""
    nodes, roles = choice
    spared = (experts.module_of_expert(name) for name, role in roles.items() if role)
    dense: dict[str, dict[str, Node]] = {module: {} for module in spared if module}
    routed = {name: module for name in nodes if dense and (module := experts.module_of_expert(name))}
    if dense.keys() == set(routed.values()):
        return choice
    for name, module in routed.items():
        dense.get(module, {})[name] = nodes[name]
    stacks = {module: experts.stacked(own, module) for module, own in dense.items() if may_stack}
    if not stacks or not all(stacks.values()):
        return Chosen(nodes, roles | {name: roles[name] or BESIDE_DENSE for name in routed if name in roles})
    result = Chosen({}, {})
    for name, node in nodes.items():
        own = stacks.get(routed.get(name, "")) or {name: node}
        result.nodes.update(own)
        result.roles.update(dict.fromkeys(own, roles[name]) if name in roles else {})
    return result


def _with_blocks_named(choice: Chosen, blocks: set[str], new: str) -> Chosen:
    """The choice with another last word in the names of these modules."""
    if all(block.endswith(f".{new}") for block in blocks):
        return choice

    def renamed(name: str) -> str:
        words = name.split(".")
        at = next((at for at in range(len(words)) if ".".join(words[: at + 1]) in blocks), None)
        return name if at is None else ".".join([*words[:at], new, *words[at + 1 :]])

    nodes = {renamed(name): node for name, node in choice.nodes.items()}
    return Chosen(nodes, {renamed(name): role for name, role in choice.roles.items()})


class Candidates:
    """A model's matrices, with those of each stack of experts that the loaders take apart."""

    def __init__(
        self, model: Model, family: ModelFamily, kept: set[str], *, is_compressed_tensors: bool
    ) -> None:
        self._family, self._stored = family, model.stored
        stacks = experts.stacks_in(model.stored)
        # With this method alone, transformers builds Llama 4's experts of linear layers, quantised or not.
        turns = family.is_llama4 and is_compressed_tensors
        self._split: dict[str, dict[str, Node]] = {}
        if family.expert_layers or family.is_unstated or turns:
            for module in dict.fromkeys(stacks.values()):
                self._split |= experts.split(model.stored, module, family.expert_layers, may_turn=turns)
        self._nodes = self._tensors(self._split)
        roles = dict(linear_layers.matrices(self._nodes, are_plain=family.has_plain_layers))
        _refuse_unknown_names(self._nodes, roles)
        precise = float32_names(model.with_tensors(self._nodes), DTYPES["float16"])
        reasons = dict.fromkeys(precise, "needs float32")
        reasons |= dict.fromkeys(family.rebuilt(self._nodes), "cut or joined by transformers as it loads")
        reasons |= {name: _KEPT for each in kept for name in self._split.get(each, [each])}
        self._roles = {name: role or reasons.get(name) for name, role in roles.items()}
        self._roles |= {name: reasons.get(name, STACKED) for name in stacks if name not in self._split}

    def _tensors(self, to_split: Container[str]) -> dict[str, Node]:
        nodes: dict[str, Node] = {}
        for name, node in self._stored.items():
            nodes |= self._split[name] if name in to_split else {name: node}
        return nodes

    @property
    def weights(self) -> list[Node]:
        """Those that are quantised if the shapes in their groups fit."""
        return [self._nodes[name] for name, role in _with_groups_whole(self._roles).items() if role is None]

    def chosen(self, fits: Callable[[Node], bool], *, is_packed: bool) -> Chosen:
        family = self._family
        misfits = [name for name, role in self._roles.items() if not role and not fits(self._nodes[name])]
        roles = _with_groups_whole(self._roles | dict.fromkeys(misfits, _MISFIT))
        roles |= {name: roles.get(next(iter(matrices))) for name, matrices in self._split.items()}
        # Dense experts are split only for a loader that needs it.
        may_stay = family.serves_stacks or family.is_unstated
        to_split = {name for name in self._split if not (may_stay and roles[name])}
        nodes = self._tensors(to_split)
        choice = Chosen(nodes, {name: role for name, role in roles.items() if name in nodes})
        if not family.expert_block:
            return choice
        choice = _without_mixed_experts(choice, may_stack=family.serves_stacks) if is_packed else choice
        # Mixtral's `mlp` is `block_sparse_moe` in the files that have a matrix for each expert.
        blocks = {name.rpartition(".experts.")[0] for name in to_split}
        return _with_blocks_named(choice, blocks, family.expert_block)
