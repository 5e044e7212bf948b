"""A list of jobs in JSON Lines, and the options that one of its lines may set."""

import json
import re
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import msgspec

from ckptio._core.errors import ArgumentError, error_prefix, quote
from ckptio._core.notes import CODES, Note, noted, warn_of
from ckptio._core.options import OPTIONS, as_texts
from ckptio._records.rows import COLUMNS, is_job
from ckptio._storage.urls import StorageOptions, locate

_FORBIDDEN = {name for name, option in OPTIONS.items() if option.type.in_json is None}
_FORBIDDEN |= {"limit", "source_option", "dest_option", "storage_option", "storage_options"}
_KNOWN = [*OPTIONS, *sorted(_FORBIDDEN), *COLUMNS]


def _widening(what: str) -> ArgumentError:
    return ArgumentError(
        f"a job may not {what}, since a list of jobs must not run code or widen what the run can do: give it "
        "for the whole run"
    )


@lru_cache(256)
def _misspelt(key: str) -> str | None:
    """The option that this key is a slip for. A word of the user's own, such as `name`, is none."""
    plain = re.sub(r"[-\s]", "_", key[:100].lower().strip("- "))
    alike = [name for name in OPTIONS if abs(len(name) - len(plain)) <= 1 + len(name) // 10]
    return next(iter(get_close_matches(plain, alike, n=1, cutoff=0.75)), None)


def options_in(row: Mapping[Any, Any]) -> dict[str, Any]:
    """The job's own options, as they were given. A null leaves the run's."""
    given = {key: value for key, value in row.items() if value is not None}
    for key in sorted(_FORBIDDEN.intersection(given)):
        raise _widening(f"set {key}")
    for key in (str(key) for key in given if key not in _KNOWN):
        if meant := _misspelt(key):
            raise ArgumentError(f"the key {quote(key)} is not an option: write {meant!r}, or rename it")
    own = {key: value for key, value in given.items() if key in OPTIONS}
    for key, value in own.items():
        try:
            msgspec.convert(value, OPTIONS[key].type.in_json)
        except msgspec.ValidationError:
            given_text = quote(json.dumps(value, default=str))
            raise ArgumentError(f"{key} takes {OPTIONS[key].type.spelled}, not {given_text}") from None
    for code in (each.partition(":")[0] for each in as_texts(own.get("allow", ()))):
        if code in CODES and CODES[code].guards_output:
            raise _widening(f"allow {code}")
    return own


def unknown_keys(row: Mapping[Any, Any]) -> list[Note]:
    notes = []
    for key in (str(key) for key in row if key not in _KNOWN):
        (nearest,) = get_close_matches(key[:100].lower().strip("-"), _KNOWN, n=1, cutoff=0)
        text = f"ignoring the key {quote(key)}, which is not an option: the nearest is {nearest!r}"
        notes.append(noted("unknown-key", text, [key]))
    return notes


def read_jobs(url: str, storage: StorageOptions | None) -> list[dict[str, Any]]:
    """The jobs in a file, or with "-" on standard input. A report's rows of jobs are jobs too."""
    if url == "-":
        name, data = url, sys.stdin.buffer.read()
    else:
        file = locate(url, storage).file()
        name, data = file.url, file.read(0, file.size)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} is not JSON Lines in UTF-8 ({error})") from None
    jobs, keys = [], dict[str, None]()
    for number, line in enumerate(re.split("\r\n?|\n", text), 1):
        if not line.strip():
            continue
        try:
            row, problem = json.loads(line), "lacks a source or a dest"
        except (ValueError, RecursionError) as error:
            row, problem = None, f"is not JSON ({getattr(error, 'msg', error)})"
        if not is_job(row):
            continue
        places = {key: row.get(key) if isinstance(row, dict) else None for key in ("source", "dest")}
        if not all(place and isinstance(place, str) for place in places.values()):
            raise ArgumentError(
                f'line {number:,} of {name} {problem}: write one {{"source": "...", "dest": "..."}} a line'
            )
        with error_prefix(f"line {number:,} of {name}"):
            jobs.append(places | options_in(row))
        keys |= dict.fromkeys(row)
    warn_of(unknown_keys(keys))
    return jobs
