"""Building the nodes of `+`, `*`, `@` and the like: numpy's rules, with floats computed in float32."""

from collections.abc import Sequence
from math import prod
from typing import Any

from ckptio._core.blobs import Arguments
from ckptio._core.dtypes import BOOL, DTYPES, FLOAT32, FLOAT64, DType, Shape, unit_dtype, widened
from ckptio._core.errors import ArgumentError, UnsupportedError
from ckptio._core.nodes import Map, Node, Tiled
from ckptio._ops.layout import mapped, reshape
from ckptio._ops.table import COMPARISONS, Number, as_arguments, broadcast, numpy_result
from ckptio._ops.user_function import UserFunction

Operand = Node | Number
_COMPLEX64, _COMPLEX128 = DTYPES["complex64"], DTYPES["complex128"]


def _as(node: Node, dtype: DType) -> Node:
    if node.dtype.kind in ("quantized", "bits"):
        remedy = "call .dequantize() first" if node.dtype.kind == "quantized" else "it has no values"
        raise UnsupportedError(f"cannot compute with {node.dtype}: {remedy}")
    if node.dtype.block > 1:  # a float of less than a byte
        node = mapped(node, "dequantize", FLOAT32)
    return node if node.dtype is dtype else mapped(node, "cast", dtype)


def _common(nodes: Sequence[Node]) -> DType | None:
    """The float or complex type that the operands compute in. Integers and booleans alone have none."""
    kinds = [node.dtype.kind for node in nodes]
    double = any(node.dtype is FLOAT64 or node.dtype is _COMPLEX128 for node in nodes)
    if "complex" in kinds:
        return _COMPLEX128 if double else _COMPLEX64
    return None if "float" not in kinds else FLOAT64 if double else FLOAT32


def _promoted(op: str, nodes: Sequence[Node]) -> list[Node]:
    # A comparison has no result to keep small, so it rounds neither side.
    common = None if op in COMPARISONS else _common(nodes)
    return [_as(node, common or widened(node.dtype)) for node in nodes]


def no_wider_than(constant: Node, node: Node) -> Node:
    """A constant in the precision that `node` computes in, so that a float64 mean does not widen it."""
    if widened(node.dtype) not in (FLOAT32, _COMPLEX64) or constant.dtype not in (FLOAT64, _COMPLEX128):
        return constant
    return _as(constant, FLOAT32 if constant.dtype is FLOAT64 else _COMPLEX64)


def _made(dtype: DType, shape: Shape, op: str, inputs: Sequence[Node], args: Any) -> Node:
    return Tiled(dtype, shape, ()) if 0 in shape else Map(dtype, shape, op, tuple(inputs), args)


def _node(op: str, shape: Shape, inputs: Sequence[Node], args: Arguments = ()) -> Node:
    dtypes = tuple([each.dtype for each in inputs])
    try:
        dtype = numpy_result(op, dtypes, args)
    except (TypeError, OverflowError, KeyError) as error:
        cause = str(error).partition(", and the inputs could not")[0]
        raise ArgumentError(f"cannot {op} with {' and '.join(dtypes)}: cast first ({cause})") from None
    return _made(dtype, shape, op, inputs, args)


def _broadcast(nodes: Sequence[Node]) -> tuple[Shape, Sequence[Node]]:
    """The shape of the result, and the operands with as many axes."""
    if all(node.shape == nodes[0].shape for node in nodes):
        return nodes[0].shape, nodes
    rank = max(len(node.shape) for node in nodes)
    inputs = [reshape(node, (1,) * (rank - len(node.shape)) + node.shape) for node in nodes]
    shape = broadcast([each.shape for each in inputs])
    if shape is None:
        raise ArgumentError(f"the shapes {' and '.join(str(node.shape) for node in nodes)} do not broadcast")
    return shape, inputs


def elementwise(op: str, nodes: Sequence[Node], args: Arguments = ()) -> Node:
    """The node for numpy's function `op` of these operands, broadcast against each other."""
    return _node(op, *_broadcast(_promoted(op, nodes)), args)


def binary(op: str, left: Operand, right: Operand) -> Node:
    """The node for an operator. At least one operand is a node."""
    if op == "matmul":
        return _product(left, right)
    if not isinstance(left, Number):
        if isinstance(right, Number):
            return elementwise(op, [left], as_arguments(right, 1))
        return elementwise(op, [left, right])
    assert not isinstance(right, Number)
    return elementwise(op, [right], as_arguments(left, 0))


