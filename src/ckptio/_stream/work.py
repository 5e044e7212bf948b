"""The walk from nodes to tasks that fill buffers. Estimating is the same walk, with no buffers."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ckptio._model.blobs import Blob, Encoded
from ckptio._model.dtypes import Shape, unit_dtype, unit_shape
from ckptio._model.errors import concerning, quote
from ckptio._model.nodes import Map, Node, Sparse, Stored, Tiled, View
from ckptio._ops import kernels as ops
from ckptio._ops.layout import flat_pieces, row_major, span, strides_of, transpose
from ckptio._stream import tuning
from ckptio._stream.buffers import Array
from ckptio._stream.reads import Cursor, Read, Task, tasks_for
from ckptio._stream.strides import Span, is_permuted, spans, storage_order

# Fills its second argument from its first; None copies.
Kernel = Callable[[Array, Array], None] | None
Range = tuple[Node, int, int]


@dataclass
class Session:
    """What the tasks of one stream share."""

    long_read: int = 0
    """Lets reads straight into their buffers be this long, if that is longer than usual."""
    overflowed: set[str] = field(default_factory=set)
    cursors: dict[Encoded, Cursor] = field(default_factory=dict)
    sparse: tuple[Sparse, tuple[Array, Array]] | None = None
    sparse_lock: threading.Lock = field(default_factory=threading.Lock)


def unit_count(node: Node) -> int:
    return node.count // node.dtype.block


def _put(units: Array, out: Array, kernel: Kernel) -> None:
    if kernel is None:
        np.copyto(out, units)
    else:
        kernel(units, out)


def _expansion(node: Map) -> int:
    """How many of the node's units one unit of its input becomes."""
    return node.inputs[0].dtype.block // node.dtype.block


def _needs_staging(node: Node, start: int, stop: int) -> bool:
    """Whether these units exist only once a kernel has made more than them, or from several inputs."""
    if isinstance(node, Map):
        return len(node.inputs) > 1 or bool(start % _expansion(node) or stop % _expansion(node))
    return isinstance(node, Sparse)


class Work:
    """Collects what some buffers need, so that neighbouring reads can merge."""

    def __init__(self, session: Session, *, dry: bool = False, name: str = "") -> None:
        self._session, self._dry, self._name = session, dry, name
        self._reads: defaultdict[Blob, list[Read]] = defaultdict(list)
        self._staged: list[Task] = []

    def add(self, name: str, node: Node, start: int, stop: int, buffer: memoryview) -> None:
        """Have the row-major units [start, stop) of `node` put in `buffer`."""
        if start == stop:
            return
        if type(node) is Stored and node.strides is None:
            unit = node.dtype.unit_bytes
            target = _ignore if self._dry else buffer
            self._reads[node.blob].append((node.offset + start * unit, (stop - start) * unit, target))
        else:
            self._name = name
            out = _nowhere(node, stop - start) if self._dry else np.frombuffer(buffer, unit_dtype(node.dtype))
            self._flat(node, start, stop, out, None)

    def tasks(self, cursors: dict[Encoded, Cursor] | None = None) -> Iterator[Task]:
        cursors = self._session.cursors if cursors is None else cursors
        for blob, reads in self._reads.items():
            yield from tasks_for(blob, reads, cursors, self._session.long_read)
        yield from self._staged

    def _is_flat(self, out: Array) -> bool:
        return self._dry or out.flags.c_contiguous

    def _flat(self, node: Node, start: int, stop: int, out: Array, kernel: Kernel) -> None:
        """`out` is contiguous, with the units on its first axis."""
        if _needs_staging(node, start, stop):
            self._stage(node, (stop - start,), (1,), start, out, kernel)
        elif isinstance(node, Map) and (block := _expansion(node)) > 1:
            self._flat(
                node.inputs[0],
                start // block,
                stop // block,
                out.reshape(-1, block),
                self._before(node, kernel),
            )
        else:
            at = 0
            for piece in flat_pieces(node, start, stop):
                part = out[at : (at := at + unit_count(piece))]
                self._place(piece, part.reshape(unit_shape(piece.dtype, piece.shape) + out.shape[1:]), kernel)

    def _place(self, node: Node, out: Array, kernel: Kernel) -> None:
        """`out` has the node's shape in units, then one more axis if `kernel` expands blocks."""
        shape = unit_shape(node.dtype, node.shape)
        if isinstance(node, Stored):
            self._stored(node, shape, out, kernel)
        elif isinstance(node, Tiled):
            for tile in node.tiles:
                if tile.node.count:
                    axes = zip(unit_shape(node.dtype, tile.origin), unit_shape(node.dtype, tile.node.shape))
                    box: Any = (*(slice(first, first + extent) for first, extent in axes), ...)
                    self._place(tile.node, out[box], kernel)
        elif isinstance(node, Map) and len(node.inputs) == 1 and _expansion(node) == 1:
            self._place(node.inputs[0], out, self._before(node, kernel))
        else:
            view = node if isinstance(node, View) else View(node.dtype, node.shape, node)
            if view.strides is None and self._is_flat(out):
                flat = out.reshape(-1, *out.shape[len(shape) :])
                self._flat(view.node, view.offset, view.offset + len(flat), flat, kernel)
            else:
                self._stage(view.node, shape, strides_of(view), view.offset, out, kernel)

    def _before(self, node: Map, then: Kernel) -> Kernel:
        """The node's kernel followed by `then`, so that a chain runs on a piece while it is in the cache."""
        name, overflowed = self._name, self._session.overflowed
        blocks = (_expansion(node),) if _expansion(node) > 1 else ()

        def kernel(units: Array, out: Array) -> None:
            result = out if then is None else np.empty(units.shape + blocks, unit_dtype(node.dtype))
            if ops.apply(node, result, units):
                overflowed.add(name)
            if then is not None:
                then(result, out)

        return kernel

    def _stored(self, node: Stored, shape: Shape, out: Array, kernel: Kernel) -> None:
        unit, strides = node.dtype.unit_bytes, strides_of(node)
        if node.strides is None and self._is_flat(out):
            out = out.reshape(-1, *out.shape[len(shape) :])
            shape, strides = out.shape[:1], (1,)
            if kernel is None and not self._dry:
                self._reads[node.blob].append((node.offset, node.nbytes, out.view(np.uint8).data))
                return
        elif node.dtype.block == 1 and is_permuted(shape, strides) and span(shape, strides) > 2 * prod(shape):
            # A slab of a transpose: gather its short runs first, and turn them together.
            order = storage_order(shape, strides)
            gathered = transpose(node, tuple(order))
            steps = row_major(gathered.shape)
            self._stage(
                gathered, shape, tuple(steps[order.index(a)] for a in range(len(shape))), 0, out, kernel
            )
            return
        tuned, dtype = tuning.for_blob(node.blob), unit_dtype(node.dtype)

        def consume(each: Span, data: memoryview) -> None:
            _put(each.view(np.frombuffer(data, dtype)), each.out, kernel)

        for each in spans(
            shape, strides, 0, out, tuned.scratch // unit, lambda rows: tuned.gap(rows) // unit
        ):
            self._reads[node.blob].append(
                (node.offset + each.start * unit, each.count * unit, partial(consume, each))
            )

    def _stage(
        self, node: Node, shape: Shape, strides: Shape, start: int, out: Array, kernel: Kernel
    ) -> None:
        """Fill `out` from a strided view of `node`, by way of temporaries that each task makes for itself."""
        tuned, unit = tuning.for_nodes([node]), node.dtype.unit_bytes
        # A task that held `self` would make a cycle, and keep its window until the next garbage collection.
        session, name = self._session, self._name

        def run(each: Span) -> None:
            units = _compute(session, name, node, each.start, each.start + each.count)
            _put(each.view(units), each.out, kernel)

        for each in spans(
            shape, strides, start, out, tuned.scratch // unit, lambda rows: tuned.large_gap // unit
        ):
            fetched = _estimate_staged(node, each.start, each.start + each.count) if self._dry else 0
            self._staged.append(Task(partial(run, each), 3 * each.count * unit, fetched))


