"""`Tensor.sum` and its kin, from one streaming pass, and the calls that numpy's functions make to them."""

import warnings
from collections.abc import Mapping
from contextlib import closing
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ckptio._core.dtypes import FLOAT32, DType, numpy_dtype, unit_dtype
from ckptio._core.errors import ArgumentError, quote, warn
from ckptio._core.nodes import Node, Stored, leaves
from ckptio._core.progress import metered
from ckptio._core.sizes import MIB
from ckptio._explore.accumulators import Accumulator, Axes, Partial, accumulator
from ckptio._explore.scan import Scan
from ckptio._explore.values import exact, require_values, true_values
from ckptio._ops import layout
from ckptio._ops.casting import dequantized
from ckptio._ops.units import Array
from ckptio._repo.model import Model
from ckptio._stream.buffers import allocate
from ckptio._stream.loading import read_into
from ckptio._stream.strides import storage_order
from ckptio._stream.windows import is_transposed

_MEMORY = 512 * MIB
# A loop over a model's tensors must not leave a bar for each of them.
_LEAST_METERED = 256 * MIB
_STREAMED_KEYWORDS = {"dtype", "out", "keepdims", "ddof"}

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


def _accumulated(model: Model, label: str, sums: Accumulator, axes: Axes) -> Partial:
    """Stream the one tensor through `sums`, and return the merged partial results."""
    (node,), scan = model.stored.values(), Scan(_MEMORY)
    kept = [1 if axis in axes else extent for axis, extent in enumerate(node.shape)]

    def measured(job: tuple[Box, Array]) -> tuple[Box, Partial]:
        box, units = job
        return box, sums.measure(exact(units.reshape(-1), node.dtype).reshape(units.shape), axes)

    strips = scan.strips_of_one(model)
    boxes = (each for offset, units in strips for each in layout.in_boxes(units, node.shape, offset))
    totals: Partial = ()
    with (
        metered(None if node.nbytes >= _LEAST_METERED else False, label, node.nbytes) as meter,
        closing(strips),
        closing(scan.map(measured, boxes)) as results,
    ):
        for box, partial in results:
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


def _streamed(model: Model, reduction: str, sums: Accumulator, axes: Axes, keepdims: bool) -> Array:
    """Reduce the one tensor over `axes`, reading it in the order in which it is stored."""
    ((name, node),) = model.prepared().items()
    shape = [1 if a in axes else n for a, n in enumerate(node.shape) if keepdims or a not in axes]
    count = prod(node.shape[axis] for axis in axes)
    node = layout.reshape(node, node.shape or (1,))
    order = _as_stored(node)
    reading = model.with_tensors({name: layout.transpose(node, order)})
    with np.errstate(all="ignore"):
        totals = _accumulated(reading, reduction, sums, tuple(sorted(map(order.index, axes))))
        return sums.answer(totals, count).transpose(np.argsort(order)).reshape(shape)


def _loaded(model: Model) -> Array:
    """All of the values, with floats as float64."""
    ((name, node),) = model.prepared().items()
    units = np.empty(0, unit_dtype(node.dtype))
    if node.count:
        read_into(name, node, buffer := allocate(node.nbytes))
        units = np.frombuffer(buffer, units.dtype)
    values = exact(units, node.dtype).reshape(node.shape)
    return values.astype(np.float64) if node.dtype.kind == "float" else values


def _is_inexact(dtype: "np.dtype[Any]") -> bool:
    """Whether this is a float or complex type. numpy's own test misses those of ml_dtypes."""
    return dtype.kind in "fc" or "float" in dtype.name


