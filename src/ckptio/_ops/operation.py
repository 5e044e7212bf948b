"""What a row of the table of operations holds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptio._core.dtypes import Shape
from ckptio._core.nodes import Map

Box = tuple[range, ...]
"""The positions that are picked along each axis."""


class Needs(NamedTuple):
    """The box of each input that an operation needs for some box of its output."""

    inputs: Sequence[Box]
    output: Box
    """What those inputs give: the box that was asked for, or one around it."""


class Operation(NamedTuple):
    accepts: Callable[[Map], bool]
    """Whether the node's inputs and arguments suit the operation, and give the node's dtype and shape."""
    needs: Callable[[Map, Box], Needs | None]
    """None if the inputs cannot be cut to that box."""
    kernel: str
    """A function of `_ops.kernels` or `module.function` in `_ops`, since listing must not import numpy."""
    elementwise: bool = False
    """Whether an element depends only on the inputs' elements at its place, so that axes can move freely."""
    from_file: bool = False
    """Whether a file's header can ask for it, so that the limits on expansion apply to its result."""
    rounds: bool = False
    """Whether its kernel can round a float32 result to 16 bits itself, which saves a pass over memory."""
    batches: bool = False
    """Whether its kernel also takes many tensors at once, along a new first axis. Element-wise ones do."""
    row_step: Callable[[Map], int] = lambda node: 1
    """How many rows it computes together."""
    has_by_product: bool = False
    """Whether its last input is a small summary of whole rows of its first, as a quantiser's scales are."""
    revision: Callable[[Map], int] = lambda node: 1
    """Raise it for the nodes whose bytes a correction changes, so that earlier outputs are checked."""


def hull(picked: range, size: int, extent: int) -> tuple[range, range]:
    """The groups of `size` that hold the picked positions, and all the positions of those groups."""
    if not size:
        return range(1), range(extent)
    low, high = min(picked[0], picked[-1]) // size, max(picked[0], picked[-1]) // size + 1
    return range(low, high), range(low * size, min(extent, high * size))


def broadcast_boxes(box: Box, shape: Shape, whole: Shape) -> Box:
    """The part of an input of this `shape` that `box` of the `whole` needs, where axes are broadcast."""
    return tuple(picked if extent == full else range(1) for picked, extent, full in zip(box, shape, whole))
