"""`Tensor.sum` and its kin, from one pass."""

import warnings
from contextlib import closing
from itertools import islice
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._core.errors import ArgumentError, quote, warn
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored, leaves
from ckptio._core.progress import metered
from ckptio._core.sizes import MIB
from ckptio._explore.accumulators import Accumulator, Partial, accumulator
from ckptio._explore.moments import Axes
from ckptio._explore.scan import Scan, is_small, read_whole
from ckptio._explore.values import exact, require_values
from ckptio._ops import layout
from ckptio._ops.casting import dequantized
from ckptio._ops.units import Array
from ckptio._repo.model import Model
from ckptio._repo.prepare import stores_of
from ckptio._stream.strides import storage_order
from ckptio._stream.windows import is_transposed

_MEMORY = 512 * MIB
# A loop over a model's tensors must not leave a bar for each of them.
_LEAST_METERED = 256 * MIB
_SHORT_RUN = 32
_SMALL_RESULT = 1 << 14

Box = list[range]


def _as_stored(node: Node) -> Axes:
    """The order of axes in which the node is read in one pass. A transpose would take several."""
    for leaf in leaves(node) if is_transposed(node) else ():
        if isinstance(leaf, Stored) and leaf.strides and leaf.shape == node.shape and leaf.dtype.block == 1:
            order = tuple(storage_order(leaf.shape, leaf.strides))
            if not is_transposed(layout.transpose(node, order)):
                return order
            break
    return tuple(range(len(node.shape)))


def _with_long_runs(values: Array, axes: Axes) -> Array:
    """The same values, stored with their short last axes first, since numpy is slow along a short run."""
    long = [axis for axis, extent in enumerate(values.shape) if extent > 1]
    first = next((axis for axis in long if prod(values.shape[axis:]) < _SHORT_RUN), 0)
    # numpy joins neighbours that are all reduced, or all kept, into one run.
    before = [axis for axis in long if axis < first]
    if not before or len({axis in axes for axis in long[len(before) - 1 :]}) == 1:
        return values
    order = [*range(first, values.ndim), *range(first)]
    return np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))


def _measured(sums: Accumulator, units: Array, dtype: DType, axes: Axes) -> Partial:
    values = exact(units.reshape(-1), dtype).reshape(units.shape)
    return sums.measure(values if len(axes) == values.ndim else _with_long_runs(values, axes), axes)


def _accumulated(model: Model, label: str, sums: Accumulator, axes: Axes) -> Partial:
    """Stream the one tensor through `sums`, and return the merged partial results."""
    (node,), scan = model.stored.values(), Scan(_MEMORY)
    kept = [1 if axis in axes else extent for axis, extent in enumerate(node.shape)]
    # A job holds the partial results of all its strips, which may be larger than the strips.
    together = 16 if prod(kept) <= _SMALL_RESULT else 2

    def measured(strips: list[tuple[int, Array]]) -> list[tuple[Box, Partial]]:
        boxes = (each for offset, units in strips for each in layout.in_boxes(units, node.shape, offset))
        return [(box, _measured(sums, units, node.dtype, axes)) for box, units in boxes]

    totals: Partial = ()
    with (
        metered(None if node.nbytes >= _LEAST_METERED else False, label, node.nbytes) as meter,
        closing(scan.strips_of_one(model, prod(node.shape[1:]))) as strips,
        closing(scan.map(measured, iter(lambda: list(islice(strips, together)), []))) as results,
    ):
        for box, partial in (each for job in results for each in job):
            totals = totals or tuple(np.empty(kept, each.dtype) for each in partial)
            place = tuple(slice(1) if a in axes else slice(r.start, r.stop) for a, r in enumerate(box))
            # In row-major order, all the results that a box touches have seen equally many values.
            seen = 0
            for axis in axes:
                seen = seen * node.shape[axis] + box[axis].start
            if seen:
                count = prod(len(box[axis]) for axis in axes)
                partial = sums.merge(tuple(total[place] for total in totals), seen, partial, count)
            for total, part in zip(totals, partial):
                total[place] = part
            meter.add(node.dtype.nbytes(tuple(map(len, box))))
    return totals


def _streamed(name: str, node: Node, limits: Limits, label: str, sums: Accumulator, axes: Axes) -> Partial:
    """The merged results for a large tensor, which is read in the order in which it is stored."""
    order = _as_stored(node)
    reading = Model({name: layout.transpose(node, order)}, limits, stores_of([node]))
    totals = _accumulated(reading, label, sums, tuple(sorted(map(order.index, axes))))
    return tuple(each.transpose(np.argsort(order)) for each in totals)


def _of_nothing(name: str, node: Node, reduction: str, axes: Axes, keywords: dict[str, Any]) -> Any:
    """Reduce a tensor that has no elements."""
    if reduction in ("min", "max") and any(node.shape[axis] == 0 for axis in axes):
        raise ArgumentError(f"tensor {quote(name)} is empty, so it has no {reduction}")
    values = exact(read_whole(name, node), node.dtype).reshape(node.shape)
    values = values.astype(np.float64) if node.dtype.kind == "float" else values
    with warnings.catch_warnings(action="ignore"):  # The NaN says that there was nothing to average.
        if reduction == "norm":
            return np.sum(abs(values.astype(np.complex128)), axes, **keywords)
        return getattr(np, reduction)(values, axes, **keywords)


def _axes(name: str, node: Node, axis: Any) -> Axes:
    if axis is None:
        return tuple(range(len(node.shape)))
    try:
        return tuple(sorted(normalize_axis_tuple(axis, len(node.shape))))
    except ValueError as error:
        raise ArgumentError(f"tensor {quote(name)} has the shape {node.shape}: {error}") from None


@np.errstate(all="ignore")
def reduce(name: str, node: Node, limits: Limits, reduction: str, axis: Any, keywords: dict[str, Any]) -> Any:
    """Reduce a node that has been prepared for reading. The `keywords` are `keepdims` and `ddof`."""
    require_values(name, node.dtype)
    node, axes = dequantized(name, node, FLOAT32), _axes(name, node, axis)
    if not (count := node.count):
        return _of_nothing(name, node, reduction, axes, keywords)
    sums = accumulator(reduction, node.dtype.kind, keywords.get("ddof", 0))
    if not node.shape:
        totals = _measured(sums, read_whole(name, node), node.dtype, (0,))
    elif is_small(node, _MEMORY):
        totals = _measured(sums, read_whole(name, node).reshape(node.shape), node.dtype, axes)
    else:
        totals = _streamed(name, node, limits, reduction, sums, axes)
    result = sums.answer(totals, count // totals[0].size)
    if sums.wrapped:
        warn(f"the sum of {quote(name)} does not fit {result.dtype}, and has wrapped around as numpy's does")
    if not node.shape:
        return result[0]
    return result if keywords.get("keepdims") else result.squeeze(axes)[()]
