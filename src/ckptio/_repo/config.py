"""What a model's config.json forbids, and when it must be written anew."""

import json
from collections.abc import Mapping
from typing import Any

from ckptio._model.errors import PlanError, quote


def check_unquantised(config: Mapping[str, Any] | None, remedy: str) -> None:
    if quantization := (config or {}).get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise PlanError(
            f"the model is quantised with {quote(str(method or 'an unnamed method'))} (see config.json), and "
            f"a cast would part the weights from their scales: {remedy}"
        )


def rewritten(config: dict[str, Any] | None, stored: dict[str, Any] | None) -> bytes | None:
    """The new config.json, or None if the `stored` one still holds, and can keep its own bytes."""
    if config is None or json.dumps(config, sort_keys=True) == json.dumps(stored, sort_keys=True):
        return None
    return json.dumps(config, indent=2).encode() + b"\n"
