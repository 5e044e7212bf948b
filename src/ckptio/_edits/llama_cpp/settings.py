"""A config as llama.cpp's keys. A setting that is neither carried nor known to be harmless is refused."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ckptio._core.dtypes import Shape
from ckptio._core.errors import quote, quote_list
from ckptio._edits.likeness import HARMLESS
from ckptio._edits.llama_cpp.families import FAMILIES, LlamaFamily, LostInGguf
from ckptio._repo.config import ROPE_KEYS, Json

T = TypeVar("T")
Count = Annotated[int, Meta(gt=0, lt=1 << 31)]
Number = Annotated[float, Meta(gt=1e-30, lt=1e30)]

# Published configs have these too. They are for generating, for other heads or for other runtimes.
_ALSO_HARMLESS = re.compile(
    r"model_type|model_name|is_llama_config|transformers\.js_config|tokenizer_class|\w+_token_id|is_decoder"
    r"|id2label|label2id|num_labels|chunk_size_feed_forward|use_bfloat16|(use_)?flash_att\w+|organization"
    r"|max_seq(uence)?_len(gth)?|model_max_length|seq_length|max_new_tokens|top_k|typical_p|num_beam_groups"
    r"|(diversity|encoder_repetition)_penalty|\w*no_repeat_ngram_size|num_return_sequences|remove_invalid_values"
)
# These change the model unless they have one of these values.
_USUAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "auto_map": (),
    **dict.fromkeys(("rope_interleaved", "use_mrope", "is_encoder_decoder"), (False,)),
    **dict.fromkeys(("add_cross_attention", "tie_encoder_decoder"), (False,)),
}


class GgufSettings(Struct, kw_only=True):
    """The settings that a GGUF file holds, in its keys or in which tensors it has."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    rms_norm_eps: Number
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    tie_word_embeddings: bool | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    sliding_window: int | None = None
    use_sliding_window: bool | None = True
    max_window_layers: int | None = None
    layer_types: list[str] | None = None

    @property
    def head(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


def checked(values: Json, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise LostInGguf(f"GGUF cannot hold {what}: {error}") from None


def family_of(config: Json) -> LlamaFamily:
    kind, classes = config["model_type"], config.get("architectures")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise LostInGguf(f"its model_type is {quote(str(kind))}, and ckptio maps only {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    if classes and str(classes).lower() != str([family.model_class]).lower():
        raise LostInGguf(
            f"its class is {quote(str(classes).strip('[]'))}, and ckptio maps only {family.model_class}"
        )
    return family


def _is_carried(key: str, value: Any) -> bool:
    if value in (None, [], {}) or key in GgufSettings.__struct_fields__ or key in ROPE_KEYS:
        return True
    if key in _USUAL:
        return value in _USUAL[key]
    return bool(HARMLESS.fullmatch(key) or _ALSO_HARMLESS.fullmatch(key))


def _has_window(settings: GgufSettings, family: LlamaFamily) -> bool:
    """Whether some layer sees less than the whole context."""
    if not 0 < (settings.sliding_window or 0) < settings.max_position_embeddings:
        return False
    if "use_sliding_window" not in family.defaults:
        return True
    if settings.layer_types:
        return bool(settings.use_sliding_window) and "sliding_attention" in settings.layer_types
    return (
        bool(settings.use_sliding_window) and (settings.max_window_layers or 0) < settings.num_hidden_layers
    )


def settings_of(config: Json, family: LlamaFamily) -> GgufSettings:
    if lost := [key for key, value in config.items() if not _is_carried(key, value)]:
        shown = f"{lost[0]} = {config[lost[0]]}"
        others = f", nor for {quote_list(lost[1:])}" if lost[1:] else ""
        remedy = "if the model does not depend on that, take it out of the config"
        raise LostInGguf(f"GGUF has no key for the setting {quote(shown)}{others}", remedy)
    settings = checked(family.defaults | config, GgufSettings, "the config")
    if _has_window(settings, family):
        remedy = "lower max_position_embeddings to the window's size"
        raise LostInGguf(
            f"llama.cpp would ignore its sliding_window of {settings.sliding_window:,} tokens", remedy
        )
    if kinds := sorted(set(settings.layer_types or ()) - {"full_attention", "sliding_attention"}):
        raise LostInGguf(f"llama.cpp would ignore its layer_types {quote_list(kinds)}")
    heads, head = settings.num_attention_heads, settings.head
    is_free = family.architecture != "qwen2" or head * heads == settings.hidden_size
    if not head or head % 2 or heads % settings.key_heads or not is_free:
        raise LostInGguf(
            f"llama.cpp's {family.architecture} cannot have a head_dim of {head} with {heads} heads, "
            f"{settings.key_heads} key heads and a hidden_size of {settings.hidden_size}"
        )
    if settings.attention_bias and family.architecture == "qwen3":
        raise LostInGguf("llama.cpp's qwen3 has no attention_bias")
    return settings


def keys_of(settings: GgufSettings) -> Json:
    """The keys, without the architecture's name that starts each."""
    return {
        "block_count": settings.num_hidden_layers,
        "context_length": settings.max_position_embeddings,
        "embedding_length": settings.hidden_size,
        "feed_forward_length": settings.intermediate_size,
        "vocab_size": settings.vocab_size,
        "attention.head_count": settings.num_attention_heads,
        "attention.head_count_kv": settings.key_heads,
        "attention.layer_norm_rms_epsilon": settings.rms_norm_eps,
        **dict.fromkeys(("attention.key_length", "attention.value_length"), settings.head),
        "rope.dimension_count": settings.head,
    }


def shapes_of(settings: GgufSettings, family: LlamaFamily) -> Iterator[tuple[str, Shape]]:
    """Each tensor that llama.cpp must find, but for the head, by transformers' name for it."""
    width, inner, head = settings.hidden_size, settings.intermediate_size, settings.head
    queries, keys = settings.num_attention_heads * head, settings.key_heads * head
    # Of the others, transformers builds none with these biases, or llama.cpp does not.
    is_llama = family is FAMILIES["llama"]
    has_bias, has_mlp_bias = is_llama and settings.attention_bias, is_llama and settings.mlp_bias
    has_input_bias = has_bias or family.architecture == "qwen2"
    linear = {
        "self_attn.q_proj": (queries, width, has_input_bias),
        "self_attn.k_proj": (keys, width, has_input_bias),
        "self_attn.v_proj": (keys, width, has_input_bias),
        "self_attn.o_proj": (width, queries, has_bias),
        "mlp.gate_proj": (inner, width, has_mlp_bias),
        "mlp.up_proj": (inner, width, has_mlp_bias),
        "mlp.down_proj": (width, inner, has_mlp_bias),
    }
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head} if family.architecture == "qwen3" else {}
    yield "model.embed_tokens.weight", (settings.vocab_size, width)
    yield "model.norm.weight", (width,)
    for layer in range(settings.num_hidden_layers):
        for module, size in norms.items():
            yield f"model.layers.{layer}.{module}.weight", (size,)
        for module, (rows, columns, is_biased) in linear.items():
            yield f"model.layers.{layer}.{module}.weight", (rows, columns)
            if is_biased:
                yield f"model.layers.{layer}.{module}.bias", (rows,)
