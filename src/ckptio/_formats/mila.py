"""Mila's pretrained `.bin`: a fixed header, JSON metadata, an index, then the data."""

import json
import re
import struct
from contextlib import suppress

from ckptio._core.blobs import Source
from ckptio._core.dtypes import DTYPES
from ckptio._core.errors import FormatError, PlanError, UnsupportedError, quote
from ckptio._core.json import parse_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._formats.base import (
    Contents,
    Entry,
    Format,
    LayoutWriter,
    Metadata,
    Segment,
    Shard,
    checked_size,
    cut_short,
    header_of,
    unwritable_dtype,
)
from ckptio._formats.cursor import HeaderCursor

_MAGIC = b"ALIM"
_HEADER = struct.Struct("<4sIII")
_NAMES = ("float32", "float16", "bfloat16", "int32", "uint8", "float8_e4m3fn", "float8_e5m2", "int8")
_LONGEST_NAME, _HIGHEST_RANK, _HIGHEST_RANK_EVER = 1024, 6, 8
# Vocabulary and dataset files share the magic, with their file type where a model has its tensor count.
_LAST_FILE_TYPE = 6

# The keys that Mila's own reader looks for. It takes the first match in the text, so these go first.
_KNOWN_KEYS = frozenset(
    """architecture model_name activation norm_type attention_type positional_encoding vocab_size
    max_seq_length embedding_dim num_layers num_heads num_kv_heads head_dim hidden_dim use_bias
    tie_word_embeddings rope_theta norm_epsilon global_head_dim num_global_kv_heads key_equals_value
    window sliding_window_pattern global_rotary_dim rope_theta_local rope_theta_global
    final_logit_softcapping""".split()  # noqa: SIM905
)
_PLAIN_TEXT = re.compile(r"[ !#-\[\]-~]*")


def _read_entry(cursor: HeaderCursor, source: Source, limits: Limits) -> tuple[str, Stored]:
    (length,) = cursor.unpack("I")
    if not 0 < length <= _LONGEST_NAME:
        raise FormatError(f"the index is damaged: it has a name of {length:,} bytes")
    name = cursor.take(length).decode(errors="backslashreplace")
    code, rank = cursor.unpack("II")
    if code >= len(_NAMES):
        raise FormatError(f"tensor {quote(name)} has the unknown dtype code {code}")
    if rank > _HIGHEST_RANK_EVER:
        raise FormatError(f"the index is damaged: it gives {quote(name)} {rank:,} axes")
    *shape, offset, size = cursor.unpack(f"{rank}IQQ")
    node = Stored(DTYPES[_NAMES[code]], tuple(shape), source, offset)
    if size != checked_size(name, node.dtype, node.shape, limits):
        raise FormatError(
            f"tensor {quote(name)} needs {node.nbytes:,} bytes, but the index gives it {size:,}"
        )
    return name, node


def _read_index(cursor: HeaderCursor, count: int, source: Source, limits: Limits) -> list[tuple[str, Stored]]:
    vocabulary = FormatError(
        "this is a Mila vocabulary or dataset file, not a model: it has no index of tensors"
    )
    if not count and cursor.position < source.size:
        raise vocabulary
    entries = []
    try:
        for _ in range(count):
            entries.append(_read_entry(cursor, source, limits))
    except FormatError as error:
        if count <= _LAST_FILE_TYPE and not entries:
            raise FormatError(f"{vocabulary}. If it is a model after all, {error}") from None
        raise
    return sorted(entries, key=lambda entry: entry[1].offset)


class Mila(Format):
    name = "mila"
    extensions = (".bin",)
    magic = _MAGIC
    precedence = 1  # The same as PyTorch's, whose extension it shares.
    usual_names = ("model.bin",)
    has_own_config = True

    def read(self, source: Source, limits: Limits) -> Contents:
        cursor = HeaderCursor(source, limits)
        _, version, count, length = _HEADER.unpack(cursor.take(_HEADER.size))
        if version != 1:
            raise UnsupportedError(f"this is version {version} of Mila's format, and ckptio reads version 1")
        limits.check("max_file_tensors", count, "the number of tensors")
        text = cursor.take(length)
        entries = _read_index(cursor, count, source, limits)
        tensors: dict[str, Node] = {}
        end = cursor.position
        limits.check("max_header_bytes", end, "the size of the header")
        for name, node in entries:
            if name in tensors:
                raise FormatError(f"the index names {quote(name)} twice")
            if node.offset < end and node.nbytes:
                raise FormatError(f"the data of tensor {quote(name)} overlaps the index or another tensor")
            tensors[name] = node
            end = max(end, node.offset + node.nbytes)
        if end > source.size:
            raise cut_short(end, source.size)
        return Contents(tensors, Metadata(parse_object(text, limits), self.name))


def _is_safe(key: str, value: object) -> bool:
    """Whether Mila's reader, which scans the text and has no JSON parser, will not be misled by it."""
    if not _PLAIN_TEXT.fullmatch(key):
        return False
    if isinstance(value, str):
        return bool(_PLAIN_TEXT.fullmatch(value)) and value not in _KNOWN_KEYS
    return isinstance(value, bool | int | float)


class MilaWriter(LayoutWriter):
    extension = ".bin"
    sharded = False

    def check(self, entry: Entry) -> None:
        name, shape = quote(entry.name), entry.node.shape
        if entry.node.dtype not in _NAMES:
            raise unwritable_dtype(entry, "Mila")
        if not 0 < len(entry.name.encode()) <= _LONGEST_NAME:
            raise PlanError(f"Mila's names have 1 to {_LONGEST_NAME} bytes: change {name} with --rename")
        if len(shape) > _HIGHEST_RANK or max(shape, default=0) >> 32:
            raise PlanError(f"Mila cannot hold the shape {shape} of {name}: leave it out with --exclude")

    def carry(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        values = dict(metadata.values)
        if metadata.format == "safetensors":
            values.pop("format", None)
            if isinstance(values.get("mila_config"), str):
                with suppress(FormatError):  # Otherwise it is a text like any other.
                    values |= parse_object(values["mila_config"], Limits())
                    del values["mila_config"]
        kept = [key for key, value in values.items() if _is_safe(key, value)]
        if metadata.format != "mila":
            kept.sort(key=lambda key: key not in _KNOWN_KEYS)
        return Metadata({key: values[key] for key in kept}, "mila"), sorted(values.keys() - kept)

    def check_header(self, shard: Shard, limits: Limits) -> None:
        limits.check("max_header_bytes", len(header_of(self, shard)), "the size of the header")
        parse_object(json.dumps(shard.metadata.values, indent=2), limits)

    def layout(self, shard: Shard) -> list[Segment]:
        text = json.dumps(shard.metadata.values, indent=2).encode()
        header = [_HEADER.pack(_MAGIC, 1, len(shard.entries), len(text)), text]
        offset = _HEADER.size + len(text)
        offset += sum(28 + len(entry.name.encode()) + 4 * len(entry.node.shape) for entry in shard.entries)
        for entry in shard.entries:
            name, node = entry.name.encode(), entry.node
            rank = len(node.shape)
            fields = (len(name), name, _NAMES.index(node.dtype), rank, *node.shape, offset, node.nbytes)
            header.append(struct.pack(f"<I{len(name)}sII{rank}IQQ", *fields))
            offset += node.nbytes
        return [b"".join(header), *shard.entries]


FORMAT = Mila()
FORMAT.writer = MilaWriter()