def _product(left: Operand, right: Operand) -> Node:
    """A vector is a row on the left and a column on the right, as in numpy."""
    if isinstance(left, Number) or isinstance(right, Number):
        raise ArgumentError("@ takes matrices and vectors, and no number: use *")
    if not left.shape or not 1 <= len(right.shape) <= 2 or left.shape[-1] != right.shape[0]:
        raise ArgumentError(
            f"@ takes the shapes (…, k) and (k, n) or (k,), and these are {left.shape} and {right.shape}"
        )
    rows, inner, columns = prod(left.shape[:-1]), right.shape[0], prod(right.shape[1:])
    a, b = _promoted("matmul", [left, right])
    product = _node("matmul", (rows, columns), [reshape(a, (rows, inner)), reshape(b, (inner, columns))])
    return reshape(product, left.shape[:-1] + right.shape[1:])


def clip(node: Node, low: Operand | None, high: Operand | None) -> Node:
    """As in numpy, `high` wins where the bounds cross, and a bound beyond an integer type's range is none."""
    result = _as(node, widened(node.dtype))
    bits, kind = 8 * node.dtype.unit_bytes, node.dtype.kind
    least, most = (0, 2**bits - 1) if kind == "uint" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    is_integer = kind in ("int", "uint")
    if low is not None and not (is_integer and type(low) is int and low <= least):
        result = binary("maximum", result, low)
    if high is not None and not (is_integer and type(high) is int and high >= most):
        result = binary("minimum", result, high)
    return result


def _unit(number: Number, dtype: DType) -> str | None:
    """The number's bytes in hexadecimal, or None if `dtype` is a narrow float that does not hold it."""
    import numpy as np

    from ckptio._ops.cast import cast

    wide = widened(dtype)
    try:
        with np.errstate(all="ignore"):
            value = np.array([number], str(wide))
    except OverflowError as error:
        raise ArgumentError(f"cannot choose between {dtype} and a number: cast first ({error})") from None
    units, back = np.empty(1, unit_dtype(dtype)), np.empty_like(value)
    with np.errstate(all="ignore"):
        cast(value.view(unit_dtype(wide)), wide, units, dtype)
        cast(units, dtype, back.view(unit_dtype(wide)), wide)
    return units.tobytes().hex() if np.array_equal(back, value, equal_nan=True) else None


def _type_of_choice(nodes: Sequence[Node], numbers: Sequence[Number]) -> DType:
    """numpy's type, but float32 where a narrow float would round a value, and for floats that are numbers."""
    import numpy as np

    dtypes = {node.dtype for node in nodes}
    own = dtypes.pop() if len(dtypes) == 1 else BOOL
    is_float = own.kind == "float" and own.block == 1
    if is_float and all(not isinstance(each, complex) and _unit(each, own) for each in numbers):
        return own
    common = _common(nodes)
    wide = [str(common or _as(node, widened(node.dtype)).dtype) for node in nodes]
    found = DTYPES[np.result_type(*wide, *numbers).name]
    return found if nodes else {FLOAT64: FLOAT32, _COMPLEX128: _COMPLEX64}.get(found, found)


def where(condition: Node, first: Operand, second: Operand) -> Node:
    """`first` where the condition holds, and `second` elsewhere."""
    nodes = [each for each in (first, second) if not isinstance(each, Number)]
    dtype = _type_of_choice(nodes, [each for each in (first, second) if isinstance(each, Number)])
    args = tuple(_unit(each, dtype) if isinstance(each, Number) else "" for each in (first, second))
    shape, inputs = _broadcast([truth(condition), *(_as(node, dtype) for node in nodes)])
    return _made(dtype, shape, "where", inputs, args)


def truth(node: Node) -> Node:
    """Whether each value is other than zero."""
    return node if node.dtype is BOOL else binary("not_equal", node, 0)


def map_rows(node: Node, function: UserFunction, dtype: DType) -> Node:
    """The function's results, in the type that `dtype` computes in."""
    if dtype.block > 1 or dtype.kind == "bits":
        raise UnsupportedError(f"a function's results cannot be stored as {dtype}")
    return _made(widened(dtype), node.shape, "map_rows", [_as(node, widened(node.dtype))], (function,))
