"""Small pieces of remote tensors, kept so that asking again costs no request."""

from collections import OrderedDict
from typing import Any

from ckptio._core.blobs import Memory
from ckptio._core.nodes import Node, Stored, leaves, nodes_in, sources
from ckptio._core.process import process_lock
from ckptio._core.sizes import KIB, MIB
from ckptio._storage.store import File

_LARGEST_PIECE, _CAPACITY = MIB, 32 * MIB


def suits(node: Node) -> bool:
    """Whether to cache a node: one that is small, remote and open, with no caller's array that may change."""
    if type(node) is Stored and isinstance(node.blob, File):
        return node.blob.remote and not node.blob.store.closed and node.nbytes <= _LARGEST_PIECE
    if node.nbytes > _LARGEST_PIECE:
        return False
    files = [file for file in sources([node]) if isinstance(file, File)]
    return (
        any(file.remote for file in files)
        and not any(file.store.closed for file in files)
        and not any(isinstance(leaf, Stored) and isinstance(leaf.blob, Memory) for leaf in leaves(node))
    )


def _cost(node: Node) -> int:
    """The memory that an entry takes, with its key, which may hold a long list of positions."""
    return node.nbytes + sum(KIB + 40 * len(getattr(each, "args", ())) for each in nodes_in(node))


class Cache:
    """A least-recently-used cache of pieces, shared by a checkpoint and all that is derived from it."""

    def __init__(self) -> None:
        self._pieces: OrderedDict[Node, bytes] = OrderedDict()
        self._held = 0
        self._lock = process_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def get(self, node: Node) -> bytes | None:
        with self._lock():
            if node in self._pieces:
                self._pieces.move_to_end(node)
            return self._pieces.get(node)

    def put(self, node: Node, data: bytes) -> None:
        with self._lock():
            if node not in self._pieces:
                self._pieces[node] = data
                self._held += _cost(node)
            while self._held > _CAPACITY:
                self._held -= _cost(self._pieces.popitem(last=False)[0])

    def clear(self) -> None:
        with self._lock():
            self._pieces.clear()
            self._held = 0
