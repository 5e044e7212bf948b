"""Layout nodes: a tensor as a description of where its bytes are. Equal nodes are tied weights.

Strides count units (see `DType`), and None means row-major. Nodes form a graph, in which an input may be
shared many times over and a chain may be thousands long, so nothing here recurses.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from ckptio._core.blobs import Arguments, Blob, Encoded, Source
from ckptio._core.dtypes import UINT8, DType, Shape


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
    """Little-endian units in a `blob`, the first of them `offset` bytes in, with any `strides` in units.

    >>> from ckptio import plugin
    >>> plugin.Stored(plugin.as_dtype("int16"), (2,), plugin.Memory(b"..abcd"), 2).nbytes
    4
    """

    blob: Blob
    offset: int
    strides: Shape | None = None


CrcAlgorithm = Literal["crc32", "crc32c"]


class Checksum(NamedTuple):
    """A CRC of 32 bits that a file records for the bytes of `node`."""

    label: str
    node: Stored
    crc32: int
    algorithm: CrcAlgorithm = "crc32"


class _Derived(_Node, frozen=True, gc=True, cache_hash=True):
    """A node with inputs."""

    def __post_init__(self) -> None:
        hash(self)  # Hashed now, from its inputs' cached hashes, it never needs to visit their inputs.

    __hash__ = Struct.__hash__

    def __eq__(self: Any, other: Any) -> bool:
        pairs, seen = [(self, other)], set()
        while pairs:
            a, b = pairs.pop()
            if a is not b and (id(a), id(b)) not in seen:
                seen.add((id(a), id(b)))
                if type(a) is not type(b) or hash(a) != hash(b) or _own_fields(a) != _own_fields(b):
                    return False
                pairs += zip(children(a), children(b))
        return True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self: Any) -> tuple[Any, ...]:
        if any(isinstance(child, _Derived) for child in children(self)):
            return _last, (flatten([self])[0],)
        return type(self), astuple(self)


class View(_Derived, frozen=True):
    """A view of another `node`'s row-major units, by `offset` and `strides`, for an edit that did not fold.

    >>> from ckptio import plugin
    >>> whole = plugin.Stored(plugin.as_dtype("int8"), (4,), plugin.Memory(b"abcd"), 0)
    >>> plugin.View(whole.dtype, (2,), whole, offset=1, strides=(2,)).count
    2
    """

    node: "Node"
    offset: int = 0
    strides: Shape | None = None


class Tile(Struct, frozen=True, gc=False, array_like=True):
    """A `node` whose first element lies at the index `origin` of a larger tensor.

    >>> from ckptio import plugin
    >>> plugin.Tile((2,), plugin.Stored(plugin.as_dtype("int8"), (2,), plugin.Memory(b"cd"), 0)).origin
    (2,)
    """

    origin: Shape
    node: "Node"


class Tiled(_Derived, frozen=True, dict=True):
    """Some `tiles` that cover the shape exactly once. `assemble` checks that they do.

    >>> from ckptio import plugin
    >>> half = plugin.Stored(plugin.as_dtype("int8"), (2,), plugin.Memory(b"ab"), 0)
    >>> plugin.Tiled(half.dtype, (4,), (plugin.Tile((0,), half), plugin.Tile((2,), half))).nbytes
    4
    """

    tiles: tuple[Tile, ...]

    @cached_property
    def _index(self) -> tuple[int, list[int], list[int], list[int]]:
        """The axis that is cut most, and the tiles in its order: their numbers, starts and furthest ends."""
        tiles = self.tiles
        axis = max(range(len(self.shape)), key=lambda axis: len({tile.origin[axis] for tile in tiles}))
        numbers = sorted(range(len(tiles)), key=lambda number: tiles[number].origin[axis])
        starts = [tiles[number].origin[axis] for number in numbers]
        ends = (start + tiles[number].node.shape[axis] for start, number in zip(starts, numbers))
        return axis, numbers, starts, list(accumulate(ends, max))

    def near(self, box: Sequence[range]) -> list[Tile]:
        """In order, the tiles that may hold part of a box that is not empty, found by bisection."""
        axis, numbers, starts, ends = self._index
        low, high = sorted((box[axis][0], box[axis][-1]))
        return [self.tiles[n] for n in sorted(numbers[bisect_right(ends, low) : bisect_right(starts, high)])]


class Map(_Derived, frozen=True):
    """The operation `op` on some `inputs`, with `args`. `_ops.table` says what each accepts and computes.

    >>> from ckptio import plugin
    >>> stored = plugin.Stored(plugin.as_dtype("int8"), (4,), plugin.Memory(b"abcd"), 0)
    >>> plugin.Map(plugin.as_dtype("float32"), (4,), "cast", (stored,)).nbytes
    16
    """

    op: str
    inputs: "tuple[Node, ...]"
    args: Arguments = ()


class Sparse(_Derived, frozen=True):
    """The dense values of a sparse tensor in some `layout`. `parts` are its index tensors, then its values.

    >>> from ckptio import plugin
    >>> indices = plugin.Stored(plugin.as_dtype("int64"), (1, 1), plugin.Memory(bytes(8)), 0)
    >>> values = plugin.Stored(plugin.as_dtype("int8"), (1,), plugin.Memory(b"a"), 0)
    >>> plugin.Sparse(values.dtype, (1000,), "coo", (indices, values)).nbytes
    1000
    """

    layout: str
    parts: "tuple[Node, ...]"


class Deferred(_Node, frozen=True):
    """A tensor in a `source` that costs a request to locate. On first use, its `format` does so from `args`.

    >>> from ckptio import plugin
    >>> def listed(source: plugin.Source, record: int) -> plugin.Deferred:
    ...     return plugin.Deferred(plugin.as_dtype("int8"), (4,), "bare", source, (record,))
    """

    format: str
    source: Source
    args: Arguments


class Ref(_Node, frozen=True):
    """Stands for an earlier node of a flat list, in a stored plan or a pickle."""

    index: int


Node = Stored | View | Tiled | Map | Sparse | Deferred | Ref


def byte_range(blob: Blob, offset: int, length: int) -> Stored:
    return Stored(UINT8, (length,), blob, offset)


def children(node: Node) -> tuple[Node, ...]:
    if type(node) is Stored:
        return ()
    if type(node) is Map:
        return node.inputs
    if type(node) is View:
        return (node.node,)
    if type(node) is Tiled:
        return tuple(tile.node for tile in node.tiles)
    return node.parts if type(node) is Sparse else ()


def with_children(node: Node, inputs: Sequence[Node]) -> Node:
    if type(node) is Map:
        return Map(node.dtype, node.shape, node.op, tuple(inputs), node.args)
    if type(node) is View:
        return replace(node, node=inputs[0])
    if type(node) is Tiled:
        return replace(node, tiles=tuple(Tile(tile.origin, each) for tile, each in zip(node.tiles, inputs)))
    return replace(node, parts=tuple(inputs)) if type(node) is Sparse else node


def _own_fields(node: Node) -> tuple[object, ...]:
    """All that tells two nodes of a kind apart, except their inputs."""
    match node:
        case View():
            return node.dtype, node.shape, node.offset, node.strides
        case Tiled():
            return node.dtype, node.shape, [tile.origin for tile in node.tiles]
        case Map():
            return node.dtype, node.shape, node.op, node.args, len(node.inputs)
        case Sparse():
            return node.dtype, node.shape, node.layout, len(node.parts)
    return astuple(node)


def walk(roots: Iterable[Node], inputs_of: Callable[[Node], Sequence[Node]] = children) -> Iterator[Node]:
    """Each distinct node once, after its inputs."""
    seen: set[Node] = set()
    path: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while path:
        for node in path[-1][1]:
            if node not in seen:
                seen.add(node)
                if inputs := inputs_of(node):
                    path.append((node, iter(inputs)))
                    break
                yield node
        else:
            if (finished := path.pop()[0]) is not None:
                yield finished


def flatten(roots: Iterable[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The graph as a list in which each input is a `Ref`, and the `Ref` of each node."""
    table: list[Node] = []
    refs: dict[Node, Node] = {}
    for node in walk(roots):
        refs[node] = Ref(node.dtype, node.shape, len(table))
        table.append(with_children(node, [refs[child] for child in children(node)]))
    return table, refs


