"""numpy's basic indexing, and one list of positions, as edits of a node."""

import operator
from typing import Any

from ckptio._core.nodes import Node
from ckptio._ops import layout

_HELP = (
    "a tensor takes integers, slices, ..., None and one list of integers; for more, call .to_numpy() first"
)


def _position(value: Any, extent: int, axis: int) -> int:
    if type(value) is int and -extent <= value < extent:
        return value % extent
    is_mask = "bool" in str(getattr(value, "dtype", type(value)))
    if is_mask or _is_list(value) or not hasattr(value, "__index__"):
        raise IndexError(_HELP)
    position = operator.index(value)
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {extent}")
    return position % extent


def _is_list(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _positions(listed: Any, extent: int, axis: int) -> list[int]:
    values = listed.tolist() if hasattr(listed, "tolist") else listed
    if set(map(type, values)) == {int} and 0 <= min(values) <= max(values) < extent:
        return list(values)
    return [_position(value, extent, axis) for value in values]


def index(node: Node, key: Any) -> Node:
    """`node[key]`, as numpy means it."""
    if type(key) is int and len(node.shape) > 1 and node.dtype.block == 1:  # as in a loop over rows
        return layout.row_of(node, _position(key, node.shape[0], 0))
    written = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, item in enumerate(written) if item is ...]
    spare = len(node.shape) - sum(item is not None and item is not ... for item in written)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {node.shape}")
    at = ellipses[0] if ellipses else len(written)
    box: list[range] = []
    shape: list[int] = []
    listed: tuple[int, int, list[int]] | None = None
    for item in [*written[:at], *[slice(None)] * spare, *written[at + 1 :]]:
        axis = len(box)
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            picked = range(node.shape[axis])[item]
            box.append(picked if len(picked) > 1 else range(picked.start, picked.start + len(picked)))
            shape.append(len(picked))
        elif not _is_list(item):
            position = _position(item, node.shape[axis], axis)
            box.append(range(position, position + 1))
        elif listed is None:
            listed = axis, len(shape), _positions(item, node.shape[axis], axis)
            box.append(range(node.shape[axis]))
            shape.append(len(item))
        else:
            raise IndexError(_HELP)
    if listed is None:
        return layout.reshape(layout.narrow(node, box), tuple(shape))
    axis, result_axis, positions = listed
    result = layout.reshape(layout.gather(layout.narrow(node, box), axis, positions), tuple(shape))
    # numpy moves the list's axis to the front if anything parts the list from an integer.
    picks = [
        at for at, item in enumerate(written) if not (item is None or item is ... or isinstance(item, slice))
    ]
    if picks[-1] - picks[0] >= len(picks):
        return layout.transpose(result, (result_axis, *(a for a in range(len(shape)) if a != result_axis)))
    return result
