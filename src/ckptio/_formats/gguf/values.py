"""Metadata values as GGUF bytes, and the choice of a type for those that come without one."""

import struct
from collections.abc import Iterator
from typing import Any

from ckptio._formats.gguf.floats import SAME_WIDTH, pack_float
from ckptio._formats.gguf.spec import STRUCT_CODES, TAG_SEPARATOR, VALUE_TYPES
from ckptio._formats.gguf.strings import pack_texts

# For each Python type, the first of these that holds the value exactly. llama.cpp expects the first.
_CHOICES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    bool: ("bool",),
    int: ("uint32", "int32", "int64", "uint64"),
    float: ("float32", "float64"),
}


def pack_string(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data


def pack_value(value: Any, type_name: str) -> bytes:
    """Encode a value after its type tag. `fits` says whether this will succeed."""
    tags = iter(type_name.split(TAG_SEPARATOR))
    kind = next(tags)
    return struct.pack("<I", VALUE_TYPES.index(kind)) + _pack_items(kind, [value], tags)


def _pack_items(kind: str, items: list[Any], tags: Iterator[str]) -> bytes:
    if kind in SAME_WIDTH:
        return b"".join([pack_float(kind, item) for item in items])
    expected = {"array": list, "string": str, "bool": bool}.get(kind, int)
    if not set(map(type, items)) <= {expected}:
        raise TypeError(f"not {kind}")
    if kind == "string":
        return pack_texts(items)
    if kind == "array":
        return b"".join([_pack_array(item, tags) for item in items])
    return struct.pack(f"<{len(items)}{STRUCT_CODES[kind]}", *items)


def _pack_array(items: list[Any], tags: Iterator[str]) -> bytes:
    kind = next(tags, "")
    return struct.pack("<IQ", VALUE_TYPES.index(kind), len(items)) + _pack_items(kind, items, tags)


def fits(value: Any, type_name: str) -> bool:
    try:
        pack_value(value, type_name)
    except (TypeError, ValueError, OverflowError, struct.error):
        return False
    return True


def choose_type(value: Any) -> str | None:
    """A type that holds `value` exactly. ggml has none for null, objects, and nested or mixed lists."""
    items, prefix = (value, "array" + TAG_SEPARATOR) if isinstance(value, list) else ([value], "")
    present = set(map(type, items)) or {str}
    if present == {int, float}:
        present = {float}
    if len(present) > 1:
        return None
    for kind in _CHOICES.get(present.pop(), ()):
        if fits(value, prefix + kind) and (kind not in SAME_WIDTH or _exact(kind, items)):
            return prefix + kind
    return None


def _exact(kind: str, numbers: list[float]) -> bool:
    layout = struct.Struct(f"<{len(numbers)}{STRUCT_CODES[kind]}")
    return list(layout.unpack(layout.pack(*numbers))) == numbers
