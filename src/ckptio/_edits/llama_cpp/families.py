"""The families of models that ckptio writes for llama.cpp, and the way back from a GGUF file of one."""

from typing import Any, NamedTuple

from ckptio._edits.llama_cpp import FORMAT
from ckptio._edits.name_maps import NameMap, name_map, translated
from ckptio._repo.model import Model

ARCHITECTURE = "general.architecture"
ROPE_FREQS = "rope_freqs.weight"
PAIRS_NEIGHBOURS = "llama"
"""The one architecture of these in which llama.cpp rotates neighbouring rows, and not a head's halves."""


class LostInGguf(Exception):
    """What a GGUF file would lose of the model, and optionally what to do about it."""


class LlamaFamily(NamedTuple):
    architecture: str
    """llama.cpp's name for it."""
    model_class: str
    defaults: dict[str, Any]
    """What transformers takes for a setting that the config lacks."""


_COMMON = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6}
_LLAMA = _COMMON | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "max_position_embeddings": 131072}
_QWEN = _COMMON | {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
_QWEN |= {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}

FAMILIES = {
    "llama": LlamaFamily("llama", "LlamaForCausalLM", _LLAMA),
    "mistral": LlamaFamily(
        "llama", "MistralForCausalLM", _MISTRAL | {"num_key_value_heads": 8, "sliding_window": 4096}
    ),
    "qwen2": LlamaFamily("qwen2", "Qwen2ForCausalLM", _QWEN),
    "qwen3": LlamaFamily("qwen3", "Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
}
"""By `model_type`."""


def names() -> NameMap:
    found = name_map(FORMAT)
    assert found
    return found


def as_transformers(model: Model) -> Model | None:
    """A GGUF model of one of the `FAMILIES`, with transformers' names and order of rows. Otherwise None."""
    keys = model.metadata.values
    architecture, head_dim = keys.get(ARCHITECTURE), None
    if not any(architecture == family.architecture for family in FAMILIES.values()):
        return None
    if architecture == PAIRS_NEIGHBOURS:
        wanted = "attention.key_length", "embedding_length", "attention.head_count"
        head_dim, width, heads = (keys.get(f"{architecture}.{key}") for key in wanted)
        if head_dim is None and type(width) is int and type(heads) is int and heads:
            head_dim = width // heads
        if type(head_dim) is not int:
            return None
    nodes = {name: node for name, node in model.stored.items() if name != ROPE_FREQS}
    result = translated(nodes, names(), to_transformers=True, head_dim=head_dim)
    return model.with_tensors(result.nodes) if len(result.unknown) < len(result.nodes) else None
