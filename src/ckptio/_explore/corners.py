"""The few values of a tensor that its display shows, read within a small allowance."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ckptio._core.blobs import Blob, Encoded, Memory, Source
from ckptio._core.dtypes import unit_dtype
from ckptio._core.errors import LimitError, StorageError
from ckptio._core.nodes import Deferred, Node, Stored, leaves, nodes_in
from ckptio._core.ranges import merged
from ckptio._core.sizes import format_size
from ckptio._core.workers import Workers, parallel_map
from ckptio._explore.values import exact
from ckptio._ops import layout
from ckptio._ops.units import Array
from ckptio._repo.model import Model
from ckptio._storage.store import File
from ckptio._stream import pieces as cache
from ckptio._stream.loading import read_into
from ckptio._stream.strides import extent

MOST_REQUESTS, MOST_BYTES = 4, 200_000
# A read retries for a minute, and nobody wants to wait that long for a cell's output.
_MOST_SECONDS = 15
# A small tensor is shown whole. A vector wraps around, so it may be longer.
_MOST_ROWS, _MOST_COLUMNS, _MOST_OF_A_VECTOR = 32, 32, 256
# The rows and columns to show at each end, in order of preference.
_EDGES = ((4, 4), (3, 4), (3, 3), (2, 4), (4, 2), (2, 2), (1, 4), (4, 1), (1, 1))
_VECTOR_EDGES = (8, 4, 2, 1)


class Corners(NamedTuple):
    """Some rows and columns of a tensor, whose rows run over all its axes but the last."""

    rows: list[int]
    columns: list[int]
    values: Array


class _Extent(NamedTuple):
    source: Source
    start: int
    stop: int


def _ends(length: int, edge: int) -> list[range]:
    return [range(length)] if length <= 2 * edge + 1 else [range(edge), range(length - edge, length)]


def _choices(rows: int, columns: int) -> Iterator[tuple[list[range], list[range]]]:
    """The rows and columns that could be shown, from the most to the fewest."""
    if rows <= _MOST_ROWS and columns <= (_MOST_OF_A_VECTOR if rows == 1 else _MOST_COLUMNS):
        yield [range(rows)], [range(columns)]
    for down, across in [(1, edge) for edge in _VECTOR_EDGES] if rows == 1 else _EDGES:
        yield _ends(rows, down), _ends(columns, across)


def _picked(node: Node, rows: Sequence[int], columns: Sequence[range]) -> Node:
    """A flat node of these columns of these rows."""
    width = node.shape[-1]
    if any(map(layout.is_gather, nodes_in(node))):  # Listed columns lie apart, so each is a range of its own.
        columns = [range(at, at + 1) for run in columns for at in run]
    pieces = (
        piece
        for row in rows
        for run in columns
        for piece in layout.flat_pieces(node, row * width + run.start, row * width + run.stop)
    )
    return layout.concat([layout.reshape(piece, (piece.count,)) for piece in pieces], 0)


def _ranges(stored: Sequence[Stored], most: int) -> list[_Extent]:
    """The fewest bytes that cover the leaves in `most` ranges, as far as their files allow.

    The usual planner would save bytes by spending any number of requests.
    """
    by_source: defaultdict[Source, list[tuple[int, int]]] = defaultdict(list)
    for leaf in stored:
        if isinstance(leaf.blob, Source):
            by_source[leaf.blob].append(extent(leaf))
    for extents in by_source.values():
        extents.sort()
    gaps = [b[0] - a[1] for extents in by_source.values() for a, b in pairwise(merged(extents, 0))]
    # The widest gaps part the ranges, one for each request that is to spare.
    gap = max(sorted(gaps, reverse=True)[max(0, most - len(by_source)) :], default=0)
    return [_Extent(source, *run[:2]) for source, each in by_source.items() for run in merged(each, gap)]


def _in_memory(node: Node, ranges: list[_Extent]) -> Node:
    """Fetch the ranges, and return the node with its leaves in memory."""
    fetched = parallel_map(lambda each: Memory(each.source.read(each.start, each.stop - each.start)), ranges)

    def moved(leaf: Node) -> Node | None:
        for each, blob in zip(ranges, fetched):
            if type(leaf) is Stored and leaf.blob is each.source and each.start <= leaf.offset < each.stop:
                return replace(leaf, blob=blob, offset=leaf.offset - each.start)
        return None

    return layout.substitute(node, moved)


def _unlocated(node: Node) -> int:
    """How many of the node's leaves still cost a request to locate."""
    return sum(
        isinstance(leaf, Deferred) and isinstance(leaf.source, File) and leaf not in leaf.source.located
        for leaf in leaves(node)
    )


