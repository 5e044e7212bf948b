"""params.json, which gives the sizes of Meta's and Mistral's models."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ckptio._core.dtypes import Shape
from ckptio._core.errors import FormatError
from ckptio._core.nodes import Node

Count = Annotated[int, Meta(gt=0, lt=1 << 32)]
Real = Annotated[float, Meta(gt=0, lt=1e100)]
EMBEDDING = "tok_embeddings.weight"

_LAYER = re.compile(r"layers\.(0|[1-9]\d{0,9})\.(.+)")


class Heads(Struct):
    """The settings that tell one rank's share from a whole model, whatever else the model has."""

    dim: Count
    n_heads: Count
    head_dim: Count | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.n_heads


class Params(Heads, kw_only=True):
    """The settings of a dense model for text. Meta gives `multiple_of`, and Mistral `hidden_dim`."""

    n_layers: Count
    n_kv_heads: Count | None = None
    vocab_size: int = -1
    """Llama 1 and 2 leave it to the tokenizer."""
    hidden_dim: Count | None = None
    multiple_of: Count = 256
    ffn_dim_multiplier: Real | None = None
    norm_eps: Real | None = None
    rope_theta: Real | None = None
    use_scaled_rope: bool = False
    rope_scaling_factor: Real | None = None
    rope_high_freq_factor: Real | None = None
    sliding_window: Count | None = None
    max_position_embeddings: Count | None = None
    tied_embeddings: bool | None = None

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def inner_size(self) -> int:
        """The width of the feed-forward layers."""
        width = int((self.ffn_dim_multiplier or 1) * (8 * self.dim // 3))
        return self.hidden_dim or -(-width // self.multiple_of) * self.multiple_of

    def shape_of(self, name: str, vocabulary: int) -> Shape | None:
        """That of the whole tensor, or None if such a model has no such tensor."""
        dim, inner, size = self.dim, self.inner_size, self.head_size
        shapes: dict[str, Shape] = {"norm.weight": (dim,), "rope.freqs": (size // 2,)}
        shapes |= dict.fromkeys((EMBEDDING, "output.weight"), (vocabulary, dim))
        if (match := _LAYER.fullmatch(name)) is None or int(match[1]) >= self.n_layers:
            return shapes.get(name)
        return {
            "attention.wq.weight": (self.n_heads * size, dim),
            "attention.wk.weight": (self.kv_heads * size, dim),
            "attention.wv.weight": (self.kv_heads * size, dim),
            "attention.wo.weight": (dim, self.n_heads * size),
            "attention.inner_attention.rope.freqs": (size // 2,),
            "feed_forward.w1.weight": (inner, dim),
            "feed_forward.w2.weight": (dim, inner),
            "feed_forward.w3.weight": (inner, dim),
            "attention_norm.weight": (dim,),
            "ffn_norm.weight": (dim,),
        }.get(match[2])


def params_in(settings: dict[str, Any]) -> Params:
    try:
        return msgspec.convert(settings, Params)
    except msgspec.ValidationError as error:
        raise FormatError(f"params.json does not describe a dense Llama or Mistral: {error}") from None


def ranks_in(tensors: Mapping[str, Node], settings: dict[str, Any]) -> int:
    """Among how many ranks the heads are divided, if these are one rank's tensors. 0 if nothing shows it."""
    try:
        heads = msgspec.convert(settings, Heads)
    except msgspec.ValidationError:
        return 0
    # A model for images has its language model under a prefix.
    shapes = (node.shape for name, node in tensors.items() if name.endswith("layers.0.attention.wo.weight"))
    width = next((shape[1] for shape in shapes if len(shape) == 2 and shape[0] == heads.dim), 0)
    ranks, rest = divmod(heads.n_heads * heads.head_size, width) if width else (0, 0)
    return 0 if rest else ranks
