"""One pass over the tensors that two models share, which measures how far each pair is apart."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain

import numpy as np

from ckptio._core.collector import collector_paused
from ckptio._core.dtypes import FLOAT32, DType, unit_dtype
from ckptio._core.nodes import Map, Node
from ckptio._core.progress import Progress, metered
from ckptio._explore.distance import Difference, compare
from ckptio._explore.scan import Scan, Units
from ckptio._explore.values import has_values
from ckptio._ops.casting import dequantized
from ckptio._ops.table import operation
from ckptio._ops.units import Array
from ckptio._repo.model import Model
from ckptio._stream.program import apply

Job = list[tuple[Units, Units]]
Kernels = tuple[Map, ...]
"""One-input operations, in the order in which they apply."""


def _comparable(a: Node, b: Node) -> bool:
    return a.shape == b.shape and (a.dtype is b.dtype or (has_values(a.dtype) and has_values(b.dtype)))


def _elementwise(name: str, node: Node) -> Node:
    return dequantized(name, node, FLOAT32) if node.dtype.block > 1 and has_values(node.dtype) else node


def _origin(node: Node) -> tuple[Node, Kernels]:
    """What a node comes from by casts and the like, and those operations."""
    kernels = []
    while type(node) is Map and len(node.inputs) == 1 and operation(node.op).elementwise:
        kernels.append(node)
        node = node.inputs[0]
    return node, tuple(reversed(kernels))


def _paired(a: Iterable[list[Units]], b: Iterable[list[Units]], window: int) -> Iterator[Job]:
    """Cut two streams of the same tensors at the same places. A job spans about a window of each."""
    others = chain.from_iterable(b)
    rest: Units | None = None
    for pieces in a:
        job: Job = []
        held, pending = 0, pieces[::-1]
        while pending:
            left, right, rest = pending.pop(), rest or next(others), None
            if len(left.units) > len(right.units):
                left, later = left.split(len(right.units))
                pending.append(later)
            elif len(left.units) < len(right.units):
                right, rest = right.split(len(left.units))
            job.append((left, right))
            if (held := held + right.units.nbytes) >= window:
                yield job
                job, held = [], 0
        if job:
            yield job


def _stacked(rows: list[Array], dtype: DType, kernels: Kernels) -> tuple[Array, DType]:
    """Equally long pieces as one matrix, which has been through the kernels, and its type."""
    units = np.concatenate(rows).reshape(len(rows), -1) if len(rows) > 1 else rows[0][None]
    for kernel in kernels:
        source, dtype = units, kernel.dtype
        apply(kernel, units := np.empty(source.shape, unit_dtype(dtype)), source)
    return units, dtype


@collector_paused()
def _compared(
    scan: Scan, atol: float, kernels: Mapping[str, tuple[Kernels, Kernels]], job: Job
) -> tuple[int, list[tuple[str, Difference]]]:
    """The bytes in a job and its differences. Like pieces are compared together, a strip at a time."""
    alike: defaultdict[object, Job] = defaultdict(list)
    for pair in job:
        left, right = pair
        steps = left.name in kernels and tuple(
            tuple((each.op, each.dtype, each.args) for each in side) for side in kernels[left.name]
        )
        alike[left.dtype, right.dtype, len(left.units), steps].append(pair)
    found: list[tuple[str, Difference]] = []
    for pairs in alike.values():
        first, second = pairs[0]
        ours, theirs = kernels.get(first.name, ((), ()))
        count = max(1, scan.strip // first.dtype.block // len(first.units))
        for some in (pairs[at : at + count] for at in range(0, len(pairs), count)):
            for strip in scan.strips(first):
                a = _stacked([left.units[strip] for left, _ in some], first.dtype, ours)
                b = _stacked([right.units[strip] for _, right in some], second.dtype, theirs)
                found += zip([left.name for left, _ in some], compare(*a, *b, atol))
    return sum(left.units.nbytes + right.units.nbytes for left, right in job), found


def differences(a: Model, b: Model, scan: Scan, atol: float, progress: Progress) -> dict[str, Difference]:
    """The difference of each tensor that can be compared.

    Names that are tied on both sides are read once, and so is a tensor from which both sides are computed.
    """
    with collector_paused():
        first: dict[tuple[Node, Node], str] = {}
        twins = {
            name: first.setdefault((node, other), name)
            for name, node in a.stored.items()
            if (other := b.stored.get(name)) is not None and _comparable(node, other)
        }
        a_nodes, b_nodes, shared, kernels = {}, {}, {}, {}
        for (left, right), name in first.items():
            left, right = _elementwise(name, left), _elementwise(name, right)
            (origin, ours), (other, theirs) = _origin(left), _origin(right)
            if origin == other:
                shared[name], kernels[name] = origin, (ours, theirs)
            else:
                a_nodes[name], b_nodes[name] = left, right
    nbytes = sum(node.nbytes for each in (a_nodes, b_nodes, shared, shared) for node in each.values())
    totals: dict[str, Difference] = {}
    with (
        metered(progress, "diff", nbytes) as meter,
        closing(scan.read(a.with_tensors(a_nodes))) as a_windows,
        closing(scan.read(b.with_tensors(b_nodes))) as b_windows,
        closing(scan.read(a.with_tensors(shared))) as shared_windows,
    ):

        def jobs() -> Iterator[Job]:
            yield from _paired(a_windows, b_windows, scan.window)
            b_windows.close()
            yield from ([(piece, piece) for piece in pieces] for pieces in shared_windows)

        with closing(scan.map(partial(_compared, scan, atol, kernels), jobs())) as results:
            for done, found in results:
                for name, difference in found:
                    if (total := totals.setdefault(name, difference)) is not difference:
                        total.add(difference)
                meter.add(done)
    return {name: totals.get(twin) or Difference() for name, twin in twins.items()}
