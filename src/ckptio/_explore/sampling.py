"""The part of a tensor that stands for the whole, and that costs about its own size to fetch."""

from msgspec.structs import replace

from ckptio._core.blobs import Encoded
from ckptio._core.nodes import Node, Stored, leaves, sources
from ckptio._core.sizes import KIB, MIB
from ckptio._ops import layout
from ckptio._stream.pipeline import cost
from ckptio._stream.strides import storage_order

# Each range takes a request, so a small sample has fewer.
_FEWEST_RANGES, _MOST_RANGES, _RANGE_BYTES = 4, 8, 32 * KIB
# A stream of samples reads a third more, between them, which makes twice what was asked.
_MOST_FETCHED = 1.5
_MEMORY, _MOST_SHRINKS = 512 * MIB, 5


def _spread(node: Node, nbytes: int, ranges: int) -> Node:
    """At most `nbytes` of the node, from the middles of this many equal stretches of it."""
    if node.nbytes <= nbytes:
        return node
    total, wanted = node.count // node.dtype.block, max(1, nbytes // node.dtype.unit_bytes)
    if any(map(_is_deflated, leaves(node))):
        return _start_of(node, wanted)
    ranges = min(ranges, wanted)
    length = wanted // ranges
    slack = total // ranges - length
    # Staggered, or ranges shorter than a row would all fall on the same columns.
    stagger = min(length, slack // ranges)
    first = (slack - (ranges - 1) * stagger) // 2
    starts = (first + total * each // ranges + each * stagger for each in range(ranges))
    return layout.concat([piece for at in starts for piece in _pieces(node, at, at + length)], 0)


def _pieces(node: Node, start: int, stop: int) -> list[Node]:
    """These row-major units as vectors, each of which reads only its own box of the node's inputs."""
    return [layout.reshape(each, (each.count,)) for each in layout.flat_pieces(node, start, stop)]


def _is_deflated(node: Node) -> bool:
    return isinstance(node, Stored) and isinstance(node.blob, Encoded) and node.blob.codec == "deflate"


def _start_of(node: Node, units: int) -> Node:
    """The first units. A zip's deflated member has no other part that can be reached without the rest."""

    def cut(leaf: Node) -> Node | None:
        if not (isinstance(leaf, Stored) and isinstance(blob := leaf.blob, Encoded) and _is_deflated(leaf)):
            return None
        size = leaf.offset + layout.span(leaf.shape, layout.strides_of(leaf)) * leaf.dtype.unit_bytes
        # Deflate's fixed codes take at most nine bits a byte, and encoders choose nothing longer.
        length = min(blob.length, size * 9 // 8 + KIB)
        return replace(leaf, blob=Encoded(blob.source, blob.offset, length, min(size, blob.size), blob.codec))

    return layout.substitute(_pieces(node, 0, units)[0], cut)


def _fetched(node: Node) -> int:
    return cost({"": node}, _MEMORY, _MEMORY // 8, is_sample=True)[0]


def sampled(node: Node, nbytes: int) -> Node:
    """At most `nbytes` of a prepared node. Where values cost more than their size to fetch, it has fewer."""
    if isinstance(node, Stored) and node.strides and node.dtype.block == 1 and node.nbytes > nbytes:
        # A few rows of a transpose lie scattered over all of its storage.
        node = layout.transpose(node, tuple(storage_order(node.shape, node.strides)))
    ranges = min(max(_FEWEST_RANGES, nbytes // _RANGE_BYTES), _MOST_RANGES)
    sample, most = _spread(node, nbytes, ranges), nbytes * _MOST_FETCHED
    if (isinstance(node, Stored) and node.strides is None) or not sources([node]):
        return sample
    if (fetched := _fetched(sample)) > most and len(node.shape) > 1 and node.dtype.block == 1:
        # So may those of a tensor that is computed from a transpose, as GPTQ's weights are.
        turned = layout.transpose(node, tuple(reversed(range(len(node.shape)))))
        if (less := _fetched(other := _spread(turned, nbytes, ranges))) < fetched:
            node, sample, fetched = turned, other, less
    for _ in range(_MOST_SHRINKS):
        if fetched <= most:
            break
        # Fewer values may not help, where each range needs a whole compressed chunk or group of codes.
        for size, count in (
            (sample.nbytes * nbytes // fetched, ranges),
            (sample.nbytes // 2, ranges // 2 or 1),
        ):
            if (less := _fetched(smaller := _spread(node, size, count))) < 0.8 * fetched:
                sample, fetched, ranges = smaller, less, count
                break
        else:
            break
    return sample
