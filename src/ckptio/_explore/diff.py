"""`ckptio.diff`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import chain
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ckptio._checkpoint.casting import dequantized
from ckptio._checkpoint.catalog import as_table
from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._checkpoint.dense import true_values
from ckptio._checkpoint.names import alignment
from ckptio._checkpoint.state import State
from ckptio._checkpoint.tensor import Tensor, as_tensor, label_of
from ckptio._explore.distance import Difference, compare
from ckptio._explore.marking import marked
from ckptio._explore.scan import Scan, Units
from ckptio._explore.values import has_values
from ckptio._model.dtypes import FLOAT32
from ckptio._model.errors import ArgumentError, quote, quote_list, warn
from ckptio._model.nodes import Node
from ckptio._model.sizes import counted
from ckptio._repo.opening import open
from ckptio._storage.urls import Url
from ckptio._stream.progress import Progress, metered

if TYPE_CHECKING:
    import torch

    from ckptio._stream.buffers import Array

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
                job.append(
                    (left._replace(units=left.units[:count]), right._replace(units=right.units[:count]))
                )
                held += count * right.dtype.unit_bytes
                left, right = (
                    left._replace(units=left.units[count:]),
                    right._replace(units=right.units[count:]),
                )
                if held >= window:
                    yield job
                    job, held = [], 0
        yield job


def _measure(a: State, b: State, scan: Scan, atol: float, progress: Progress) -> dict[str, Difference]:
    pairs = {
        name: (node, b.nodes[name])
        for name, node in a.nodes.items()
        if name in b.nodes and _comparable(node, b.nodes[name])
    }
    # Names that are tied on both sides are read once.
    first = {pair: name for name, pair in reversed(pairs.items())}
    totals = {name: Difference() for name, pair in pairs.items() if first[pair] == name}

    def elementwise(side: State) -> dict[str, Node]:
        nodes = ((name, side.nodes[name]) for name in totals)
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
        closing(scan.read(a.with_nodes(a_nodes))) as a_windows,
        closing(scan.read(b.with_nodes(b_nodes))) as b_windows,
        closing(scan.map(compared, _paired(a_windows, b_windows, scan.window))) as results,
    ):
        for nbytes, strips in results:
            for name, difference in strips:
                totals[name].add(difference)
            meter.add(nbytes)
    return {name: totals[first[pair]] for name, pair in pairs.items()}


def _only_in(side: State, other: State, here: str, there: str) -> dict[str, tuple[Any, ...]]:
    missing = {name: node for name, node in side.nodes.items() if name not in other.nodes}
    shared = {
        node: name for name, node in side.nodes.items() if missing and name in other.nodes and node.count
    }

    def note(name: str, node: Node) -> str | None:
        if name in other.skipped:
            return f"skipped in {there}: {other.skipped[name]}"
        return f"tied to {quote(shared[node])} in {here}, which {there} has" if node in shared else None

    return {name: (name, f"only_{here}", *_UNMEASURED, note(name, node)) for name, node in missing.items()}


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


def _alone_as(name: str, tensor: Tensor) -> Checkpoint:
    state = state_of(tensor)
    (node,) = state.nodes.values()
    return from_state(state.with_nodes({name: node}))


def _named(a: Any, b: Any) -> tuple[Any, Any]:
    """Two tensors become two checkpoints of one tensor, under the first one's name."""
    whole = [isinstance(side, str | os.PathLike | Mapping) for side in (a, b)]
    if all(whole):
        return a, b
    if any(whole):
        raise ArgumentError("diff compares two checkpoints or two tensors, and not one of each")
    a, b = as_tensor(a, "a"), as_tensor(b, "b")
    return _alone_as(label_of(a), a), _alone_as(label_of(a), b)


def diff(
    a: "Url | Mapping[str, Any] | Tensor | Array | torch.Tensor",
    b: "Url | Mapping[str, Any] | Tensor | Array | torch.Tensor",
    *,
    data: bool = True,
    atol: float = 0.0,
    memory: int | str = "512MiB",
    progress: Progress = None,
) -> pa.Table:
    """Compare two checkpoints or two tensors, streaming: one row for each name in either.

    `status` is equal, changed, only_a, only_b, shape or dtype. `max_abs`, `rel_l2` (relative to a) and
    `cosine` are over the positions where both sides are finite.

    Args:
        a, b: Checkpoints, URLs or state dicts; or else lazy tensors, numpy arrays or torch tensors.
        data: If False, compare only names, shapes and dtypes, and read no data.
        atol: A tensor is equal if no two values are further apart than this. NaN equals NaN.
        memory: The most tensor data to hold at a time.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

    >>> ckptio.diff("model", "tuned").select(["name", "status", "max_abs"]).to_pylist()[0]
    {'name': 'embed.weight', 'status': 'changed', 'max_abs': 1.0}
    """
    if not atol >= 0:
        raise ArgumentError(f"atol must be zero or more, not {atol}")
    scan = Scan(memory, streams=2)
    with ExitStack() as stack:

        def opened(side: Url | Mapping[str, Any]) -> Checkpoint:
            if isinstance(side, Mapping):
                return side if isinstance(side, Checkpoint) else Checkpoint(side)
            return stack.enter_context(open(side))

        left, right = (state_of(opened(side)) for side in _named(a, b))
        readable = left.nodes.keys() | right.nodes.keys()
        if unread := [name for name in left.skipped | right.skipped if name not in readable]:
            warn(f"not compared, because they cannot be read: {quote_list(unread)}")
        measured, notes = {}, {}
        if data:
            true = true_values(left), true_values(right)
            sides = [side.with_nodes(side.nodes | each.values) for side, each in zip((left, right), true)]
            measured, notes = (
                _measure(sides[0], sides[1], scan, atol, progress),
                true[1].notes | true[0].notes,
            )
    only_a = _only_in(left, right, "a", "b")
    rows: Iterable[tuple[Any, ...]] = (
        only_a.get(name) or _row(name, node, right.nodes[name], measured.get(name))
        for name, node in left.nodes.items()
    )
    rows = chain(rows, _only_in(right, left, "b", "a").values())
    noted = ((*row[:-1], "; ".join(filter(None, [row[-1], notes.get(row[0])])) or None) for row in rows)
    if advice := alignment(left.nodes, right.nodes, "a", "b"):
        warn(advice)
    return marked(as_table(noted if notes else rows, SCHEMA), "diff", header_only=not data)
