"""numpy's basic indexing, and one list of positions, as edits of a node."""

import operator
from collections.abc import Sequence
from typing import Any

from ckptio._core.nodes import Node
from ckptio._ops import layout

_HELP = (
    "a tensor takes integers, slices, ..., None and one list of integers; for more, call .to_numpy() first"
)


def _position(value: Any, extent: int, axis: int) -> int:
    is_mask = "bool" in str(getattr(value, "dtype", type(value)))
    if is_mask or _is_list(value) or not hasattr(value, "__index__"):
        raise IndexError(_HELP)
    position = operator.index(value)
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {extent}")
    return position % extent


def _is_list(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _runs(positions: Sequence[int]) -> list[range]:
    """Group positions into ranges of consecutive ones."""
    runs: list[range] = []
    for position in positions:
        if runs and runs[-1].stop == position:
            runs[-1] = range(runs[-1].start, position + 1)
        else:
            runs.append(range(position, position + 1))
    return runs or [range(0)]


def index(node: Node, key: Any) -> Node:
    """`node[key]`, as numpy means it."""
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
            listed = axis, len(shape), [_position(value, node.shape[axis], axis) for value in item]
            box.append(range(0))
            shape.append(len(item))
        else:
            raise IndexError(_HELP)
    if listed is None:
        return layout.reshape(layout.narrow(node, box), tuple(shape))
    axis, result_axis, positions = listed
    pieces = [layout.narrow(node, [*box[:axis], run, *box[axis + 1 :]]) for run in _runs(positions)]
    result = layout.reshape(layout.concat(pieces, axis), tuple(shape))
    # numpy moves the list's axis to the front if anything parts the list from an integer.
    picks = [
        at for at, item in enumerate(written) if not (item is None or item is ... or isinstance(item, slice))
    ]
    if picks[-1] - picks[0] >= len(picks):
        return layout.transpose(result, (result_axis, *(a for a in range(len(shape)) if a != result_axis)))
    return result
