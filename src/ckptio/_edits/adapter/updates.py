"""One weight with its LoRA update, as nodes in float32. The caller rounds them."""

from collections.abc import Sequence
from math import prod

from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import PlanError
from ckptio._core.nodes import Map, Node
from ckptio._ops import arithmetic, casting, layout
from ckptio._ops.model_ops import ROUNDED
from ckptio._ops.table import as_arguments


def _wide(node: Node) -> Node:
    return casting.cast("a factor", node, FLOAT32)


def rows_of(node: Node, rows: range) -> Node:
    return layout.narrow(node, [rows, *map(range, node.shape[1:])])


def joined(parts: Sequence[Node]) -> Node:
    """One tensor from its rows, of which some may have been updated."""
    return layout.concat(list(map(_wide, parts)), 0)


def _turned(matrix: Node) -> Node:
    return layout.transpose(matrix, (1, 0))


def _flat(node: Node) -> Node:
    """A convolution's weight as a matrix."""
    return layout.reshape(node, (node.shape[0], prod(node.shape[1:])))


def _rescaled(matrix: Node, magnitude: Node, turned: bool) -> Node:
    """DoRA gives each output's vector a learnt length."""
    rows = _turned(matrix) if turned else matrix
    if magnitude.count != rows.shape[0]:
        raise PlanError(f"its magnitude has the shape {list(magnitude.shape)}, for {rows.shape[0]:,} outputs")
    norm = Map(FLOAT32, (rows.shape[0], 1), "row_norm", (rows,))
    factor = arithmetic.binary("divide", layout.reshape(magnitude, norm.shape), norm)
    return arithmetic.binary("multiply", _turned(factor) if turned else factor, matrix)


def updated(
    weight: Node,
    a: Node,
    b: Node,
    scale: float,
    *,
    turned: bool,
    magnitude: Node | None = None,
) -> Node:
    """`turned` says that the weight has its inputs first. Unless it is square, the shapes decide that."""
    if min(map(len, (weight.shape, a.shape, b.shape))) < 2 or not a.count or not b.count:
        raise PlanError(f"the shapes {list(a.shape)} and {list(b.shape)} are not those of LoRA's factors")
    if weight.dtype not in ROUNDED:
        raise PlanError(
            f"the base's weight is {weight.dtype}: convert the base with --dequantize or --cast first"
        )
    matrix, factors = _flat(weight), [_wide(_flat(b)), _wide(_flat(a))]
    shape = factors[0].shape[0], factors[1].shape[1]
    if factors[0].shape[1] != a.shape[0] or matrix.shape not in (shape, shape[::-1]):
        raise PlanError(
            f"its factors, of the shapes {list(b.shape)} and {list(a.shape)}, do not make the base's "
            f"{list(weight.shape)}"
        )
    if turned := matrix.shape != shape or (turned and shape == shape[::-1]):
        factors = [_turned(factor) for factor in reversed(factors)]
    args = repr(scale), 0
    result: Node = Map(FLOAT32, matrix.shape, "low_rank", (matrix, *factors), args)
    result = _rescaled(result, magnitude, turned) if magnitude else result
    return layout.reshape(result, weight.shape)


def with_added(bias: Node, change: Node, scale: float) -> Node:
    if change.shape != bias.shape:
        raise PlanError(f"its bias has the shape {list(change.shape)}, and the base's {list(bias.shape)}")
    scaled = arithmetic.elementwise("multiply", [change], as_arguments(scale, 1))
    return arithmetic.binary("add", bias, scaled)


def with_rows(weight: Node, indices: Sequence[int], rows: Node) -> Node:
    """Trainable tokens replace whole rows of an embedding."""
    count, *width = weight.shape
    if rows.shape != (len(indices), *width) or not all(0 <= index < count for index in indices):
        raise PlanError(
            f"its {len(indices):,} trainable_token_indices and rows of the shape {list(rows.shape)} "
            f"do not fit the base's {list(weight.shape)}"
        )
    pieces, start = list[Node](), 0
    for index, place in sorted({index: place for place, index in enumerate(indices)}.items()):
        pieces += rows_of(weight, range(start, index)), rows_of(rows, range(place, place + 1))
        start = index + 1
    return joined([*pieces, rows_of(weight, range(start, count))])
