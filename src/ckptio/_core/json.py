"""JSON that strangers wrote: indexes, configs and metadata."""

import json
from collections.abc import Mapping
from math import isfinite
from typing import Any

import msgspec

from ckptio._core.blobs import Source
from ckptio._core.errors import ArgumentError, FormatError, error_prefix, quote
from ckptio._core.limits import Limits


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        # NaN differs from itself, but its text does not.
        if (first := found.setdefault(key, value)) != value and json.dumps(first) != json.dumps(value):
            raise FormatError(f"the JSON gives two different values for {quote(key)}: remove one")
    return found


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return depth


def _finite(text: str) -> float | str:
    return number if isfinite(number := float(text)) else text


def check_items(data: bytes, limits: Limits) -> None:
    """Two bytes of JSON can make an object of fifty, so bound their number before parsing.

    A key and its value count as one item, so that an index of `max_tensors` names is within the default.
    """
    if len(data) > limits.max_array_items:
        items = data.count(b",") + data.count(b"[") + data.count(b"{")
        limits.check("max_array_items", items, "the number of items in the JSON")


def parse_object(data: bytes | str, limits: Limits, *, finite: bool = True) -> dict[str, Any]:
    """A JSON object. With `finite`, NaN and Infinity become text, so that the result is strict JSON."""
    data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    limits.check("max_json_bytes", len(data), "the size of the JSON")
    check_items(data, limits)
    number = _finite if finite else float
    try:
        value = json.loads(data, object_pairs_hook=_unique, parse_float=number, parse_constant=number)
        msgspec.json.encode(value)  # Refuses half a surrogate pair, which nothing could write or print.
    except RecursionError:
        raise FormatError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise FormatError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise FormatError("the JSON is not an object")
    limits.check("max_depth", _depth(value), "the nesting of the JSON")
    return value


def read_object(source: Source, limits: Limits, *, finite: bool = True) -> dict[str, Any]:
    """The JSON object in a file. One that is too large is refused before it is fetched."""
    with error_prefix(source.url):
        limits.check("max_json_bytes", source.size, "the size of the JSON")
        return parse_object(source.read(0, source.size), limits, finite=finite)


def strict(values: Mapping[str, Any], *, is_config: bool = False) -> dict[str, Any]:
    """A checked copy of a caller's metadata or config. Real configs hold Infinity, so there it stays."""
    try:
        return parse_object(json.dumps(dict(values)), Limits(), finite=not is_config)
    except (TypeError, ValueError) as error:
        what = "a config" if is_config else "metadata"
        raise ArgumentError(f"{what} must be a JSON-compatible mapping: {error}") from None


def copied(value: Any) -> Any:
    """`copy.deepcopy` takes several times as long over a tokenizer's vocabulary."""
    if isinstance(value, dict):
        return {key: copied(each) for key, each in value.items()}
    return list(map(copied, value)) if isinstance(value, list) else value
