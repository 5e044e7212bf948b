"""What a model's config.json says of its files, and when it must be written anew."""

import json
from typing import Any

WEIGHTS_KEY = "transformers_weights"
"""If a config has it, transformers loads the file that it names, and no other."""


def naming_weights(config: dict[str, Any] | None, file: str | None) -> dict[str, Any] | None:
    """`config`, true of these new weights. `file` is None where transformers would not accept its name."""
    if config is None or config.get(WEIGHTS_KEY) is None:
        return config
    return config | {WEIGHTS_KEY: file} if file else {k: v for k, v in config.items() if k != WEIGHTS_KEY}


def rewritten(config: dict[str, Any] | None, stored: dict[str, Any] | None) -> bytes | None:
    """The new config.json, or None if the `stored` one still holds, and can keep its own bytes."""
    if config is None or json.dumps(config, sort_keys=True) == json.dumps(stored, sort_keys=True):
        return None
    return json.dumps(config, indent=2).encode() + b"\n"
