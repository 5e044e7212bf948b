"""The options that a job may set for itself."""

import json
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

from ckptio._bulk.rows import COLUMNS
from ckptio._model.errors import ArgumentError, quote


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _switch(value: Any) -> bool:
    return isinstance(value, bool)


def _size(value: Any) -> bool:
    return type(value) in (int, str)


def _globs(value: Any) -> bool:
    return _text(value) or (isinstance(value, list | tuple) and all(map(_text, value)))


def _renaming(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_text, [*value, *value.values()]))
    rules = value if isinstance(value, list | tuple) else [value]
    return all("=" in rule if _text(rule) else _globs(rule) and len(rule) == 2 for rule in rules)


_SWITCHES = ("allow_skipped", "server_copy", "fsync", "dequantize", "strict", "update")
_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("to", "ties", "subtree", "cast", "quantize", "adapter", "files_from"), (_text, "text")),
    **dict.fromkeys(("max_shard_size", "memory"), (_size, 'a size, such as "5GB"')),
    **dict.fromkeys(("select", "exclude", "keep"), (_globs, "a glob, or a list of them")),
    **dict.fromkeys(_SWITCHES, (_switch, "true or false")),
    "rename": (_renaming, 'a list of "REGEX=NEW", or an object of old and new names'),
}
_FORBIDDEN = {"recipe", "overwrite", "limits", "limit"}
_FORBIDDEN |= {f"{side}_option{s}" for side in ("storage", "source", "dest") for s in ("", "s")}


def options_in(row: Mapping[Any, Any]) -> dict[str, Any]:
    """As they were given. A null leaves the run's own setting."""
    given = {key: value for key, value in row.items() if value is not None}
    if forbidden := sorted(_FORBIDDEN.intersection(given)):
        raise ArgumentError(
            f"a job may not set {forbidden[0]}, since a list of jobs must not run code or widen what the run "
            "can do: give it for the whole run"
        )
    options = {key: value for key, value in given.items() if key in _KINDS}
    for key, value in options.items():
        fits, wanted = _KINDS[key]
        if not fits(value):
            raise ArgumentError(f"{key} takes {wanted}, not {quote(json.dumps(value, default=str))}")
    return options


def unknown_keys(row: Mapping[Any, Any]) -> list[str]:
    """A warning for each."""
    notes = []
    for key in (str(key) for key in row if not (key in _KINDS or key in COLUMNS or key in _FORBIDDEN)):
        names = [*_KINDS, *sorted(_FORBIDDEN), *COLUMNS]
        (nearest,) = get_close_matches(key[:100].lower().strip("-"), names, n=1, cutoff=0)
        notes.append(f"ignoring the key {quote(key)}, which is not an option: the nearest is {nearest!r}")
    return notes


def for_plan(options: Mapping[str, Any]) -> dict[str, Any]:
    """As keywords of `ckptio.plan`, which takes no rules in the command line's spelling."""
    keywords = {key: value for key, value in options.items() if key != "update"}
    if not isinstance(rules := keywords.get("rename", {}), dict):
        listed = [rules] if _text(rules) else rules
        keywords["rename"] = [rule.rpartition("=")[::2] if _text(rule) else tuple(rule) for rule in listed]
    return keywords
