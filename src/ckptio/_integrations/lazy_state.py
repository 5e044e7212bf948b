"""A state dict for transformers, whose tensors are read as it asks for them, and a little ahead of that."""

import mmap
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch

from ckptio._core.batching import batched
from ckptio._core.nodes import Node, first_names
from ckptio._core.notes import Note
from ckptio._core.progress import metered
from ckptio._core.sizes import MIB
from ckptio._ops import indexing
from ckptio._stream.placing import place

# transformers reads on four threads at most, which leaves a store's connections idle.
_GROUP_BYTES, _GROUPS_AT_ONCE = 32 * MIB, 8
_LEAST_MAPPED_BYTES = MIB // 4


class _NamedSize(NamedTuple):
    name: str
    nbytes: int


def _empty(node: Node) -> Any:
    """Pages that go back to the system with the tensor. malloc would keep each expert that gets stacked."""
    dtype = getattr(torch, node.dtype)
    if node.nbytes < _LEAST_MAPPED_BYTES:
        return torch.empty(node.shape, dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, node.nbytes, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(node.shape)


class _LazySlice:
    """All that transformers asks of a tensor that it has not read yet."""

    def __init__(self, state: "LazyState", name: str, node: Node) -> None:
        self._state, self._name, self._node = state, name, node
        self.dtype, self.shape = getattr(torch, node.dtype), torch.Size(node.shape)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, key: Any) -> Any:
        if key is ... and (whole := self._state.take(self._name)) is not None:
            return whole
        return self._state.read({self._name: indexing.index(self._node, key)})[self._name]


class LazyState:
    """Each tensor is handed over once and forgotten, so that what transformers replaces is freed."""

    def __init__(self, nodes: dict[str, Node], order: list[str]) -> None:
        """`order` has the names as transformers will ask for them."""
        self.slices = {name: _LazySlice(self, name, node) for name, node in nodes.items()}
        self.notes: list[Note] = []
        """The doubts that the values gave."""
        self._nodes, self._first = nodes, first_names({name: nodes[name] for name in order})
        self._takers = Counter(self._first.get(name, name) for name in order)
        self._groups = list(
            batched((_NamedSize(name, nodes[name].nbytes) for name in self._takers), _GROUP_BYTES)
        )
        self._group_of = {each.name: number for number, group in enumerate(self._groups) for each in group}
        self._started: dict[int, Future[dict[str, Any]]] = {}
        self._pool, self._lock = ThreadPoolExecutor(_GROUPS_AT_ONCE, "ckptio"), threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._started.clear()

    def read(self, nodes: dict[str, Node]) -> dict[str, Any]:
        targets = {name: _empty(node) for name, node in nodes.items()}
        with metered(False, "loading", 0) as meter:
            self.notes.extend(place(nodes, targets, meter).notes())
        return targets

    def _start(self, first: int, count: int) -> None:
        with self._lock:
            for number in range(len(self._groups))[first : first + count]:
                if number not in self._started:
                    nodes = {each.name: self._nodes[each.name] for each in self._groups[number]}
                    self._started[number] = self._pool.submit(self.read, nodes)

    def start_early(self) -> None:
        """Read the first tensors while transformers builds the model, if it is going to want them whole."""
        self._start(0, 2 * _GROUPS_AT_ONCE)

    def take(self, name: str) -> Any:
        """None if it has been taken before. Tied names share one tensor, as they do in torch."""
        name = self._first.get(name, name)
        number = self._group_of[name]
        self._start(number, _GROUPS_AT_ONCE)
        arrived = self._started[number].result()
        with self._lock:
            self._takers[name] -= 1
            return arrived[name] if self._takers[name] > 0 else arrived.pop(name, None)
