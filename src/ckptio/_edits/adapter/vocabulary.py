"""A model's embedding and head, which may be tied, and which an adapter may grow or part."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptio._core.nodes import Node
from ckptio._quant.scheme import nested_configs

_EMBEDDING = re.compile(
    r"(?<![^.])(embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|shared)\.weight$"
)
_HEAD = re.compile(r"(?<![^.])(lm_head|embed_out)\.weight$")
_HAS_HEAD = re.compile(r"CausalLM|LMHead|ConditionalGeneration")


def has_a_row_for_each_token(name: str) -> bool:
    return bool(_EMBEDDING.search(name) or _HEAD.search(name.replace(".bias", ".weight")))


class Tie(NamedTuple):
    embedding: str
    head: str
    """It may not be among the tensors."""


def tie_in(nodes: Mapping[str, Node], config: Mapping[str, Any]) -> Tie | None:
    embeddings, heads = list(filter(_EMBEDDING.search, nodes)), list(filter(_HEAD.search, nodes))
    key = "tie_word_embeddings"
    said = next((part[key] for part in nested_configs(config) if key in part), None)
    if not embeddings or said is False:
        return None
    embedding = min(embeddings, key=len)
    if heads:
        return Tie(embedding, heads[0]) if said or nodes[heads[0]] == nodes[embedding] else None
    if config.get("architectures") and not _HAS_HEAD.search(str(config["architectures"])):
        return None
    is_inner = embedding.startswith("language_model.model.")
    return Tie(embedding, "language_model.lm_head.weight" if is_inner else "lm_head.weight")


def with_setting(config: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Set for the language model, which a multimodal config has inside it."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return {**config, key: value}
    outer = {key: value} if key in config or key == "tie_word_embeddings" else {}
    return {**config, **outer, "text_config": text | {key: value}}
