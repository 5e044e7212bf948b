"""Comparing two models, tensor by tensor."""

from collections.abc import Iterator
from itertools import chain, islice
from math import sqrt
from typing import Any

import pyarrow as pa

from ckptio._core.collector import collector_paused
from ckptio._core.errors import quote, warn
from ckptio._core.layer_order import in_layer_order
from ckptio._core.names import alignment
from ckptio._core.nodes import Node
from ckptio._core.progress import Progress
from ckptio._core.sizes import counted
from ckptio._explore.catalog import as_table
from ckptio._explore.distance import Difference
from ckptio._explore.marking import marked
from ckptio._explore.notable import not_finite
from ckptio._explore.pairs import differences
from ckptio._explore.scan import Scan
from ckptio._explore.stats import stats
from ckptio._explore.values import has_values
from ckptio._ops import layout
from ckptio._repo.model import Model
from ckptio._stream.schema import LAYER_AND_PART

SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("status", pa.string()),
        *((name, pa.float64()) for name in ("max_abs", "rel_l2", "cosine")),
        ("differing", pa.int64()),
        ("note", pa.string()),
        ("not_finite", pa.int64()),
        *((name, pa.float64()) for name in ("l2", "l2_a")),
        *LAYER_AND_PART,
    ]
)
_MOST_UNCOUNTED = 10_000

Row = tuple[Any, ...]


def _row(name: str, status: str, notes: list[str], found: Difference | None = None) -> Row:
    note = "; ".join(notes) or None
    if found is None:
        return name, status, None, None, None, None, note, None, None, None
    if not found.is_measured:
        return name, status, None, None, None, found.differing, note, found.not_finite, None, None
    gap, norm = sqrt(found.gap_squares), sqrt(found.a_squares)
    largest, relative, cosine = found.largest, found.relative, found.cosine
    return name, status, largest, relative, cosine, found.differing, note, found.not_finite, gap, norm


def _only_in(side: Model, other: Model, here: str, there: str, notes: dict[str, str]) -> Iterator[Row]:
    """The rows for the tensors that `side` has and `other` lacks. `here` and `there` are their labels."""
    if side.stored.keys() <= other.stored.keys():
        return iter(())
    missing = {name: node for name, node in side.stored.items() if name not in other.stored}
    shared = {node: name for name, node in side.stored.items() if name in other.stored and node.count}

    def note(name: str, node: Node) -> str | None:
        if name in other.skipped:
            return f"skipped in {there}: {other.skipped[name]}"
        return f"tied to {quote(shared[node])} in {here}, which {there} has" if node in shared else None

    return (
        _row(name, f"only_{here}", [*filter(None, [note(name, node), notes.get(name)])])
        for name, node in missing.items()
    )


def _unread(a: Model, b: Model) -> Iterator[Row]:
    """The rows for the tensors that neither side can give."""
    for name in a.skipped | b.skipped:
        if name not in a.stored and name not in b.stored:
            reasons = {"a": a.skipped.get(name), "b": b.skipped.get(name)}
            yield _row(name, "unread", [f"skipped in {side}: {why}" for side, why in reasons.items() if why])


def _compared(name: str, a: Node, b: Node, difference: Difference | None, remark: str | None) -> Row:
    status, notes = "changed" if difference and difference.differing else "equal", []
    if a.shape != b.shape:
        status, notes = "shape", [f"{list(a.shape)} in a, {list(b.shape)} in b"]
        if difference is None:
            return _row(name, status, [*notes, remark] if remark else notes)
        notes.append(f"measured over the first {counted(min(a.shape[0], b.shape[0]), 'row')}")
    elif a.dtype is not b.dtype:
        status, notes = "dtype", [f"{a.dtype} in a, {b.dtype} in b"]
    if difference is None:
        notes.append("values not compared")
    elif not has_values(a.dtype):
        notes.append(f"compared as bytes, since {a.dtype} cannot be decoded")
        difference = None
    elif difference.not_finite:
        notes.append(f"NaN or infinity at {counted(difference.not_finite, 'differing position')}")
    return _row(name, status, [*notes, remark] if remark else notes, difference)


def _shared_rows(a: dict[str, Node], b: dict[str, Node]) -> list[dict[str, Node]]:
    """Each side's tensors that differ only in their number of rows, cut to those that both have.

    That is what added tokens do. A vector counts only if a matrix grew alike, as a head's bias does.
    """
    shapes = [(n, node.shape, b[n].shape) for n, node in a.items() if node.shape != b.get(n, node).shape]
    grown = {name: (x[0], y[0]) for name, x, y in shapes if x and y and x[1:] == y[1:]}
    of_matrices = {counts for name, counts in grown.items() if len(a[name].shape) > 1 and min(counts)}
    kept = {name: range(min(counts)) for name, counts in grown.items() if counts in of_matrices}
    return [{name: layout.along(side[name], 0, rows) for name, rows in kept.items()} for side in (a, b)]


def _count_other_rows(
    side: Model, shared: dict[str, Node], measured: dict[str, Difference], memory: int | str
) -> None:
    """Add the NaNs and infinities in the rows that only this side has, such as those of new tokens."""
    cut = {id(measured[n]): n for n in shared if n in measured}  # Tied names share one.
    rows = {name: range(shared[name].shape[0], side.stored[name].shape[0]) for name in cut.values()}
    if rest := {name: layout.along(side.stored[name], 0, own) for name, own in rows.items() if own}:
        for row in stats(Model(rest, side.limits, side.stores), {}, None, memory, False).to_pylist():
            count = not_finite(row)
            measured[row["name"]].add(Difference(count, count, has_finite=False))


def _uncounted(nodes: dict[str, Node], measured: dict[str, Difference]) -> Iterator[str]:
    """What a total leaves out: counters, indices, and a name that shares another's measures, being tied."""
    seen: dict[int, str] = {}
    for name, difference in measured.items():
        if nodes[name].dtype.kind in ("bool", "int", "uint") or seen.setdefault(id(difference), name) != name:
            yield name


def diff(
    left: Model, right: Model, *, data: bool, atol: float, memory: int | str, progress: Progress
) -> pa.Table:
    """Tensors are read in the order of the left side's files, and listed in the layers'."""
    scan = Scan(memory, streams=2)
    (a, a_notes), (b, b_notes) = left.values.readable(), right.values.readable()
    left, right, notes = left.with_tensors(a), right.with_tensors(b), b_notes | a_notes if data else {}
    measured = {}
    if data:
        ours, theirs = _shared_rows(a, b)
        measured = differences(
            left.with_tensors(a | ours), right.with_tensors(b | theirs), scan, atol, progress
        )
        _count_other_rows(left, ours, measured, memory)
        _count_other_rows(right, theirs, measured, memory)
    found = chain(
        (_compared(n, node, b[n], measured.get(n), notes.get(n)) for n, node in a.items() if n in b),
        _only_in(left, right, "a", "b", notes),
        _only_in(right, left, "b", "a", notes),
        _unread(left, right),
    )
    with collector_paused():
        rows = dict.fromkeys(a, ()) | {row[0]: row for row in found}
        table = as_table(map(rows.__getitem__, in_layer_order(rows)), SCHEMA)
    if advice := alignment(a, b, "a", "b"):
        warn(advice)
    uncounted = list(islice(_uncounted(a, measured), _MOST_UNCOUNTED))
    return marked(table, "diff", header_only=not data, uncounted=uncounted)
