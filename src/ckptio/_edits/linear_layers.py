"""Telling from their names which of a model's matrices are the linear layers to quantise."""

import re
from collections.abc import Iterator, Mapping

from ckptio._core.nodes import Node

# What transformers' models call the `torch.nn.Linear` modules of a block. GPT-2's `c_attn` and its kin are
# left out: they are stored the other way round, and no loader quantises them.
_LINEAR = re.compile(
    r"(q|k|v|o|out|qkv|kv|gate|up|down|gate_up|[qk]v?_[ab]|in)_proj(_with_mqa|_qkvz?|_z)?|w[123qkvo]|wi(_[01])?"
    r"|Wqkv|W_pack|fc[12]|fc_(in|out)|dense(_h_to_4h|_4h_to_h)?|query(_key_value)?|key|value|[qkvo]"
)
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
# vLLM joins these into one matrix, whose parts must all be quantised or none.
_FUSED = re.compile(
    r"(?<![^.])(?:(?P<qkv>[qkv]_proj)|(?P<mlp>gate_proj|up_proj|w[13]))\.weight$|experts\.\d+\..*"
)


def matrices(nodes: Mapping[str, Node]) -> Iterator[tuple[str, str | None]]:
    """Each module's weight of two axes, with what it is unless it is a linear layer."""
    for name, node in nodes.items():
        module, _, last = name.rpartition(".")
        if last == "weight" and len(node.shape) == 2 and node.dtype.kind == "float":
            role = next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)
            is_linear = _LINEAR.fullmatch(module.rpartition(".")[2]) and is_in_block(name)
            yield name, role or (None if is_linear else UNKNOWN)


def is_in_block(name: str) -> bool:
    return _IN_BLOCK.search(name) is not None


def fused_with(name: str) -> str:
    """The same for all the matrices that a loader joins."""
    return _FUSED.sub(lambda match: match.lastgroup or "experts", name)
