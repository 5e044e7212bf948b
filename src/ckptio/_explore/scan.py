"""One pass over tensors: read ahead by some threads and measured by others, within a memory budget."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple, TypeVar

import numpy as np

from ckptio._core.dtypes import DType, unit_dtype
from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import parse_size
from ckptio._ops import layout
from ckptio._ops.units import Array
from ckptio._repo.model import Model
from ckptio._storage.workers import Workers
from ckptio._stream.budget import MeasuringBudget
from ckptio._stream.strides import storage_order

T = TypeVar("T")
R = TypeVar("R")

_SAMPLE_RANGES = 8


class Units(NamedTuple):
    """Consecutive units of one tensor."""

    name: str
    dtype: DType
    units: Array

    def split(self, count: int) -> "tuple[Units, Units]":
        """The first `count` units, and the rest."""
        name, dtype, units = self
        return Units(name, dtype, units[:count]), Units(name, dtype, units[count:])


class Scan:
    def __init__(self, memory: int | str, streams: int = 1) -> None:
        self._reading, self.window, self._strip, self._threads = MeasuringBudget.of(
            parse_size(memory), streams
        )

    def read(self, model: Model) -> Generator[list[Units], None, None]:
        """Stream the model's tensors in order, a window at a time."""
        with closing(model.stream(self._reading, self.window, 64)) as filled:
            for parts, buffer in filled:
                yield [
                    Units(p.name, p.node.dtype, np.frombuffer(buffer[p.at : p.end], unit_dtype(p.node.dtype)))
                    for p in parts
                    if p.end > p.at
                ]

    def strips(self, piece: Units) -> Iterator[slice]:
        """Cut a piece into slices that stay in a core's cache."""
        step = self._strip // piece.dtype.block
        return (slice(start, start + step) for start in range(0, len(piece.units), step))

    def strips_of_one(self, model: Model) -> Generator[tuple[int, Array], None, None]:
        """The units of a model's only tensor, a strip at a time, each after its row-major position."""
        offset = 0
        with closing(self.read(model)) as windows:
            for (piece,) in windows:
                for strip in self.strips(piece):
                    yield offset + strip.start, piece.units[strip]
                offset += len(piece.units)

    def map(self, function: Callable[[T], R], jobs: Iterable[T]) -> Generator[R, None, None]:
        """Run jobs on threads, and yield the results in order, so that sums do not depend on timing."""

        def quietly(job: T) -> R:
            with np.errstate(all="ignore"):
                return function(job)

        running: deque[Future[R]] = deque()
        with Workers(self._threads) as workers:
            for job in jobs:
                running.append(workers.submit(quietly, job))
                if len(running) > self._threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()


def sampled(node: Node, nbytes: int) -> Node:
    """At most `nbytes` of a prepared node, from the middles of a few equal stretches of it."""
    if node.nbytes <= nbytes:
        return node
    if isinstance(node, Stored) and node.strides and node.dtype.block == 1:
        # A few rows of a transpose lie scattered over all of its storage.
        node = layout.transpose(node, tuple(storage_order(node.shape, node.strides)))
    total, wanted = node.count // node.dtype.block, max(1, nbytes // node.dtype.unit_bytes)
    ranges = min(_SAMPLE_RANGES, wanted)
    length = wanted // ranges
    slack = total // ranges - length
    # Staggered, or ranges shorter than a row would all fall on the same columns.
    stagger = min(length, slack // ranges)
    first = (slack - (ranges - 1) * stagger) // 2
    starts = (first + total * each // ranges + each * stagger for each in range(ranges))
    return layout.concat([layout.restride(node, (length * node.dtype.block,), at, None) for at in starts], 0)
