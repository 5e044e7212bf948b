"""A quantiser's scales, kept from the pass that makes its codes, so that the weight is read only once."""

import threading
from collections.abc import Iterable, Iterator
from itertools import pairwise

from msgspec.structs import replace

from ckptio._core.nodes import Map, Node
from ckptio._ops.layout import narrow
from ckptio._ops.table import by_product, row_step
from ckptio._ops.units import Array, backed_by, empty
from ckptio._stream.reads import wait_until_set


def followed_by_scales(nodes: Iterable[Node], most: int) -> set[Node]:
    """The quantised tensors whose scales are the next tensor, and take at most `most` bytes."""
    return {
        node
        for node, following in pairwise(nodes)
        if type(node) is Map and following.nbytes <= most and by_product(node) == following
    }


class CachedScales:
    """Holds the scales of a tensor of `codes` in `units`, which fills as its rows are computed."""

    def __init__(self, codes: Map, original: Node) -> None:
        """`codes` is the `original` tensor, perhaps over inputs that are kept in memory."""
        self.codes, self.node, self._scales = codes, by_product(original), codes.inputs[-1]
        self.units = empty(self._scales)
        self.planned = self._computed = 0
        """In rows of the codes."""
        self._lock, self._complete = threading.Lock(), threading.Event()

    def slabs(self, start: int, stop: int, size: int) -> Iterator[tuple[range, Node, Node]]:
        """Cut rows into slabs of about `size` source bytes. Yield the rows, their scales and their codes."""
        step, weight = row_step(self.codes), self.codes.inputs[0]
        count = max(1, size * weight.shape[0] // weight.nbytes // step) * step
        over_held = replace(self.codes, inputs=(weight, backed_by(self._scales, self.units)))
        for first in range(start, stop, count):
            rows = range(first, min(stop, first + count))
            self.planned = rows.stop
            scale_rows = range(first // step, rows.stop // step)
            scales = narrow(self._scales, [scale_rows, range(self.units.shape[1])])
            yield rows, scales, narrow(over_held, [rows, range(self.codes.shape[1])])

    def note_computed(self, rows: range) -> None:
        with self._lock:
            self._computed += len(rows)
            if self._computed == self.codes.shape[0]:
                self._complete.set()

    def copy(self, start: int, out: Array) -> None:
        """Fill `out` with the scales from `start` on, once all have been computed."""
        wait_until_set(self._complete)
        out[...] = self.units.reshape(-1)[start : start + len(out)]
