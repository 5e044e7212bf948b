"""A model's embedding and head, which may be tied, and which an adapter may resize or part."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptio._core.blobs import Memory
from ckptio._core.errors import PlanError, quote_list
from ckptio._core.nodes import Node, Stored
from ckptio._edits.linear_layers import is_in_block
from ckptio._ops import layout
from ckptio._quant.scheme import nested_configs
from ckptio._repo.config import Json
from ckptio._repo.module_names import Naming

TIED = "tie_word_embeddings"
_EMBEDDING = re.compile(
    r"(?<![^.])(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight$"
)
_HEAD = re.compile(r"(?<![^.])(lm_head|embed_out)\.weight$")
_HAS_HEAD = re.compile(r"CausalLM|LMHead|ConditionalGeneration")
_HALVES, _SIZES = ("encoder", "decoder", "text_config"), ("vocab_size", "decoder_vocab_size")
_LOGITS_BIAS = "final_logits_bias"


class Tie(NamedTuple):
    embedding: str
    head: str
    """It may not be among the tensors."""


def tie_in(nodes: Mapping[str, Node], config: Mapping[str, Any]) -> Tie | None:
    """The tie that the usual names suggest."""
    embeddings, heads = list(filter(_EMBEDDING.search, nodes)), list(filter(_HEAD.search, nodes))
    said = next((part[TIED] for part in nested_configs(config) if TIED in part), None)
    if not embeddings or said is False:
        return None
    embedding = min(embeddings, key=len)
    if heads:
        return Tie(embedding, heads[0]) if said or nodes[heads[0]] == nodes[embedding] else None
    if config.get("architectures") and not _HAS_HEAD.search(str(config["architectures"])):
        return None
    is_inner = embedding.startswith("language_model.model.")
    return Tie(embedding, "language_model.lm_head.weight" if is_inner else "lm_head.weight")


def ties_in(nodes: Mapping[str, Node], config: Json, naming: Naming) -> list[list[str]]:
    """The sets of names that the config makes one tensor. A stored one is first, and the rest may not be."""
    if (table := naming.table) is None or not table.body.ties:
        return [list(tie)] if (tie := tie_in(nodes, config)) else []
    has_head = table.name in table.kind.heads or not config.get("architectures")
    endings = {name.rpartition(".")[0].rpartition(".")[2] for names in table.ties for name in names}
    likely = [name for name in nodes if name.rpartition(".")[0].rpartition(".")[2] in endings]
    stored = {naming.key(name): name for name in likely}
    found = []
    for names in table.ties:
        # The table has both spellings. A new tensor gets that for disk, unless its partner has the other.
        in_memory = {path for name in names if (path := naming.in_memory(name)) != name}
        is_for_disk = in_memory.isdisjoint(likely)
        ordered = sorted(names, key=lambda name: (name in in_memory) != is_for_disk)
        spelt = {naming.key(name): name for name in ordered if has_head or name not in table.body.head}
        members = sorted((stored.get(key, name) for key, name in spelt.items()), key=lambda n: n not in nodes)
        found += [members] if len(members) > 1 and members[0] in nodes else []
    return found


def size_in(config: Json) -> Any:
    return next((part["vocab_size"] for part in reversed(_sections(config)) if "vocab_size" in part), None)


def _sections(config: Json) -> list[Json]:
    """The config, and that of the language model, which a multimodal one has inside it."""
    return [config, text] if isinstance(text := config.get("text_config"), dict) else [config]


def with_setting(config: Json, key: str, value: Any) -> Json:
    """Set for the language model."""
    if not isinstance(text := config.get("text_config"), dict):
        return {**config, key: value}
    outer = {key: value} if key in config or key == TIED else {}
    return {**config, **outer, "text_config": text | {key: value}}


def has_a_row_for_each_token(name: str) -> bool:
    return bool(_EMBEDDING.search(name) or _HEAD.search(name.replace(".bias", ".weight")))


def _with_size(section: Json, old: int, new: int) -> Json:
    """An encoder and a decoder may each state the size of the vocabulary that they share."""
    halves = {k: _with_size(v, old, new) for k, v in section.items() if k in _HALVES and isinstance(v, dict)}
    return section | halves | {key: new for key in _SIZES if section.get(key) == old}


def _left_at(size: int, nodes: Mapping[str, Node], config: Json) -> list[str]:
    """The tensors that still have an axis for the tokens of a vocabulary that had this size."""
    is_telling = not any(size in part.values() for part in nested_configs(config))

    def is_of_tokens(name: str, node: Node) -> bool:
        if has_a_row_for_each_token(name):
            return node.shape[0] == size
        # A layer's weights may be as wide by chance.
        return is_telling and name != _LOGITS_BIAS and (node.dtype.kind != "float" or not is_in_block(name))

    return [name for name, node in nodes.items() if size in node.shape and is_of_tokens(name, node)]


def resized(nodes: Mapping[str, Node], config: Json, old: int, new: int) -> tuple[dict[str, Node], Json]:
    """The tensors and the config that must follow an adapter's embedding, from `old` rows to `new`."""
    config = with_setting(_with_size(config, old, new), "vocab_size", new)
    if left := _left_at(old, nodes, config):
        how = "grows" if new > old else "cuts"
        raise PlanError(f"it {how} the vocabulary to {new:,}, but has no {quote_list(left)}")
    changed = {}
    # PEFT saves no buffers, and transformers pads this one with zeros.
    if (bias := nodes.get(_LOGITS_BIAS)) and bias.shape == (1, old):
        zeros = Stored(bias.dtype, (1, new), Memory(bytes(bias.dtype.unit_bytes)), 0, (new, 0))
        changed[_LOGITS_BIAS] = layout.narrow(layout.concat([bias, zeros], 1), [range(1), range(new)])
    # An embedding does not load if its padding row is not there.
    if any(type(pad := each.get("pad_token_id")) is int and pad >= new for each in _sections(config)):
        config = with_setting(config, "pad_token_id", None)
    return changed, config
