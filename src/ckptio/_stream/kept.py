"""The inputs of a tensor that are read once and kept in memory, since many of its parts need them."""

import threading
from collections import Counter

import numpy as np

from ckptio._model.blobs import Memory
from ckptio._model.errors import LimitError
from ckptio._model.nodes import Map, Node, Sparse, Stored, Tiled, children, leaves, walk
from ckptio._model.sizes import MIB, format_size
from ckptio._ops import layout, sparse
from ckptio._storage.workers import check_cancelled
from ckptio._stream.budget import Computing
from ckptio._stream.buffers import Array
from ckptio._stream.program import Densified, empty, needs_reading

# Sorting the runs of a sparse tensor takes several arrays of int64.
_INDEX_BYTES = 40


def _repeated(graph: list[Node]) -> set[Node]:
    """The nodes of which different parts of the result need the same elements."""
    users = Counter(child for node in graph for child in children(node))
    # Within one part, an input that several operations share is read once anyway.
    joined = any(isinstance(node, Tiled) for node in graph)
    found = {node for node, count in users.items() if count > 1 and joined}
    for node in reversed(graph):
        if node in found:
            found.update(children(node))
        elif isinstance(node, Map):
            found.update(each for each in node.inputs if each.shape != node.shape or node.op == "matmul")
    return found


def _check_sparse(node: Sparse, budget: Computing) -> None:
    runs = node.parts[-1].count // sparse.run_length(node)
    needed = sum(part.nbytes for part in node.parts) + _INDEX_BYTES * runs
    if needed > budget.most:
        raise LimitError(f"its sparse form takes {format_size(needed)} to expand: raise --memory (memory=)")


class Kept:
    """`node` is the tensor over the kept inputs. It is ready after the `buffers` are filled and `finish`."""

    def __init__(self, original: Node, budget: Computing) -> None:
        self.original = self.node = original
        self.buffers: dict[Node, Array] = {}
        self._dense: list[Densified] = []
        self._ready = threading.Event()
        graph = list(walk([original]))
        for each in graph:
            if isinstance(each, Sparse):
                _check_sparse(each, budget)
                self.buffers |= {leaf: empty(leaf) for leaf in leaves(each) if needs_reading(leaf)}
        # The bound by the tensor's own size holds the sum down when many small tensors are in flight.
        room, repeated = min(budget.kept, max(MIB, 4 * original.nbytes)), _repeated(graph)
        for each in sorted(
            (each for each in graph if each in repeated and needs_reading(each)), key=lambda each: each.nbytes
        ):
            if (room := room - each.nbytes) >= 0:
                self.buffers.setdefault(each, empty(each))
        if self.buffers or any(isinstance(each, Sparse) for each in graph):
            self.node = layout.substitute(original, self._replacement)
        else:
            self._ready.set()

    def _replacement(self, node: Node) -> Node | None:
        if isinstance(node, Sparse):
            self._dense.append(blob := Densified(node))
            return Stored(node.dtype, node.shape, blob, 0)
        if node in self.buffers:
            return Stored(
                node.dtype, node.shape, Memory(self.buffers[node].reshape(-1).view(np.uint8).data), 0
            )
        return None

    def finish(self) -> None:
        for blob in self._dense:
            blob.index()
        self._ready.set()

    def wait(self) -> None:
        """The task that finishes it was queued earlier, and if that fails, the stream is cancelled."""
        while not self._ready.wait(0.1):
            check_cancelled()
