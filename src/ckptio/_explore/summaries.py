"""What the rows of a result come to, in the words that the command line and a notebook share."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from heapq import nlargest
from math import hypot, inf

from ckptio._core.sizes import counted, format_size
from ckptio._explore.columns import number
from ckptio._explore.notable import ALL_ZERO, NOT_FINITE, OUTLYING, Anomaly, Row, not_finite

Rows = Sequence[Row]

_MOVERS, _MOST_STEPS = 3, 12


def label(row: Row, index: str = "") -> str:
    return f"{row['name']}{index}" + (f" at step {row['step']}" if "step" in row else "")


def _kinds(found: Mapping[int, Anomaly]) -> list[str]:
    counts = Counter(each.kind for each in found.values())
    return [f"{counts[kind]:,} {kind}" for kind in (ALL_ZERO, OUTLYING) if counts[kind]]


def _over_steps(rows: Rows) -> str:
    return (
        f" over {counted(len({row['step'] for row in rows}), 'step')}" if rows and "step" in rows[0] else ""
    )


def of_stats(rows: Rows, found: Mapping[int, Anomaly]) -> list[str]:
    odd = [row for row in rows if row["nans"] or row["infs"]]
    since = f" from step {min(row['step'] for row in odd)}" if odd and "step" in odd[0] else ""
    tensors = counted(len(rows), "tensor") + _over_steps(rows)
    lines = [", ".join([tensors, f"{len(odd):,} with NaN or infinity{since}", *_kinds(found)])]
    if sampled := sum(row.get("sampled", 0) for row in rows):
        lines.append(f"{sampled:,} estimated from a sample, which can miss rare values")
    if opaque := sum(row["nans"] is None for row in rows):
        lines.append(f"{opaque:,} of a type that cannot be decoded")
    return lines


def of_statuses(rows: Rows) -> str:
    """Where dtypes or shapes differ, the status alone does not say whether the values do."""

    def spelled(status: str, count: int) -> str:
        own = (row.get("differing") for row in rows if row["status"] == status)
        compared = [each for each in own if each is not None] if status in ("dtype", "shape") else []
        changed = sum(map(bool, compared))
        parts = [f"{changed:,} with changed values"] * bool(changed)
        parts += [f"{len(compared) - changed:,} with equal values"] * (changed < len(compared))
        return f"{count:,} {status}" + (f" ({', '.join(parts)})" if parts else "")

    return ", ".join(spelled(*each) for each in Counter(row["status"] for row in rows).most_common())


def _total(rows: Rows, uncounted: Container[str]) -> str | None:
    """The `rel_l2` of all these tensors as one, or None if there is nothing to say."""
    measured = [row for row in rows if row.get("l2") is not None and row["name"] not in uncounted]
    gap, norm = (hypot(*(row[column] for row in measured)) for column in ("l2", "l2_a"))
    relative = number(gap and (gap / norm if norm else inf))
    if spoiled := sum(map(bool, map(not_finite, rows))):
        rest = f"; rel_l2 {relative} over the finite values" if gap else ""
        return f"NaN or infinity in {counted(spoiled, 'tensor')}{rest}"
    some = f", over {len(measured):,} of {len(rows):,} tensors" * any(row["l2"] is None for row in rows)
    return f"rel_l2 {relative}{some}" if measured else None


def movers(rows: Rows) -> list[int]:
    """The positions of the few tensors that changed most. One that is no longer finite comes first."""
    moved = [at for at, row in enumerate(rows) if row.get("differing") and "rel_l2" in row]
    return nlargest(_MOVERS, moved, key=lambda at: (not_finite(rows[at]), rows[at]["rel_l2"] or 0))


def _changes(rows: Rows, uncounted: Container[str]) -> Iterator[str]:
    steps: dict[object, list[Row]] = {}
    for row in rows if {"l2", "l2_a", "not_finite"} <= rows[0].keys() else ():
        steps.setdefault(row.get("step"), []).append(row)
    for step, own in steps.items() if len(steps) <= _MOST_STEPS else ():
        if total := _total(own, uncounted):
            yield f"total change{'' if step is None else f' at step {step}'}: {total}"
    for place, row in enumerate(map(rows.__getitem__, movers(rows))):
        by = "NaN or infinity" if not_finite(row) else f"rel_l2 {number(row['rel_l2'])}"
        yield f"{'then' if place else 'moved most'}: {label(row)} ({by})"


def of_diff(rows: Rows, found: Mapping[int, Anomaly], mark: Row) -> list[str]:
    statuses = (of_statuses(rows) or "no tensors") + _over_steps(rows)
    lost = sum(each.kind == NOT_FINITE and not not_finite(rows[at]) for at, each in found.items())
    kinds = [f"{lost:,} with nothing finite on either side"] * bool(lost) + _kinds(found)
    head = "; ".join([statuses, *kinds]) + (" (headers only)" if mark["header_only"] else "")
    has_changed = any(row.get("differing") for row in rows)
    return [head, *(_changes(rows, set(mark.get("uncounted", ()))) if has_changed else ())]


def of_catalog(rows: Rows) -> str:
    return f"{counted(len(rows), 'tensor')}, {format_size(sum(row['nbytes'] for row in rows))}"
