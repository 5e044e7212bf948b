"""Layout nodes: a tensor as a description of where its bytes are. Equal nodes are tied weights.

Strides count units (see `DType`), and None means row-major. `layout` has the operations on nodes.
"""

from collections.abc import Iterator
from math import prod

from msgspec import Struct

from ckptio._model.blobs import Arguments, Blob, Encoded, Source
from ckptio._model.dtypes import DType, Shape


class _Node(Struct, frozen=True, gc=False, tag=str.lower, omit_defaults=True):
    dtype: DType
    shape: Shape

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        dtype = self.dtype
        return prod(self.shape) // dtype.block * dtype.unit_bytes


class Stored(_Node, frozen=True):
    """Little-endian units in a blob, the first of them `offset` bytes in."""

    blob: Blob
    offset: int
    strides: Shape | None = None


class View(_Node, frozen=True):
    """A strided view of another node's row-major units: a reshape, slice or transpose that did not fold."""

    node: "Node"
    offset: int = 0
    strides: Shape | None = None


class Tile(Struct, frozen=True, gc=False, array_like=True):
    origin: Shape
    node: "Node"


class Tiled(_Node, frozen=True):
    """Boxes that cover the shape exactly once."""

    tiles: tuple[Tile, ...]


class Map(_Node, frozen=True):
    """A kernel, by name, applied element by element to inputs of this same shape."""

    op: str
    inputs: "tuple[Node, ...]"


class Sparse(_Node, frozen=True):
    """The dense values of a sparse tensor. `parts` are its index tensors, then its values."""

    layout: str
    parts: "tuple[Node, ...]"


class Deferred(_Node, frozen=True):
    """A tensor that costs a request to locate. The format's `locate` does that on first use."""

    format: str
    source: Source
    args: Arguments


Node = Stored | View | Tiled | Map | Sparse | Deferred


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case View():
            return (node.node,)
        case Tiled():
            return tuple(tile.node for tile in node.tiles)
        case Map():
            return node.inputs
        case Sparse():
            return node.parts
    return ()


def leaves(node: Node) -> Iterator[Stored | Deferred]:
    if isinstance(node, Stored | Deferred):
        yield node
    else:
        for child in children(node):
            yield from leaves(child)


def source_of(leaf: Stored | Deferred) -> Source | None:
    if isinstance(leaf, Deferred):
        return leaf.source
    blob = leaf.blob
    if isinstance(blob, Encoded):
        return blob.source
    return blob if isinstance(blob, Source) else None


def sources(nodes: "list[Node]") -> list[Source]:
    """The files that `nodes` read, each once, in order of first use."""
    found: dict[Blob, Stored | Deferred] = {}
    for node in nodes:
        if type(node) is Stored:
            found[node.blob] = node
        else:
            found.update(
                (leaf.blob if isinstance(leaf, Stored) else leaf.source, leaf) for leaf in leaves(node)
            )
    return list(dict.fromkeys(source for leaf in found.values() if (source := source_of(leaf))))
