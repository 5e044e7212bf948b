"""The inputs of a tensor that are read once and kept in memory, since many of its parts need them."""

import threading
from collections import Counter

from ckptio._core.errors import LimitError
from ckptio._core.nodes import Map, Node, Sparse, Stored, Tiled, View, children, leaves, walk
from ckptio._core.sizes import MIB, format_size
from ckptio._ops import layout, sparse
from ckptio._ops.units import Array, backed_by, empty
from ckptio._stream.budget import ComputingBudget
from ckptio._stream.program import Densified, needs_reading
from ckptio._stream.strides import is_permuted

# Sorting the runs of a sparse tensor takes several arrays of int64.
_INDEX_BYTES = 40


def _reused_inputs(node: Map) -> list[Node]:
    """The inputs that the parts of a node share, or that are so small that one read of them is cheaper."""
    if node.op == "matmul":
        return list(node.inputs)
    # The rows of these come from separate rows of their first input, whatever its shape.
    by_rows = node.op in ("gather", "unpack", "block_scale", "quantize", "row_norm")
    return [each for each in node.inputs if each.shape != node.shape and not by_rows]


def _is_turned(node: Node) -> bool:
    """Whether each part of the result would need a piece of every stored row, as with GPTQ's columns."""
    return isinstance(node, Stored | View) and bool(node.strides and is_permuted(node.shape, node.strides))


def _repeated(graph: list[Node]) -> set[Node]:
    """The nodes of which different parts of the result need the same elements."""
    users = Counter(child for node in graph for child in children(node))
    # Within one part, an input that several operations share is read once anyway.
    joined = any(isinstance(node, Tiled) for node in graph)
    found = {node for node, count in users.items() if count > 1 and joined}
    unpacked = [node for node in graph if isinstance(node, Map) and node.op == "unpack"]
    found.update(node.inputs[0] for node in unpacked if _is_turned(node.inputs[0]))
    found.update(
        node.node for node in graph if isinstance(node, View) and node.node in unpacked and _is_turned(node)
    )
    for node in reversed(graph):
        if node in found:
            # A summary of rows, such as a norm, is small, but its input is needed only once.
            is_summary = isinstance(node, Map) and node.op == "row_norm"
            found.update(() if is_summary or needs_reading(node) else children(node))
        elif isinstance(node, Map):
            found.update(_reused_inputs(node))
    return found


def _is_only_chunks(node: Node) -> bool:
    """Whether it is tiles that share nothing. There may be thousands, and a walk of them takes long."""
    return type(node) is Tiled and len({t.node for t in node.tiles if type(t.node) is Stored}) == len(
        node.tiles
    )


def _check_sparse(node: Sparse, budget: ComputingBudget) -> None:
    runs = node.parts[-1].count // sparse.run_length(node)
    needed = sum(part.nbytes for part in node.parts) + _INDEX_BYTES * runs
    if needed > budget.most:
        raise LimitError(f"its sparse form takes {format_size(needed)} to expand: raise --memory (memory=)")


class SharedInputs:
    """Buffers for a tensor's shared inputs, and as `node` the tensor over them.

    `node` may be computed once `ready` is set: after the `buffers` are filled and `finish` is called.
    """

    def __init__(self, original: Node, budget: ComputingBudget) -> None:
        self.original = self.node = original
        self.buffers: dict[Node, Array] = {}
        self._dense: list[Densified] = []
        self.ready = threading.Event()
        graph = [] if _is_only_chunks(original) else list(walk([original]))
        for each in graph:
            if isinstance(each, Sparse):
                _check_sparse(each, budget)
                self.buffers |= {leaf: empty(leaf) for leaf in leaves(each) if needs_reading(leaf)}
        # The bound by the tensor's own size holds the sum down when many small tensors are in flight.
        room, repeated = min(budget.shared, max(MIB, 4 * original.nbytes)), _repeated(graph)
        candidates = [each for each in graph if each in repeated and needs_reading(each)]
        for each in sorted(candidates, key=lambda each: each.nbytes):
            if (room := room - each.nbytes) >= 0:
                self.buffers.setdefault(each, empty(each))
        if self.buffers or any(isinstance(each, Sparse) for each in graph):
            self.node = layout.substitute(original, self._replacement)
        else:
            self.ready.set()

    def _replacement(self, node: Node) -> Node | None:
        if isinstance(node, Sparse):
            self._dense.append(blob := Densified(node))
            return Stored(node.dtype, node.shape, blob, 0)
        return backed_by(node, self.buffers[node]) if node in self.buffers else None

    def finish(self) -> None:
        """Index the sparse inputs, and let the waiting tasks go on."""
        for blob in self._dense:
            blob.index()
        self.ready.set()
