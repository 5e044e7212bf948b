"""Comparing two models, tensor by tensor."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from ckptio._core.errors import quote, warn
from ckptio._core.names import alignment
from ckptio._core.nodes import Node
from ckptio._core.progress import Progress
from ckptio._core.sizes import counted
from ckptio._explore.catalog import as_table
from ckptio._explore.distance import Difference
from ckptio._explore.marking import marked
from ckptio._explore.pairs import differences
from ckptio._explore.scan import Scan
from ckptio._explore.values import has_values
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
    (a, a_notes), (b, b_notes) = left.values.readable(), right.values.readable()
    left, right, notes = left.with_tensors(a), right.with_tensors(b), b_notes | a_notes if data else {}
    measured = differences(left, right, scan, atol, progress) if data else {}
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
