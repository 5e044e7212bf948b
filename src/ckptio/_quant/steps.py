"""The steps from codes to values that the layouts share, as nodes."""

import struct
from collections.abc import Sequence

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import FLOAT32, UINT8, DType
from ckptio._core.nodes import Map, Node, Stored
from ckptio._ops import layout


def constant(numbers: Sequence[float]) -> Stored:
    return Stored(FLOAT32, (len(numbers),), Memory(struct.pack(f"<{len(numbers)}f", *numbers)), 0)


_E2M1 = constant([sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_E8M0 = constant([*(2.0 ** (exponent - 127) for exponent in range(255)), float("nan")])


def unpacked(words: Node, bits: int, order: str = "low") -> Node:
    """A byte for each code of `bits` bits in the words of the last axis."""
    count = words.shape[-1] * words.dtype.unit_bytes * 8 // bits
    return Map(UINT8, (*words.shape[:-1], count), "unpack", (words,), (bits, order))


def taken(table: Node, indices: Node) -> Node:
    """`table[..., indices]`."""
    return Map(FLOAT32, (*table.shape[:-1], *indices.shape), "take", (table, indices))


def e2m1(pairs: Node) -> Node:
    """The values of 4-bit floats that lie two to a byte, the low half first."""
    return taken(_E2M1, unpacked(pairs, 4))


def floats(node: Node) -> Node:
    return node if node.dtype is FLOAT32 else layout.mapped(node, "cast", FLOAT32)


def factors(scales: Node) -> Node:
    """Scales as float32. One that is stored as a byte is a power of two."""
    return taken(_E8M0, scales) if scales.dtype is UINT8 else floats(scales)


def first(node: Node, count: int) -> Node:
    """The first `count` values of each row, which leaves out the padding."""
    return layout.narrow(node, [*map(range, node.shape[:-1]), range(count)])


def turned(node: Node) -> Node:
    """The node with its last two axes swapped."""
    rank = len(node.shape)
    return layout.transpose(node, (*range(rank - 2), rank - 1, rank - 2))


def repeated(node: Node, axis: int, times: int, extent: int) -> Node:
    if node.shape[axis] == extent:
        return node
    shape = (*node.shape[:axis], extent, *node.shape[axis + 1 :])
    return Map(FLOAT32, shape, "repeat", (node,), (axis, times))


def scaled(codes: Node, size: int, scale: Node, zero: Node | None = None, dtype: DType = FLOAT32) -> Node:
    """`(codes - zero) * scale`, with a scale for each `size` codes of a row, or for all if that is 0."""
    inputs = (codes, scale) if zero is None else (codes, scale, zero)
    return Map(dtype, codes.shape, "scale", inputs, (size if scale.shape[-1] > 1 else 0,))