def _as_numpy_would(model: Model, stored: DType, reduction: str, axis: Any, given: Mapping[str, Any]) -> Any:
    """Reduce with numpy's own meanings and result types, but without adding up in a narrow float."""
    (node,), function = model.stored.values(), getattr(np, reduction)
    typed = {"dtype": given["dtype"]} if given.get("dtype") is not None else {}
    keywords = {key: value for key, value in given.items() if key not in ("dtype", "out")}
    # One value is enough for numpy to choose the result's type, and to refuse a bad axis in its own way.
    example = np.ones((1,) * len(node.shape), numpy_dtype(stored) or np.float32)
    mean = {"mean": np.ones((), given["mean"].dtype)} if hasattr(given.get("mean"), "dtype") else {}
    dtype, out = np.asarray(function(example, axis, **typed, **mean)).dtype, given["out"]
    rounds_each_value = bool(typed) and not _is_inexact(dtype)
    if node.count and node.shape and given.keys() <= _STREAMED_KEYWORDS and not rounds_each_value:
        axes = normalize_axis_tuple(range(len(node.shape)) if axis is None else axis, len(node.shape))
        kind = "float" if typed or (out is not None and _is_inexact(out.dtype)) else node.dtype.kind
        sums = accumulator(reduction, kind, given.get("ddof", 0))
        result = _streamed(model, reduction, sums, axes, given.get("keepdims", False))
    elif rounds_each_value or node.dtype.kind not in ("float", "complex"):
        return function(_loaded(model), axis, out=out, **typed, **keywords)
    else:
        result = np.asarray(function(_loaded(model), axis, **keywords))
    if out is None:
        return result.astype(dtype)[()]
    if out.shape != result.shape:
        raise ArgumentError(f"out has the shape {out.shape}, and the {reduction} has {result.shape}")
    np.copyto(out, result, casting="unsafe")
    return out


def _of_nothing(model: Model, reduction: str, axes: Axes, keywords: Mapping[str, Any]) -> Any:
    """Reduce a tensor that has no elements."""
    ((name, node),), values = model.stored.items(), _loaded(model)
    if reduction in ("min", "max") and any(node.shape[axis] == 0 for axis in axes):
        raise ArgumentError(f"tensor {quote(name)} is empty, so it has no {reduction}")
    with warnings.catch_warnings(action="ignore"):  # The NaN says that there was nothing to average.
        if reduction == "norm":
            return np.sum(abs(values.astype(np.complex128)), axes, **keywords)
        return getattr(np, reduction)(values, axes, **keywords)


def reduce(model: Model, reduction: str, axis: Any, keywords: Mapping[str, Any]) -> Any:
    """Reduce the model's one tensor. `out` shows a call from numpy's functions, which always pass it."""
    ((name, node),) = model.stored.items()
    stored = node.dtype
    require_values(name, stored)
    if "out" in keywords and reduction != "norm":
        if model.quantized:
            warn(f"numpy's {reduction} of {quote(name)} is of codes, not values: use weight.dequantize()")
        as_stored = model.with_tensors({name: dequantized(name, node, FLOAT32)})
        return _as_numpy_would(as_stored, stored, reduction, axis, keywords)
    true = true_values(model)
    for note in true.notes.values():
        warn(f"the {reduction} of {quote(name)} is of {note}")
    model = model.with_tensors({name: (node := dequantized(name, true.values.get(name, node), FLOAT32))})
    if unknown := keywords.keys() - {"keepdims", *(["ddof"] if reduction in ("std", "var") else [])}:
        raise TypeError(f"{reduction}() takes no argument {min(unknown)!r}")
    try:
        axes = normalize_axis_tuple(range(len(node.shape)) if axis is None else axis, len(node.shape))
    except ValueError as error:
        raise ArgumentError(f"tensor {quote(name)} has the shape {node.shape}: {error}") from None
    if not node.count:
        return _of_nothing(model, reduction, axes, keywords)
    sums = accumulator(reduction, node.dtype.kind, keywords.get("ddof", 0))
    result = _streamed(model, reduction, sums, axes, keywords.get("keepdims", False))
    if sums.wrapped:
        warn(f"the sum of {quote(name)} does not fit {result.dtype}, and has wrapped around as numpy's does")
    return result[()]