def _ignore(data: memoryview) -> None:
    pass


def _nowhere(node: Node, count: int) -> Array:
    return np.broadcast_to(np.empty((), unit_dtype(node.dtype)), (count,))


def _inputs(node: Node, start: int, stop: int) -> list[Range]:
    """What has to be read for these units."""
    if not _needs_staging(node, start, stop):
        return [(node, start, stop)]
    if isinstance(node, Sparse):
        return [(part, 0, unit_count(part)) for part in node.parts]
    assert isinstance(node, Map)
    block = _expansion(node)
    return [(each, start // block, -(-stop // block)) for each in node.inputs]


def _estimate_staged(node: Node, start: int, stop: int) -> int:
    if isinstance(node, Sparse) and start:
        return 0  # its parts are kept from the first span on
    return estimate(_inputs(node, start, stop))[0]


def estimate(ranges: list[Range]) -> tuple[int, int]:
    """The bytes and the reads that it would take to fetch `ranges` together."""
    work = Work(Session(), dry=True)
    for node, start, stop in ranges:
        work.add("", node, start, stop, memoryview(b""))
    fetched = [task.fetched for task in work.tasks() if task.fetched]
    return sum(fetched), len(fetched)


def _read_now(session: Session, name: str, node: Node, start: int, stop: int) -> Array:
    out = np.empty(stop - start, unit_dtype(node.dtype))
    work = Work(session)
    work.add(name, node, start, stop, out.view(np.uint8).data)
    # Turns on the stream's cursors belong to tasks that may be queued behind this one.
    for task in work.tasks(cursors={}):
        task.run()
    return out


def _compute(session: Session, name: str, node: Node, start: int, stop: int) -> Array:
    if isinstance(node, Sparse):
        return _densify(session, name, node, start, stop)
    inputs = [_read_now(session, name, *each) for each in _inputs(node, start, stop)]
    if not (isinstance(node, Map) and _needs_staging(node, start, stop)):
        return inputs[0]
    block = _expansion(node)
    out = np.empty(inputs[0].shape + ((block,) if block > 1 else ()), unit_dtype(node.dtype))
    ops.apply(node, out, *inputs)
    return out.reshape(-1)[start % block :][: stop - start]


def _densify(session: Session, name: str, node: Sparse, start: int, stop: int) -> Array:
    from ckptio._ops.sparse import coordinates

    with session.sparse_lock, concerning(f"tensor {quote(name)}"):
        if session.sparse is None or session.sparse[0] != node:
            parts = [
                _read_now(session, name, part, 0, unit_count(part)).reshape(part.shape) for part in node.parts
            ]
            session.sparse = node, coordinates(node, parts)
        indices, values = session.sparse[1]
    low, high = np.searchsorted(indices, [start, stop])
    out = np.zeros(stop - start, unit_dtype(node.dtype))
    out[indices[low:high] - start] = values[low:high].view(out.dtype)
    return out
