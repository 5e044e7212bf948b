"""The last steps before tensors are read: locating them, and refusing absurd expansions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ckptio._core.blobs import Encoded, Memory, Source
from ckptio._core.dtypes import unit_shape
from ckptio._core.errors import PlanError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Map, Node, Stored, children, leaves, nodes_in, sources, walk
from ckptio._core.workers import parallel_map
from ckptio._formats import registry
from ckptio._ops.layout import span, strides_of, substitute
from ckptio._ops.table import operation
from ckptio._quant.values import why_unreadable
from ckptio._storage.store import File, Store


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
        with error_prefix(source.url):
            batch = list(batches[key])
            source.located.update(zip(batch, registry.named(format).locate(batch, limits)))

    def found(node: Node) -> Node | None:
        if isinstance(node, Deferred) and isinstance(node.source, File):
            return node.source.located[node]
        return None

    parallel_map(locate, batches)
    return {name: substitute(node, found) if name in waiting else node for name, node in tensors.items()}


def _stored_bytes(leaf: Stored) -> int:
    """The bytes of the file that a view draws on. Compressed ones count as they lie there."""
    nbytes = span(unit_shape(leaf.dtype, leaf.shape), strides_of(leaf)) * leaf.dtype.unit_bytes
    blob = leaf.blob
    return -(-nbytes * blob.length // max(1, blob.size)) if isinstance(blob, Encoded) else nbytes


def _described(root: Node) -> Iterator[tuple[Node, int]]:
    """What a file could have described, with the stored bytes behind it: the tensor, or its operands.

    Arithmetic may make much from little, as a product does, but only the user can ask for it.
    """
    behind: dict[Node, int | None] = {}
    for node in walk([root]):
        if why := why_unreadable(node):
            raise PlanError(why)
        inputs = [behind[child] for child in children(node)]
        if None in inputs or (isinstance(node, Map) and not operation(node.op).from_file):
            behind[node] = None
            yield from ((child, held) for child, held in zip(children(node), inputs) if held is not None)
        else:
            behind[node] = _stored_bytes(node) if isinstance(node, Stored) else sum(filter(None, inputs))
    if (held := behind[root]) is not None:
        yield root, held


def _check_expansion(tensors: Mapping[str, Node], limits: Limits) -> None:
    """Compression, stride 0, aliases and sparse tensors let a few bytes describe terabytes."""
    total = 0
    for name, tensor in tensors.items():
        if type(tensor) is Stored and (nbytes := tensor.nbytes) <= limits.max_expanded_tensor_bytes:
            total += nbytes
            continue
        for node, held in _described(tensor):
            total += node.nbytes
            if node.nbytes > limits.max_expansion * held:
                what = f"the size in bytes of {quote(name)}, which expands {held:,} stored bytes,"
                limits.check("max_expanded_tensor_bytes", node.nbytes, what)
    if total > limits.max_expanded_bytes:
        blobs = {
            leaf.blob for tensor in tensors.values() for leaf in leaves(tensor) if isinstance(leaf, Stored)
        }
        sizes = (
            blob.length if isinstance(blob, Encoded) else blob.size
            for blob in blobs
            if isinstance(blob, Source | Memory | Encoded)
        )
        if total > limits.max_expansion * (held := sum(sizes)):
            what = f"the size in bytes of tensors that expand {held:,} stored bytes"
            limits.check("max_expanded_bytes", total, what)


def _is_ready(tensors: Mapping[str, Node], limits: Limits) -> bool:
    """Whether there is nothing to locate or to refuse, which is far quicker to see than what there is."""
    total, most = 0, limits.max_expanded_tensor_bytes
    for tensor in tensors.values():
        for node in (tensor,) if type(tensor) is Stored else nodes_in(tensor):
            total += (nbytes := node.nbytes)
            if nbytes > most or (
                type(node) is not Stored and (type(node) is Deferred or why_unreadable(node))
            ):
                return False
        if total > limits.max_expanded_bytes:
            return False
    return True


def prepare(tensors: Mapping[str, Node], limits: Limits) -> Mapping[str, Node]:
    """The same tensors, ready for the stream layer."""
    if _is_ready(tensors, limits):
        return tensors
    tensors = located(tensors, limits)
    _check_expansion(tensors, limits)
    return tensors
