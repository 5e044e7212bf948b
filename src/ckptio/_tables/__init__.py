"""Facts about models, as data. `make tables` writes each NAME.json with scripts/NAME_table.py."""

import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def load(name: str) -> dict[str, Any]:
    """A table, which every caller shares and none may change."""
    table: dict[str, Any] = json.loads(Path(__file__).with_name(f"{name}.json").read_bytes())
    return table
