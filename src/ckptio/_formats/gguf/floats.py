"""Floats as strict JSON, bit for bit: those that JSON has no number for become text.

The spellings are "Infinity", "-Infinity", "NaN", and "NaN(0xffc00000)" for a NaN with a sign or a payload.
"""

import struct
from math import isfinite
from typing import Any

from ckptio._formats.gguf.spec import STRUCT_CODES

_BITS = {
    "float32": {"Infinity": 0x7F8 << 20, "-Infinity": 0xFF8 << 20, "NaN": 0x7FC << 20},
    "float64": {"Infinity": 0x7FF0 << 48, "-Infinity": 0xFFF0 << 48, "NaN": 0x7FF8 << 48},
}
_SPELLINGS = {kind: {bits: text for text, bits in table.items()} for kind, table in _BITS.items()}
SAME_WIDTH = {"float32": "uint32", "float64": "uint64"}


def spell_floats(kind: str, values: list[Any], patterns: list[int]) -> list[Any]:
    """`values` with the ones that are not finite spelt out from their bit `patterns`."""
    spellings = _SPELLINGS[kind]
    return [
        value if isfinite(value) else spellings.get(bits) or f"NaN({bits:#x})"
        for value, bits in zip(values, patterns)
    ]


def pack_float(kind: str, value: Any) -> bytes:
    if not isinstance(value, str):
        return struct.pack("<" + STRUCT_CODES[kind], value)
    if value.startswith("NaN(") and value.endswith(")"):
        bits = int(value[4:-1], 16)
    elif value in _BITS[kind]:
        bits = _BITS[kind][value]
    else:
        raise ValueError("not a float")
    return struct.pack("<" + STRUCT_CODES[SAME_WIDTH[kind]], bits)
