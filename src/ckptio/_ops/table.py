"""The table of operations: what each accepts, which part of its inputs it needs, and its kernel.

Slicing, planning reads, estimates and the check of a stored plan all ask this table, and guess nothing.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ckptio._core.blobs import Arguments
from ckptio._core.dtypes import BOOL, DTYPES, FLOAT32, DType, Shape, in_numpy
from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.nodes import Map, Node
from ckptio._ops import model_ops
from ckptio._ops.operation import Box, Needs, Operation, broadcast_boxes, hull
from ckptio._ops.user_function import UserFunction

Number = bool | int | float | complex
_NUMBERS: dict[object, Callable[[Any], Number]] = {
    "bool": "True".__eq__,
    "int": int,
    "float": float,
    "complex": complex,
}


def as_arguments(number: Number, position: int) -> Arguments:
    """A Python number among the operands, as text: JSON has no NaN, and no integers beyond 64 bits."""
    kind: Any = next(each for each in (bool, int, float, complex) if isinstance(number, each))
    return kind.__name__, repr(kind(number)), position


def operands(arrays: Sequence[Any], args: Arguments) -> list[Any]:
    """The arrays, with the number from `as_arguments` in its place."""
    if not args:
        return list(arrays)
    kind, text, position = args
    return [*arrays[: int(position)], _NUMBERS[kind](text), *arrays[int(position) :]]


@lru_cache(1024)
def numpy_result(op: str, dtypes: tuple[DType, ...], args: Arguments = ()) -> DType:
    """The dtype that numpy's function `op` gives for these operands. It raises what numpy does."""
    import numpy as np

    function, given = getattr(np, op), operands([np.empty((0, 0), str(each)) for each in dtypes], args)
    if len(given) != function.nin:
        raise TypeError(f"{op} takes {function.nin} operands")
    with np.errstate(all="ignore"):
        return DTYPES[function(*given).dtype.name]


def broadcast(shapes: Sequence[Shape]) -> Shape | None:
    """The shape that some shapes of one rank broadcast to, or None if they do not fit."""
    extents = [set(along) - {1} or {1} for along in zip(*shapes)]
    fits = len(set(map(len, shapes))) == 1 and all(len(each) == 1 for each in extents)
    return tuple(each.pop() for each in extents) if fits else None


def can_cast(source: DType, dtype: DType) -> bool:
    drops_imaginary = source.kind == "complex" and dtype.kind != "complex"
    packed = source.block > 1 or dtype.block > 1 or "bits" in (source.kind, dtype.kind)
    return not (drops_imaginary or packed or dtype == "complex32")


def _same_shape(node: Map, count: int = 1) -> bool:
    return not node.args and [each.shape for each in node.inputs] == [node.shape] * count


def _accepts_cast(node: Map) -> bool:
    return _same_shape(node) and can_cast(node.inputs[0].dtype, node.dtype)


def _cast_revision(node: Map) -> int:
    return 2 if node.dtype == "float8_e8m0fnu" else 1  # Revision 1 made NaN of zero.


def _accepts_byteswap(node: Map) -> bool:
    from ckptio._ops.blocks import SWAPPABLE

    return (
        _same_shape(node)
        and node.inputs[0].dtype is node.dtype
        and (node.dtype.block == 1 or node.dtype in SWAPPABLE)
    )


def _accepts_sign(node: Map) -> bool:
    return _same_shape(node) and node.inputs[0].dtype is node.dtype and node.dtype.block == 1


def _accepts_affine(node: Map) -> bool:
    return (
        _same_shape(node, 3)
        and node.dtype is FLOAT32
        and all(can_cast(each.dtype, FLOAT32) for each in node.inputs)
    )


def _accepts_dequantize(node: Map) -> bool:
    from ckptio._ops.blocks import DEQUANTIZABLE

    return _same_shape(node) and node.dtype is FLOAT32 and node.inputs[0].dtype in DEQUANTIZABLE


def _has_numpy_result(node: Map) -> bool:
    dtypes = tuple(each.dtype for each in node.inputs)
    try:
        return all(map(in_numpy, dtypes)) and numpy_result(node.op, dtypes, node.args) is node.dtype
    except (TypeError, ValueError, LookupError, OverflowError):
        return False


def _accepts_ufunc(node: Map) -> bool:
    return broadcast([each.shape for each in node.inputs]) == node.shape and _has_numpy_result(node)


def _accepts_matmul(node: Map) -> bool:
    match [each.shape for each in node.inputs]:
        case [(rows, inner), (also_inner, columns)]:
            return inner == also_inner and node.shape == (rows, columns) and _has_numpy_result(node)
    return False


