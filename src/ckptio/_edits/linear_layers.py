"""Telling from their names which of a model's matrices are the linear layers to quantise."""

import re
from collections.abc import Iterator, Mapping
from functools import cache

from ckptio._core.nodes import Node
from ckptio._edits.experts import module_of_expert

# What transformers' models call the `torch.nn.Linear` modules of a block.
_LINEAR = re.compile(
    r"(q|k|v|o|out|qkv|kv|gate|up|down|gate_up|[qk]v?_[ab]|in)_proj(_with_mqa|_qkvz?|_z)?|w[123qkvo]|wi(_[01])?"
    r"|wq_b|Wqkv|W_pack|fc[12]|fc_(in|out)|dense(_h_to_4h|_4h_to_h)?|query(_key_value)?|key|value|[qkvo]"
)
# These count only in a model that is known to have no other kind of layer. An attention's odd layers are left
# out, since they are small gates that vLLM often builds dense whatever the config says.
_PROBABLY_LINEAR = re.compile(r"(?<![^.])((\w*mlp|feed_forward|ffn)\.\w+|attn\.(c_attn|c_proj|Wo))\.weight$")
_NUMBER = re.compile(r"\.\d+\.")
_IN_BLOCK = re.compile(r"(^|\.)\d+\.")
TOWER = re.compile(
    r"(?<![^.])(vis(ion|ual)\w*|(audio|image|video|speech)_\w+|\w*(projector|connector|resampler|merger)|qformer)\."
)
# A state-space mixer uses its projections' weights directly, and not through their modules.
_ROLES = {
    "vision or audio tower": TOWER,
    "embedding": re.compile(r"embed|(?<![^.])(wte|wpe|shared|relative_attention_bias)\."),
    "head": re.compile(
        r"(?<![^.])(\w*head|output|score|classifier|pooler)\.(dense\.)?weight$(?<!\.output\.dense\.weight)"
    ),
    "router": re.compile(r"router|(?<![^.])(\w+_)?gate\.(wg\.)?weight$"),
    "state-space mixer": re.compile(r"(?<![^.])(mixer|mamba)\.(in|out|x|dt)_proj"),
}
UNKNOWN = "not known as a linear layer"
# The matrices that vLLM makes of several layers of one module: its models' `packed_modules_mapping`.
_JOINED = [
    ("qkv_proj", ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("merged_qkv", ("wq", "wk", "wv")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
    ("wk_weights_proj", ("wk", "weights_proj")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("gate_up_proj", ("gate_proj", "up_proj", "w1", "w3", "c_fc_0", "c_fc_1")),
]


def matrices(nodes: Mapping[str, Node], *, are_plain: bool) -> Iterator[tuple[str, str | None]]:
    """Each module's weight of two axes, with what it is unless it is a linear layer.

    With `are_plain`, any layer of an MLP is one, whatever its name.
    """

    @cache
    def role_of(name: str) -> str | None:
        role = next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)
        layer = name.removesuffix(".weight").rpartition(".")[2]
        is_linear = _LINEAR.fullmatch(layer) or (are_plain and _PROBABLY_LINEAR.search(name))
        return role or (None if is_linear and is_in_block(name) else UNKNOWN)

    for name, node in nodes.items():
        if name.endswith(".weight") and len(node.shape) == 2 and node.dtype.kind == "float":
            # All layers and experts have the same roles, and there may be very many.
            yield name, role_of(_NUMBER.sub(".0.", name))


def is_in_block(name: str) -> bool:
    return _IN_BLOCK.search(name) is not None


def joined_names(module: str) -> list[str]:
    """vLLM's names for the matrices that this layer may be a part of."""
    parent, _, layer = module.rpartition(".")
    return [f"{parent}.{joined}" for joined, parts in _JOINED if layer in parts]


def groups_of(name: str) -> list[str]:
    """The names of the groups of weights that this one is in, which are quantised whole or not at all."""
    experts = module_of_expert(name)
    return [experts] if experts else joined_names(name.removesuffix(".weight"))
