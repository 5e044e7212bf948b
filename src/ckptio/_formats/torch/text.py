"""Pickled scalars and keys, as strict JSON and as parts of names."""

import math
from typing import Any

from ckptio._formats.pickle.values import Call, Global

OTHER_KEY = "<key>"
_LONGEST_BYTES = 4096


def valid(text: str) -> str:
    """Plain text that UTF-8 can encode: lone surrogates are spelled out."""
    return str(text) if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def json_scalar(value: Any) -> Any:
    """A pickled scalar as strict JSON. What JSON cannot hold becomes text."""
    if isinstance(value, str):
        return valid(value)
    if type(value) is int and not -(1 << 63) <= value < 1 << 64:
        return str(value) if value.bit_length() <= 256 else f"<an integer of {value.bit_length():,} bits>"
    if type(value) is float and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if type(value) is bytes:
        is_short = len(value) <= _LONGEST_BYTES
        return value.decode("utf-8", "backslashreplace") if is_short else f"<{len(value):,} bytes>"
    return str(value) if type(value) is complex else value


def key_text(key: Any) -> str:
    """A dict key, already made JSON, as part of a name. An enum is its value, and a tuple is "a,b"."""
    if type(key) is dict and key.keys() == {"__class__", "0"}:
        key = key["0"]
    parts = key if type(key) is list else [key]
    if all(part is None or isinstance(part, str | int | float) for part in parts):
        return ",".join(map(str, parts))
    return OTHER_KEY


def described(call: Call) -> str | complex | None:
    """The usual spelling of a device, a path, a layout or a complex number."""
    match call.name, call.args:
        case "torch.device" | "torch.serialization._get_layout", (str(name),):
            return name
        case "torch.device", (str(kind), int(index)):
            return f"{kind}:{json_scalar(index)}"
        case "builtins.complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "builtins.getattr", (Global() as owner, str(attribute)):
            return f"{owner}.{attribute}"
        case name, parts if name.startswith("pathlib.") and len(parts) <= 256:
            if all(type(part) is str and len(part) <= _LONGEST_BYTES for part in parts):
                return "/".join(parts).replace("//", "/")
    return None
