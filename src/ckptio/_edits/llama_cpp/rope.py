"""The rotary embedding's settings as llama.cpp's keys, and for Llama 3's scaling as a tensor."""

import math
import struct
from typing import Annotated

from msgspec import Meta, Struct

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import quote
from ckptio._core.nodes import Node, Stored
from ckptio._edits.llama_cpp.families import ROPE_FREQS, LlamaFamily, LostInGguf
from ckptio._edits.llama_cpp.settings import Count, GgufSettings, Number, checked
from ckptio._repo.config import ROPE_KEYS, Json, rope_in, rope_of

_THETA = 10000.0


class _Plain(Struct, forbid_unknown_fields=True, kw_only=True):
    rope_theta: Number = _THETA
    original_max_position_embeddings: Count | None = None


class _Linear(_Plain, kw_only=True):
    factor: Number


class _Yarn(_Plain, kw_only=True):
    factor: Annotated[float, Meta(ge=1, lt=1e30)]
    finetuned: bool = False


class _Llama3(_Linear, kw_only=True):
    low_freq_factor: Number
    high_freq_factor: Number


_KINDS: dict[str, type[_Plain]] = {"default": _Plain, "linear": _Linear, "yarn": _Yarn, "llama3": _Llama3}
# llama.cpp has no keys for these, and always takes these values.
_FIXED = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def _divisors(rope: _Llama3, head: int, context: int) -> Node:
    """What each frequency is divided by: 1 for short waves, the factor for long ones, and a blend between."""
    low, high, divisors = rope.low_freq_factor, rope.high_freq_factor, []
    for pair in range(head // 2):
        turns = context / (2 * math.pi * rope.rope_theta ** (2 * pair / head))
        kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
        divisors.append(1 / ((1 - kept) / rope.factor + kept))
    return Stored(FLOAT32, (len(divisors),), Memory(struct.pack(f"<{len(divisors)}f", *divisors)), 0)


def _as_meant(config: Json) -> Json:
    """The settings, unless transformers passes over one that the config's author must have meant."""
    read, meant = ({"rope_theta": _THETA} | each for each in (rope_of(config), rope_in(config, ROPE_KEYS)))
    for key in (key for key in meant if meant[key] != read.get(key)):
        raise LostInGguf(
            f"its config spells the rope in two ways, so that transformers passes over "
            f"{quote(f'{key} = {meant[key]}')}",
            "put all of the rope's settings in rope_parameters, and take out the others",
        )
    return read


def rope_for(config: Json, settings: GgufSettings, family: LlamaFamily) -> tuple[Json, dict[str, Node]]:
    """The keys, without the architecture's name, and the tensors to add."""
    given = {key: value for key, value in _as_meant(config).items() if _FIXED.get(key) != value}
    kind = str(given.pop("rope_type"))
    if kind not in _KINDS or (kind == "llama3" and family.architecture != "llama"):
        raise LostInGguf(f"llama.cpp's {family.architecture} has no rope scaling of the type {quote(kind)}")
    rope = checked(given, _KINDS[kind], f"the settings of {kind} rope")
    context = rope.original_max_position_embeddings or settings.max_position_embeddings
    keys: Json = {"rope.freq_base": rope.rope_theta}
    if isinstance(rope, _Llama3):
        return keys, {ROPE_FREQS: _divisors(rope, settings.head, context)}
    if isinstance(rope, _Linear | _Yarn):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.factor}
    return keys | ({"rope.scaling.original_context_length": context} if kind == "yarn" else {}), {}
