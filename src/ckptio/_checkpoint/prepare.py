"""The last steps before tensors are read: locating them, and refusing absurd expansions."""

from collections import defaultdict
from collections.abc import Mapping

from ckptio._formats import registry
from ckptio._model.blobs import Blob, Encoded, Memory, Source
from ckptio._model.dtypes import unit_shape
from ckptio._model.errors import concerning, quote
from ckptio._model.limits import Limits
from ckptio._model.nodes import Deferred, Node, Stored, leaves, sources
from ckptio._ops.layout import span, strides_of, substitute
from ckptio._storage.store import File, Store
from ckptio._storage.workers import parallel_map


def stores_of(nodes: list[Node]) -> list[Store]:
    return list(dict.fromkeys(source.store for source in sources(nodes) if isinstance(source, File)))


def located(tensors: Mapping[str, Node], limits: Limits) -> Mapping[str, Node]:
    """The tensors with every `Deferred` resolved, in one batch for each file."""
    waiting = {
        name: deferred
        for name, node in tensors.items()
        if type(node) is not Stored
        and (deferred := [leaf for leaf in leaves(node) if type(leaf) is Deferred])
    }
    if not waiting:
        return tensors
    batches: defaultdict[tuple[str, File], dict[Deferred, None]] = defaultdict(dict)
    for leaf in (leaf for deferred in waiting.values() for leaf in deferred):
        assert isinstance(leaf.source, File)
        if leaf not in leaf.source.located:
            batches[leaf.format, leaf.source][leaf] = None

    def locate(key: tuple[str, File]) -> None:
        format, source = key
        with concerning(source.url):
            source.located.update(
                zip(batches[key], registry.named(format).locate(list(batches[key]), limits))
            )

    def found(leaf: Deferred) -> Node:
        assert isinstance(leaf.source, File)
        return leaf.source.located[leaf]

    parallel_map(locate, batches)
    return {name: substitute(node, found) if name in waiting else node for name, node in tensors.items()}


def _held(leaf: Stored) -> int:
    """The stored bytes that a view draws on."""
    return span(unit_shape(leaf.dtype, leaf.shape), strides_of(leaf)) * leaf.dtype.unit_bytes


def _check_expansion(tensors: Mapping[str, Node], limits: Limits) -> None:
    """Stride 0, aliases and sparse tensors let a few bytes describe terabytes."""
    total = sum(node.nbytes for node in tensors.values())
    if total <= min(limits.max_expanded_tensor_bytes, limits.max_expanded_bytes):
        return
    blobs: set[Blob] = set()
    for name, node in tensors.items():
        stored = [leaf for leaf in leaves(node) if isinstance(leaf, Stored)]
        blobs.update(leaf.blob for leaf in stored)
        if node.nbytes > limits.max_expanded_tensor_bytes:
            held = sum(map(_held, stored))
            if node.nbytes > limits.max_expansion * held:
                what = f"the size in bytes of {quote(name)}, which repeats {held:,} stored bytes,"
                limits.check("max_expanded_tensor_bytes", node.nbytes, what)
    held = sum(blob.size for blob in blobs if isinstance(blob, Source | Memory | Encoded))
    if total > limits.max_expansion * held:
        limits.check(
            "max_expanded_bytes", total, f"the size in bytes of tensors that repeat {held:,} stored bytes"
        )


def prepare(tensors: Mapping[str, Node], limits: Limits) -> Mapping[str, Node]:
    """The same tensors, ready for the stream layer."""
    tensors = located(tensors, limits)
    _check_expansion(tensors, limits)
    return tensors