class ReadAllowance:
    """The requests and bytes that one display has left, counted from when this is made."""

    def __init__(self, model: Model) -> None:
        self._stores = model.stores
        self._before = self._traffic()

    def _traffic(self) -> tuple[int, int]:
        return sum(store.requests for store in self._stores), sum(store.bytes for store in self._stores)

    def left(self) -> tuple[int, int]:
        requests, nbytes = (now - then for now, then in zip(self._traffic(), self._before))
        return MOST_REQUESTS - requests, MOST_BYTES - nbytes


def _affordable(node: Node, allowance: ReadAllowance) -> list[_Extent] | None:
    """The ranges to fetch for the node, or None if they would pass the allowance."""
    stored = [leaf for leaf in leaves(node) if isinstance(leaf, Stored)]
    blobs: set[Blob] = {leaf.blob for leaf in stored}
    encoded = [blob for blob in blobs if isinstance(blob, Encoded)]
    requests, nbytes = allowance.left()
    # Compressed data is read from its start, by its own decoder, so all of it counts.
    requests, nbytes = requests - len(encoded), nbytes - sum(blob.length for blob in encoded)
    # Half of the requests are often enough, and the Hub may need one of its own to renew a link.
    for ranges in (_ranges(stored, requests // 2), _ranges(stored, requests)):
        if len(ranges) <= requests and sum(each.stop - each.start for each in ranges) <= nbytes:
            return ranges
    return None


def _read(model: Model, pieces: cache.Cache | None, allowance: ReadAllowance) -> Corners:
    ((name, node),) = model.stored.items()
    node = layout.reshape(node, node.shape or (1,))
    for row_runs, column_runs in _choices(prod(node.shape[:-1]), node.shape[-1]):
        rows, columns = ([at for run in runs for at in run] for runs in (row_runs, column_runs))
        # Each tensor that is yet to be located takes a request for that, and another for its data.
        if 2 * _unlocated(picked := _picked(node, rows, column_runs)) > allowance.left()[0]:
            continue
        picked = model.with_tensors({name: picked}).prepared()[name]
        kept = pieces if cache.suits(picked) else None
        if (data := kept.get(picked) if kept else None) is None:
            if (ranges := _affordable(picked, allowance)) is None:
                continue
            read_into(name, _in_memory(picked, ranges), buffer := memoryview(bytearray(picked.nbytes)))
            data = bytes(buffer)
            if kept:
                kept.put(picked, data)
        with np.errstate(all="ignore"):
            values = exact(np.frombuffer(data, unit_dtype(node.dtype)), node.dtype)
        return Corners(rows, columns, values.reshape(len(rows), len(columns)))
    compressed = any(isinstance(leaf, Stored) and isinstance(leaf.blob, Encoded) for leaf in leaves(node))
    raise LimitError(
        f"{'the data is compressed, and ' if compressed else ''}reading even its corners would take more "
        f"than {MOST_REQUESTS} requests or {format_size(MOST_BYTES)}. Call .to_numpy() to read it"
    )


def corners(model: Model, pieces: cache.Cache | None, allowance: ReadAllowance) -> Corners:
    """Read the corners of the model's one tensor, which has values and is in no block type."""
    with Workers(1) as workers:
        reading = workers.submit(_read, model, pieces, allowance)
        if not wait([reading], _MOST_SECONDS).done:
            raise StorageError(f"the store did not send them within {_MOST_SECONDS} seconds")
        return reading.result()
