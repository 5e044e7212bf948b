"""What a reader of `stats` or `diff` must not miss: tensors that are not finite, all zero or outlying."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import exp, inf, isfinite, log, prod
from typing import Any, NamedTuple

from ckptio._core.globs import as_ranges
from ckptio._explore.columns import number
from ckptio._explore.layers import layers_and_parts

Row = Mapping[str, Any]

KINDS = NOT_FINITE, ALL_ZERO, OUTLYING = "NaN or infinity", "all zero", "outlying"
_COMPARED = ("std", "absmax", "rel_l2")
_FEWEST_PEERS = 4
# An outlier is this many times its peers' median, or that fraction of it, and far outside their own spread.
_FACTOR, _FACTOR_AMONG_ALL, _DEVIATIONS = 5, 100, 8
_NUMBER = re.compile(r"([0-9]{1,18})")


class Anomaly(NamedTuple):
    kind: str
    text: str


def not_finite(row: Row) -> int:
    """How many NaNs and infinities the tensor has, or in a diff how many only one side has."""
    return int((row.get("nans") or 0) + (row.get("infs") or 0) + (row.get("not_finite") or 0))


def _damage(row: Row) -> Anomaly | None:
    if count := not_finite(row):
        return Anomaly(NOT_FINITE, "none finite" if count == row.get("count") else f"{count:,} not finite")
    if row.get("differing") == 0 and row.get("rel_l2", 0) is None:
        return Anomaly(NOT_FINITE, "none finite")
    if row.get("count", 1) and (row.get("absmax") == 0 or row.get("zeros", -1) == row.get("count")):
        return Anomaly(ALL_ZERO, ALL_ZERO)
    # A diff has no cosine where a side is all zero, and it is b if that lies exactly ‖a‖ away.
    if row.get("rel_l2") == 1 and row.get("cosine", 0) is None:
        return Anomaly(ALL_ZERO, "all zero in b")
    return None


def _median(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


def _far(values: Mapping[int, float], factor: float) -> Iterator[tuple[int, float]]:
    """The outliers among values that are not negative, each with its ratio to the median."""
    if not values or max(values.values()) <= factor * min(values.values()):
        return
    logs = {at: log(value) if value else -inf for at, value in values.items()}
    if len(logs) >= _FEWEST_PEERS and isfinite(middle := _median(logs.values())):
        bound = max(log(factor), _DEVIATIONS * _median(abs(each - middle) for each in logs.values()))
        yield from ((at, values[at] / exp(middle)) for at, each in logs.items() if abs(each - middle) > bound)


def _outliers(rows: Sequence[Row], sound: Iterable[int]) -> Iterator[tuple[int, Anomaly]]:
    """A tensor's peers are the same part of the other layers. One with too few must dwarf the whole model."""
    parts = layers_and_parts([row["name"] for row in rows])[1]
    floats = [at for at in sound if not str(rows[at].get("dtype")).startswith(("int", "uint", "bool"))]
    for column in filter(rows[0].__contains__, _COMPARED):
        steps: defaultdict[object, defaultdict[str, dict[int, float]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        for at in floats:
            # A tensor that did not move is frozen, and no outlier.
            if (value := rows[at][column]) is not None and (value > 0 or (column == "std" and value == 0)):
                steps[rows[at].get("step")][parts[at]][at] = value
        for groups in steps.values():
            every = {at: value for peers in groups.values() for at, value in peers.items()}
            found = [each for peers in groups.values() for each in _far(peers, _FACTOR)]
            found += (
                (at, ratio)
                for at, ratio in _far(every, _FACTOR_AMONG_ALL)
                if ratio > 1 and len(groups[parts[at]]) < _FEWEST_PEERS
            )
            for at, ratio in found:
                times = number(round(ratio) if 10 <= ratio < 1e6 else ratio, 2)
                yield at, Anomaly(OUTLYING, f"{column} {times}× usual")


def findings(rows: Sequence[Row]) -> dict[int, Anomaly]:
    """By the row's position, in the order of `KINDS`. It judges by whichever columns the rows still have."""
    found = {at: each for at, row in enumerate(rows) if (each := _damage(row))}
    if rows and "name" in rows[0]:
        for at, each in _outliers(rows, [at for at in range(len(rows)) if at not in found]):
            found.setdefault(at, each)
    return dict(sorted(found.items(), key=lambda item: (KINDS.index(item[1].kind), item[0])))


def _globs(names: Iterable[str]) -> Iterator[str]:
    """Few globs that stand for exactly these names."""
    alike: defaultdict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for pieces in map(_NUMBER.split, dict.fromkeys(names)):
        alike[tuple(pieces[::2])].append(pieces)
    for group in alike.values():
        choices = [set(each) for each in zip(*group)]
        if prod(map(len, choices)) == len(group):
            yield "".join(f"[{as_ranges(each)}]" if len(each) > 1 else min(each) for each in choices)
            continue
        varying = next(at for at, each in enumerate(choices) if len(each) > 1)
        apart = defaultdict(list)
        for pieces in group:
            apart[pieces[varying]].append("".join(pieces))
        yield from (glob for some in apart.values() for glob in _globs(some))


def named(rows: Iterable[Row]) -> Iterator[str]:
    """Every one of these tensors, in few words."""
    names: defaultdict[object, list[str]] = defaultdict(list)
    steps: defaultdict[str, list[str]] = defaultdict(list)
    for row in rows:
        names[row.get("step")].append(row["name"])
    for step, own in names.items():
        for glob in _globs(own):
            steps[glob] += [] if step is None else [str(step)]
    for glob, own in steps.items():
        yield f"{glob} at step{'s' * (len(own) > 1)} {as_ranges(own).replace(',', ', ')}" if own else glob
