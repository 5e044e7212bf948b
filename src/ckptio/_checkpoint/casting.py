"""Which casts exist, and what one does to the config."""

from typing import Any

from msgspec.structs import replace

from ckptio._model.dtypes import FLOAT32, DType
from ckptio._model.errors import UnsupportedError, quote
from ckptio._model.nodes import Map, Node
from ckptio._ops.layout import mapped
from ckptio._ops.model_rows import ROUNDED
from ckptio._ops.table import can_cast, operation

_CONFIG_DTYPES = ("float16", "bfloat16", "float32", "float64")


def dequantized(name: str, node: Node, dtype: DType) -> Node:
    """The values of a block type; any other node as it is."""
    if node.dtype.block == 1:
        return node
    from ckptio._ops.blocks import DEQUANTIZABLE

    if node.dtype not in DEQUANTIZABLE:
        raise UnsupportedError(
            f"tensor {quote(name)} is {node.dtype}, which ckptio cannot dequantize: "
            "read its blocks with raw=True, or exclude it"
        )
    return cast(name, mapped(node, "dequantize", FLOAT32), dtype)


def cast(name: str, node: Node, dtype: DType) -> Node:
    source = node.dtype
    if source is dtype:
        return node
    if source.kind == "float" and source.block > 1:
        return dequantized(name, node, dtype)
    if source.kind == "quantized":
        raise UnsupportedError(f"tensor {quote(name)} is quantised as {source}: use dequantize, not cast")
    if not can_cast(source, dtype):
        raise UnsupportedError(f"cannot cast tensor {quote(name)} from {source} to {dtype}")
    if isinstance(node, Map) and source is FLOAT32 and dtype in ROUNDED and operation(node.op).rounds:
        return replace(node, dtype=dtype)
    return mapped(node, "cast", dtype)


def _with_dtype(config: dict[str, Any], dtype: str, *, add: bool) -> dict[str, Any]:
    changed = {
        key: _with_dtype(value, dtype, add=False)
        if isinstance(value, dict) and key.endswith("_config")
        else value
        for key, value in config.items()
    }
    # Older transformers reads one key, and newer the other.
    keys = ("dtype", "torch_dtype")
    if add or any(config.get(key) in _CONFIG_DTYPES for key in keys):
        changed |= dict.fromkeys(keys, dtype)
    return changed


def config_after_cast(config: dict[str, Any] | None, dtype: DType | None) -> dict[str, Any] | None:
    if config is None or dtype not in _CONFIG_DTYPES or "peft_type" in config:
        return config
    # diffusers records no dtype, and warns of keys that it does not know.
    return _with_dtype(config, str(dtype), add="_class_name" not in config)
