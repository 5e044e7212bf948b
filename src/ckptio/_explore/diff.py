"""Comparing two models, tensor by tensor."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import pyarrow as pa

from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import quote, warn
from ckptio._core.names import alignment
from ckptio._core.nodes import Node
from ckptio._core.progress import Progress, metered
from ckptio._core.sizes import counted
from ckptio._explore.catalog import as_table
from ckptio._explore.distance import Difference, compare
from ckptio._explore.marking import marked
from ckptio._explore.scan import Scan, Units
from ckptio._explore.values import has_values, true_values
from ckptio._ops.casting import dequantized
from ckptio._repo.model import Model

SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("status", pa.string()),
        *((name, pa.float64()) for name in ("max_abs", "rel_l2", "cosine")),
        ("differing", pa.int64()),
        ("note", pa.string()),
    ]
)
_UNMEASURED = (None,) * 4

PiecePairs = list[tuple[Units, Units]]


def _comparable(a: Node, b: Node) -> bool:
    return a.shape == b.shape and (a.dtype is b.dtype or (has_values(a.dtype) and has_values(b.dtype)))


def _paired(a: Iterable[list[Units]], b: Iterable[list[Units]], window: int) -> Iterator[PiecePairs]:
    """Cuts two streams of the same tensors at the same places. A job spans about a window of each."""
    others = chain.from_iterable(b)
    right: Units | None = None
    for pieces in a:
        job: PiecePairs = []
        held = 0
        for left in pieces:
            while len(left.units):
                if right is None or not len(right.units):
                    right = next(others)
                count = min(len(left.units), len(right.units))
                (left_head, left), (right_head, right) = left.split(count), right.split(count)
                job.append((left_head, right_head))
                held += right_head.units.nbytes
                if held >= window:
                    yield job
                    job, held = [], 0
        yield job


def _measure(a: Model, b: Model, scan: Scan, atol: float, progress: Progress) -> dict[str, Difference]:
    """Read both models, and measure the difference of each tensor that can be compared."""
    pairs = {
        name: (node, b.stored[name])
        for name, node in a.stored.items()
        if name in b.stored and _comparable(node, b.stored[name])
    }
    # Names that are tied on both sides are read once.
    first = {pair: name for name, pair in reversed(pairs.items())}
    totals = {name: Difference() for name, pair in pairs.items() if first[pair] == name}

    def elementwise(side: Model) -> dict[str, Node]:
        nodes = ((name, side.stored[name]) for name in totals)
        return {n: dequantized(n, node, FLOAT32) if has_values(node.dtype) else node for n, node in nodes}

    def compared(job: PiecePairs) -> tuple[int, list[tuple[str, Difference]]]:
        return sum(left.units.nbytes + right.units.nbytes for left, right in job), [
            (left.name, compare(left.units[strip], left.dtype, right.units[strip], right.dtype, atol))
            for left, right in job
            for strip in scan.strips(left)
        ]

    a_nodes, b_nodes = elementwise(a), elementwise(b)
    with (
        metered(progress, "diff", sum(n.nbytes for n in chain(a_nodes.values(), b_nodes.values()))) as meter,
        closing(scan.read(a.with_tensors(a_nodes))) as a_windows,
        closing(scan.read(b.with_tensors(b_nodes))) as b_windows,
        closing(scan.map(compared, _paired(a_windows, b_windows, scan.window))) as results,
    ):
        for nbytes, strips in results:
            for name, difference in strips:
                totals[name].add(difference)
            meter.add(nbytes)
    return {name: totals[first[pair]] for name, pair in pairs.items()}


def _only_in(side: Model, other: Model, here: str, there: str) -> dict[str, tuple[Any, ...]]:
    """The rows for the tensors that `side` has and `other` lacks. `here` and `there` are their labels."""
    missing = {name: node for name, node in side.stored.items() if name not in other.stored}
    shared = {
        node: name for name, node in side.stored.items() if missing and name in other.stored and node.count
    }

    def note(name: str, node: Node) -> str | None:
        if name in other.skipped:
            return f"skipped in {there}: {other.skipped[name]}"
        return f"tied to {quote(shared[node])} in {here}, which {there} has" if node in shared else None

    return {name: (name, f"only_{here}", *_UNMEASURED, note(name, node)) for name, node in missing.items()}


def _unread(a: Model, b: Model) -> Iterator[tuple[Any, ...]]:
    """The rows for the tensors that neither side can give."""
    for name in a.skipped | b.skipped:
        if name not in a.stored and name not in b.stored:
            reasons = {"a": a.skipped.get(name), "b": b.skipped.get(name)}
            note = "; ".join(f"skipped in {side}: {reason}" for side, reason in reasons.items() if reason)
            yield name, "unread", *_UNMEASURED, note


def _row(name: str, a: Node, b: Node, difference: Difference | None) -> tuple[Any, ...]:
    if a.shape != b.shape:
        return name, "shape", *_UNMEASURED, f"{list(a.shape)} in a, {list(b.shape)} in b"
    status, notes = "changed" if difference and difference.differing else "equal", []
    if a.dtype is not b.dtype:
        status, notes = "dtype", [f"{a.dtype} in a, {b.dtype} in b"]
    measures: tuple[float | None, ...] = _UNMEASURED
    if difference is None:
        notes.append("values not compared")
    elif not has_values(a.dtype):
        notes.append(f"compared as bytes, since {a.dtype} cannot be decoded")
    else:
        measures = difference.largest, difference.relative, difference.cosine, difference.differing
        if difference.not_finite:
            notes.append(f"NaN or infinity at {counted(difference.not_finite, 'differing position')}")
    return name, status, *measures, "; ".join(notes) or None


def diff(
    left: Model, right: Model, *, data: bool, atol: float, memory: int | str, progress: Progress
) -> pa.Table:
    scan = Scan(memory, streams=2)
    measured, notes = {}, {}
    if data:
        true = true_values(left), true_values(right)
        sides = [side.with_tensors(side.stored | each.values) for side, each in zip((left, right), true)]
        measured = _measure(sides[0], sides[1], scan, atol, progress)
        notes = true[1].notes | true[0].notes
    only_a = _only_in(left, right, "a", "b")
    rows: Iterable[tuple[Any, ...]] = (
        only_a.get(name) or _row(name, node, right.stored[name], measured.get(name))
        for name, node in left.stored.items()
    )
    rows = chain(rows, _only_in(right, left, "b", "a").values(), _unread(left, right))
    noted = ((*row[:-1], "; ".join(filter(None, [row[-1], notes.get(row[0])])) or None) for row in rows)
    if advice := alignment(left.stored, right.stored, "a", "b"):
        warn(advice)
    return marked(as_table(noted if notes else rows, SCHEMA), "diff", header_only=not data)
