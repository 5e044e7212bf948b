"""One pass over tensors: read ahead by some threads and measured by others, within a memory budget."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from ckptio._core.dtypes import DType, unit_dtype
from ckptio._core.nodes import Node, Stored, nodes_in
from ckptio._core.sizes import parse_size
from ckptio._core.workers import Workers
from ckptio._ops.units import Array
from ckptio._repo.model import Model
from ckptio._stream.budget import MeasuringBudget
from ckptio._stream.loading import read_into

T = TypeVar("T")
R = TypeVar("R")

_MOST_SMALL = 1 << 20
# Several times what the temporaries of a complex number take.
_BYTES_A_SMALL_ELEMENT = 256


class Units(NamedTuple):
    """Consecutive units of one tensor."""

    name: str
    dtype: DType
    units: Array

    def split(self, count: int) -> "tuple[Units, Units]":
        """The first `count` units, and the rest."""
        name, dtype, units = self
        return Units(name, dtype, units[:count]), Units(name, dtype, units[count:])


def is_small(node: Node, memory: int) -> bool:
    """Whether to read and measure a node whole, on this thread, since streaming would take longer."""
    count = node.count if type(node) is Stored else sum([each.count for each in nodes_in(node)])
    return count <= min(_MOST_SMALL, memory // _BYTES_A_SMALL_ELEMENT)


def read_whole(name: str, node: Node) -> Array:
    """The flat units of a small node that has been prepared for reading."""
    data = np.empty(node.nbytes, np.uint8)
    read_into(name, node, data.data)
    return data.view(unit_dtype(node.dtype))


class Scan:
    def __init__(self, memory: int | str, streams: int = 1, *, is_sample: bool = False) -> None:
        self._is_sample = is_sample
        self._reading, self.window, self.strip, self._threads = MeasuringBudget.of(
            parse_size(memory), streams
        )

    def read(self, model: Model) -> Generator[list[Units], None, None]:
        """Stream the model's tensors in order, a window at a time."""
        with closing(model.stream(self._reading, self.window, 64, is_sample=self._is_sample)) as filled:
            for parts, buffer in filled:
                yield [
                    Units(p.name, p.node.dtype, np.frombuffer(buffer[p.at : p.end], unit_dtype(p.node.dtype)))
                    for p in parts
                    if p.end > p.at
                ]

    def strips(self, piece: Units, row: int = 1) -> Iterator[slice]:
        """Cut a piece into slices that stay in a core's cache, of whole rows if a `row` is no longer."""
        step = self.strip // piece.dtype.block
        step = step // row * row or step
        return (slice(start, start + step) for start in range(0, len(piece.units), step))

    def strips_of_one(self, model: Model, row: int = 1) -> Generator[tuple[int, Array], None, None]:
        """The units of a model's only tensor, a strip at a time, each after its row-major position."""
        offset = 0
        with closing(self.read(model)) as windows:
            for (piece,) in windows:
                for strip in self.strips(piece, row):
                    yield offset + strip.start, piece.units[strip]
                offset += len(piece.units)

    def map(self, function: Callable[[T], R], jobs: Iterable[T]) -> Generator[R, None, None]:
        """Run jobs on threads, and yield the results in order, so that sums do not depend on timing."""

        def quietly(job: T) -> R:
            with np.errstate(all="ignore"):
                return function(job)

        jobs = iter(jobs)
        waiting = deque(islice(jobs, 2))
        if len(waiting) < 2:  # A thread would only add to the time of a single job.
            yield from map(quietly, waiting)
            return
        with Workers(self._threads) as workers:
            running = deque(workers.submit(quietly, waiting.popleft()) for _ in range(2))
            while running:
                if len(running) <= self._threads and (job := next(jobs, None)) is not None:
                    running.append(workers.submit(quietly, job))
                else:
                    yield running.popleft().result()
