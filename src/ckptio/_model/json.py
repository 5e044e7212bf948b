"""JSON that strangers wrote: indexes, configs and metadata."""

import json
from collections.abc import Mapping
from typing import Any

from ckptio._model.errors import ArgumentError, FormatError, quote
from ckptio._model.limits import Limits


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise FormatError(f"the JSON gives two different values for {quote(key)}: remove one")
    return found


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return depth


def parse_object(data: bytes | str, limits: Limits, *, finite: bool = True) -> dict[str, Any]:
    """A JSON object. With `finite`, NaN and Infinity become text, so that the result is strict JSON."""
    limits.check("max_json_bytes", len(data), "the size of the JSON")
    try:
        value = json.loads(data, object_pairs_hook=_unique, parse_constant=str if finite else float)
    except RecursionError:
        raise FormatError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise FormatError("the JSON is not an object")
    limits.check("max_depth", _depth(value), "the nesting of the JSON")
    return value


def strict(values: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's metadata as strict JSON."""
    try:
        return parse_object(json.dumps(dict(values)), Limits())
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"metadata must be JSON-compatible: {error}") from None