def resolve(node: Node, earlier: Sequence[Node]) -> Node:
    """The node that a `Ref` stands for; any other as it is."""
    return earlier[node.index] if isinstance(node, Ref) else node


def unflatten(table: Iterable[Node]) -> list[Node]:
    nodes: list[Node] = []
    for node in table:
        nodes.append(with_children(node, [resolve(child, nodes) for child in children(node)]))
    return nodes


def _last(table: list[Node]) -> Node:
    return unflatten(table)[-1]


def nodes_in(root: Node) -> Iterable[Node]:
    """Each distinct node once, in order of first use. It is quicker than `walk`, which puts inputs first."""
    found: dict[Node, None] = {}
    pending = [root]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            if type(node) is not Stored:
                pending += children(node)[::-1]
    return found


def leaves(node: Node) -> Iterator[Stored | Deferred]:
    """Each distinct one once."""
    return iter([each for each in nodes_in(node) if type(each) is Stored or type(each) is Deferred])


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
            for leaf in leaves(node):
                found[leaf.blob if isinstance(leaf, Stored) else leaf.source] = leaf
    return list(dict.fromkeys(source for leaf in found.values() if (source := source_of(leaf))))


def first_names(nodes: Mapping[str, Node]) -> dict[str, str]:
    """For each tensor that is tied to an earlier one, that one's name."""
    seen: dict[Node, str] = {}
    return {
        name: first
        for name, node in nodes.items()
        if (first := seen.setdefault(node, name)) is not name and 0 not in node.shape
    }