def _accepts_where(node: Map) -> bool:
    """The arguments are the two choices: one unit in hexadecimal, or "" for the next input."""
    match node.inputs, node.args:
        case (condition, *choices), (str(first), str(second)) if condition.dtype is BOOL:
            return (
                broadcast([each.shape for each in node.inputs]) == node.shape
                and node.dtype.block == 1
                and [each.dtype for each in choices] == [node.dtype] * node.args.count("")
                and all(len(bytes.fromhex(each)) == node.dtype.unit_bytes for each in (first, second) if each)
            )
    return False


def _accepts_map_rows(node: Map) -> bool:
    """No JSON can give a `UserFunction`, so a stored plan never has this operation."""
    has_function = any(isinstance(each, UserFunction) for each in node.args)
    return has_function and node.inputs[0].shape == node.shape


def _accepts_gather(node: Map) -> bool:
    match node.inputs, node.args:
        case (source,), (int(axis), *positions) if 0 <= axis < len(source.shape) and len(positions) > 1:
            block, (*outer, last) = node.dtype.block, source.shape
            return (
                node.dtype is source.dtype
                and node.shape == (*source.shape[:axis], len(positions), *source.shape[axis + 1 :])
                and (block == 1 or (axis < len(outer) and not last % block))
                and all(type(at) is int and 0 <= at < source.shape[axis] for at in positions)
            )
    return False


def _same_places(node: Map, box: Box) -> Needs:
    return Needs([broadcast_boxes(box, each.shape, node.shape) for each in node.inputs], box)


def _whole_blocks(node: Map, box: Box) -> Needs | None:
    block = node.inputs[0].dtype.block
    if node.shape[-1] % block:
        return None
    around = (*box[:-1], hull(box[-1], block, node.shape[-1])[1])
    return Needs([around], around)


def _rows_and_columns(node: Map, box: Box) -> Needs:
    inner = range(node.inputs[0].shape[1])
    return Needs([(box[0], inner), (inner, box[1])], box)


def _strip_of_rows(node: Map, box: Box) -> Needs | None:
    """A vector is one row, so it cannot be cut."""
    if len(box) < 2:
        return None
    around = (box[0], *map(range, node.shape[1:]))
    return Needs([around], around)


COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_UFUNCS = (
    *("add", "subtract", "multiply", "divide", "power", "negative", "absolute", "sqrt", "sign"),
    *("minimum", "maximum", "isnan", "bitwise_and", "bitwise_or", "bitwise_xor", "invert"),
    *COMPARISONS,
)
OPERATIONS = {
    "cast": Operation(
        _accepts_cast, _same_places, "cast", elementwise=True, from_file=True, revision=_cast_revision
    ),
    "byteswap": Operation(_accepts_byteswap, _same_places, "byteswap", elementwise=True, from_file=True),
    # torch stores these two as flags on a tensor.
    "neg": Operation(_accepts_sign, _same_places, "negate", elementwise=True, from_file=True),
    "conj": Operation(_accepts_sign, _same_places, "negate", elementwise=True, from_file=True),
    "affine": Operation(_accepts_affine, _same_places, "affine", elementwise=True, from_file=True),
    "dequantize": Operation(_accepts_dequantize, _whole_blocks, "dequantize", batches=True, from_file=True),
    **dict.fromkeys(_UFUNCS, Operation(_accepts_ufunc, _same_places, "ufunc", elementwise=True)),
    "matmul": Operation(_accepts_matmul, _rows_and_columns, "products.matmul"),
    # `layout.narrow` cuts a gather itself, since that changes its arguments.
    "gather": Operation(_accepts_gather, lambda node, box: None, "gather.take", from_file=True),
    "where": Operation(_accepts_where, _same_places, "where", elementwise=True),
    "map_rows": Operation(_accepts_map_rows, _strip_of_rows, "map_rows.call"),
    # A weight that is listed, though its values are not known. The argument says why.
    "unreadable": Operation(lambda node: False, lambda node, box: None, "unreadable"),
    **model_ops.OPERATIONS,
}


def operation(name: str) -> Operation:
    if name not in OPERATIONS:
        raise UnsupportedError(f"there is no operation named {quote(name)}: upgrade ckptio")
    return OPERATIONS[name]


def row_step(node: Node) -> int:
    """How many rows the node computes together. Cutting it at multiples of that repeats no work."""
    return operation(node.op).row_step(node) if isinstance(node, Map) else 1


def by_product(node: Node) -> Node | None:
    """The input that computing this node also gives, and that is written beside it."""
    return node.inputs[-1] if isinstance(node, Map) and operation(node.op).has_by_product else None
