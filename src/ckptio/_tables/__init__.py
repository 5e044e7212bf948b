"""Facts about models, as data. `make tables` writes each with scripts/NAME_table.py, bar the name maps."""

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any


@cache
def load(name: str) -> dict[str, Any]:
    """A table, which every caller shares and none may change."""
    table: dict[str, Any] = json.loads((Path(__file__).parent / f"{name}.json").read_bytes())
    return table


@lru_cache(64)
def entry(name: str, key: str) -> dict[str, Any] | None:
    """One entry of a table that is too large to load whole, and so is a zip of JSON files."""
    from zipfile import ZipFile

    with ZipFile(Path(__file__).with_name(f"{name}.zip")) as table:
        return json.loads(table.read(f"{key}.json")) if f"{key}.json" in table.NameToInfo else None
