"""Casting a node to another dtype, and dequantising GGUF's blocks."""

from msgspec.structs import replace

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.nodes import Map, Node, Tile, Tiled, View
from ckptio._ops.layout import mapped
from ckptio._ops.model_ops import ROUNDED
from ckptio._ops.table import can_cast, operation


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
    """The node in another dtype. Where the node's own kernel can round to that type, no cast is added."""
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


def by_parts(name: str, node: Node, dtype: DType) -> Node:
    """A cast that reaches each part of a joined or reshaped node, whose own kernel can then round."""
    if node.dtype is dtype:
        return node
    if isinstance(node, Tiled):
        tiles = tuple(Tile(tile.origin, by_parts(name, tile.node, dtype)) for tile in node.tiles)
        return Tiled(dtype, node.shape, tiles)
    if isinstance(node, View) and node.dtype.block == dtype.block == 1:
        return View(dtype, node.shape, by_parts(name, node.node, dtype), node.offset, node.strides)
    is_widened = node.dtype is FLOAT32 and dtype in ROUNDED and uncast(node).dtype is dtype
    return uncast(node) if is_widened else cast(name, node, dtype)


def uncast(node: Node) -> Node:
    """The node that a cast was applied to; any other as it is."""
    return node.inputs[0] if type(node) is Map and node.op == "cast" else node
