"""Writes little-endian GGUF version 3: a valid container, with names and keys as they are given."""

import re
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ckptio._core.dtypes import Shape
from ckptio._core.errors import PlanError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._core.sizes import MIB, round_up
from ckptio._formats.base import Entry, LayoutWriter, Metadata, Segment, Shard, header_of, unwritable_dtype
from ckptio._formats.gguf import spec
from ckptio._formats.gguf.values import choose_type, fits, pack_string, pack_value
from ckptio._ops.model_ops import quantized_share

# What ggml accepts.
_MAX_RANK = 4
_MAX_NAME_BYTES = 63
_MAX_PARTS = 0xFFFF
# A huge page. Without a bound, one key in a stranger's file could ask for gigabytes of padding.
_MAX_ALIGNMENT = 2 * MIB
_FILE_TYPE, _FILE_TYPES = "general.file_type", {"float32": 0, "float16": 1, "bfloat16": 32}
_OF_Q8_0 = {_FILE_TYPE: 7, "general.quantization_version": 2}
# llama.cpp uses these in operations that take only float32, as it does every vector.
_FLOAT32_MATRICES = re.compile(
    r"norm(_\w+)?\.(weight|bias)$|(^|\.)(ffn_gate_inp(_shexp)?|position_embd|token_types|ssm_conv1d\w*|ssm_[ad]"
    r"|shortconv\.conv|time_mix_(first|[wa][012]|v[012]|decay\w*|lerp\w*)|channel_mix_lerp\w*|altup_\w+_coef)"
    r"(\.weight)?$|\.bias$"
)


def _bad_name(name: str) -> PlanError:
    return PlanError(
        f"tensor {quote(name)} needs another name: GGUF holds at most {_MAX_NAME_BYTES} bytes of "
        "UTF-8, without NUL. Change it with --rename"
    )


class GgufWriter(LayoutWriter):
    extension = ".gguf"
    indexed = False

    def check(self, entry: Entry) -> None:
        name, dtype, rank = entry.name, entry.node.dtype, len(entry.node.shape)
        if dtype not in spec.TENSOR_TYPE_IDS:
            raise unwritable_dtype(entry, "GGUF")
        if rank > _MAX_RANK:
            raise PlanError(
                f"tensor {quote(name)} has {rank} axes, and GGUF holds at most {_MAX_RANK}. "
                "Leave it out with --exclude, or call .reshape() on it first"
            )
        if not _is_name(name):
            raise _bad_name(name)

    def check_new_name(self, name: str) -> None:
        """Refuse a name too long for llama.cpp. The runtimes of image models have room for longer ones."""
        if len(name.encode()) > _MAX_NAME_BYTES:
            raise _bad_name(name)

    def needs_float32(self, name: str, shape: Shape) -> bool:
        return len(shape) < 2 or _FLOAT32_MATRICES.search(name) is not None

    def describe(self, metadata: Metadata, nodes: Sequence[Node]) -> Metadata:
        counts = Counter[str]()
        for node in nodes:
            counts[node.dtype] += node.count if len(node.shape) > 1 else 0
        commonest = counts.most_common(1)[0][0]
        keys = {_FILE_TYPE: _FILE_TYPES[commonest]} if commonest in _FILE_TYPES else {}
        keys = _OF_Q8_0 if commonest == "Q8_0" and quantized_share(nodes) else keys
        if _FILE_TYPE not in metadata.values:
            return metadata
        types = metadata.types | {key: "uint32" for key in keys if key not in metadata.types}
        return replace(metadata, values=metadata.values | keys, types=types)

    def unloadable(self, metadata: Metadata) -> str | None:
        if metadata.values.get("general.architecture"):
            return None
        return "the GGUF metadata has no general.architecture, so llama.cpp cannot load it"

    def carry(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        known = metadata.types if metadata.format == "gguf" else {}
        carried, dropped = Metadata({}, "gguf", {}), []
        for key, value in metadata.values.items():
            if key in spec.SPLIT_KEYS:  # They describe the source's files, and each shard gets its own.
                continue
            if type_name := _type_for(key, value, known.get(key)):
                carried.values[key], carried.types[key] = value, type_name
            else:
                dropped.append(key)
        return carried, dropped

    def check_header(self, shard: Shard, limits: Limits) -> None:
        limits.check("max_gguf_header_bytes", len(header_of(self, shard)), "the size of the header")

    def layout(self, shard: Shard) -> list[Segment]:
        alignment = shard.metadata.values.get(spec.ALIGNMENT_KEY, spec.DEFAULT_ALIGNMENT)
        keys = _keys(shard)
        header = bytearray(spec.MAGIC + struct.pack("<IQQ", 3, len(shard.entries), len(keys)))
        for key, value, type_name in keys:
            header += pack_string(key.encode()) + pack_value(value, type_name)
        data: list[Segment] = []
        offset = 0
        for entry in shard.entries:
            shape, size = entry.node.shape, entry.node.nbytes
            type_id = spec.TENSOR_TYPE_IDS[entry.node.dtype]
            header += pack_string(entry.name.encode())
            header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), type_id, offset)
            data.append(entry)
            if padding := -size % alignment:
                data.append(bytes(padding))
            offset += size + padding
        return [bytes(header.ljust(round_up(len(header), alignment), b"\0")), *data]


def _is_name(text: str) -> bool:
    """Whether ggml can hold this name: a C string has no NUL, and UTF-8 has no lone surrogates."""
    return text.isprintable() or not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in text)


def _type_for(key: str, value: Any, known: str | None) -> str | None:
    if not key or not _is_name(key):
        return None
    if key == spec.ALIGNMENT_KEY:
        return "uint32" if spec.is_alignment(value) and value <= _MAX_ALIGNMENT else None
    return known if known and fits(value, known) else choose_type(value)


def _keys(shard: Shard) -> list[tuple[str, Any, str]]:
    """Each key, value and type for one part. The model's go in the first, but all need the alignment."""
    keys = [
        (key, value, shard.metadata.types[key])
        for key, value in shard.metadata.values.items()
        if shard.number == 1 or key == spec.ALIGNMENT_KEY
    ]
    if shard.count > _MAX_PARTS:
        raise PlanError(f"a GGUF model has at most {_MAX_PARTS:,} parts: raise --max-shard-size")
    if shard.count > 1:
        keys.append((spec.SPLIT_NUMBER, shard.number - 1, "uint16"))
        keys.append((spec.SPLIT_COUNT, shard.count, "uint16"))
        keys.append((spec.SPLIT_TENSORS, shard.total_tensors, "int32"))
    return keys
