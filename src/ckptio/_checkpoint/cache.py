"""Small pieces of remote tensors, kept so that asking again costs no request."""

import threading
from collections import OrderedDict

from ckptio._model.blobs import Memory
from ckptio._model.nodes import Node, Stored, leaves, sources
from ckptio._model.sizes import KIB, MIB
from ckptio._storage.store import File

_LARGEST_PIECE, _CAPACITY, _OVERHEAD = MIB, 32 * MIB, 4 * KIB

_pieces: OrderedDict[Node, bytes] = OrderedDict()
_held = 0
_lock = threading.Lock()


def _is_open(node: Node) -> bool:
    files = [file for file in sources([node]) if isinstance(file, File)]
    return any(file.remote for file in files) and not any(file.store.closed for file in files)


def suits(node: Node) -> bool:
    """Not if the caller's own arrays are part of it, since those can change."""
    return (
        node.nbytes <= _LARGEST_PIECE
        and _is_open(node)
        and not any(isinstance(leaf, Stored) and isinstance(leaf.blob, Memory) for leaf in leaves(node))
    )


def get(node: Node) -> bytes | None:
    with _lock:
        if node in _pieces:
            _pieces.move_to_end(node)
        return _pieces.get(node)


def _drop(node: Node) -> None:
    global _held
    _held -= len(_pieces.pop(node)) + _OVERHEAD


def put(node: Node, data: bytes) -> None:
    global _held
    with _lock:
        if node not in _pieces:
            _pieces[node] = data
            _held += len(data) + _OVERHEAD
        while _held > _CAPACITY:
            _drop(next(iter(_pieces)))


def drop_closed() -> None:
    with _lock:
        for node in [node for node in _pieces if not _is_open(node)]:
            _drop(node)
