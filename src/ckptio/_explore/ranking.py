"""A tensor's greatest values and their positions, from one streaming pass."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from ckptio._core.dtypes import FLOAT32, widened
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._core.sizes import MIB
from ckptio._explore.scan import Scan, is_small, read_whole
from ckptio._explore.values import exact
from ckptio._ops.casting import dequantized
from ckptio._ops.units import Array
from ckptio._repo.model import Model
from ckptio._repo.prepare import stores_of

_MEMORY = 512 * MIB


class Top(NamedTuple):
    """The result of `Tensor.topk`."""

    values: Array
    positions: Array
    """In the tensor's row-major order, as `numpy.unravel_index` takes them."""


def _greatest(values: Array, k: int) -> Array:
    """Where the `k` greatest values are, by position. NaN is greatest, and the first of equals wins."""
    if len(values) <= k:
        return np.arange(len(values))
    least = np.partition(values, -k)[-k]
    is_nan = values != values
    chosen = (is_nan | (values > least)) & (least == least)
    ties = np.flatnonzero(values == least if least == least else is_nan)
    chosen[ties[: k - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


def _merged(parts: list[Top], k: int) -> Top:
    values, positions = (np.concatenate(each) for each in zip(*parts))
    kept = _greatest(values, k)
    return Top(values[kept], positions[kept])


def _in_order(found: Top) -> Top:
    order = len(found.values) - 1 - np.argsort(found.values[::-1], kind="stable")[::-1]
    return Top(found.values[order], found.positions[order])


def top(name: str, node: Node, limits: Limits, k: int) -> Top:
    """The `k` greatest values of a node that has been prepared for reading, greatest first."""
    node, scan = dequantized(name, node, FLOAT32), Scan(_MEMORY)
    parts, count = [Top(np.empty(0, str(widened(node.dtype))), np.empty(0, np.int64))], 0
    if not k:
        return parts[0]
    if is_small(node, _MEMORY):
        values = exact(read_whole(name, node), node.dtype)
        return _in_order(Top(values[kept := _greatest(values, k)], kept))
    # The least of the best k so far. It only rises, so a thread that sees an old one merely keeps too much.
    floor = None

    def candidates(strip: tuple[int, Array]) -> Top:
        values, least = exact(strip[1], node.dtype), floor
        kept = _greatest(values, k) if least is None else np.flatnonzero(~(values <= least))
        return Top(values[kept], kept + strip[0])

    strips = scan.strips_of_one(Model({name: node}, limits, stores_of([node])))
    with closing(strips), closing(scan.map(candidates, strips)) as results:
        for part in results:
            parts.append(part)
            if (count := count + len(part.values)) >= 2 * k:
                parts, count = [_merged(parts, k)], k
                floor = np.fmin.reduce(parts[0].values)
    return _in_order(_merged(parts, k))
