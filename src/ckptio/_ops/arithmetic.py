"""Building the nodes of `+`, `*`, `@` and the like: numpy's rules, with floats computed in float32."""

from collections.abc import Sequence

from ckptio._core.blobs import Arguments
from ckptio._core.dtypes import DTYPES, FLOAT32, DType, Shape
from ckptio._core.errors import ArgumentError, UnsupportedError
from ckptio._core.nodes import Map, Node, Tiled
from ckptio._ops.layout import mapped, reshape
from ckptio._ops.table import broadcast, numpy_result


def _widened(node: Node, dtype: DType) -> Node:
    if node.dtype.block > 1:  # a float of less than a byte
        node = mapped(node, "dequantize", FLOAT32)
    return node if node.dtype is dtype else mapped(node, "cast", dtype)


def _promoted(nodes: Sequence[Node]) -> Sequence[Node]:
    """The operands in one float or complex type. Integers and booleans alone are left to numpy."""
    dtypes = [node.dtype for node in nodes]
    for dtype in dtypes:
        if dtype.kind in ("quantized", "bits"):
            remedy = "call .dequantize() first" if dtype.kind == "quantized" else "it has no values"
            raise UnsupportedError(f"cannot compute with {dtype}: {remedy}")
    double = "float64" in dtypes or "complex128" in dtypes
    if any(dtype.kind == "complex" for dtype in dtypes):
        return [_widened(node, DTYPES["complex128" if double else "complex64"]) for node in nodes]
    if any(dtype.kind == "float" for dtype in dtypes):
        return [_widened(node, DTYPES["float64"] if double else FLOAT32) for node in nodes]
    return nodes


def _node(op: str, shape: Shape, inputs: Sequence[Node], args: Arguments = ()) -> Node:
    dtypes = [each.dtype for each in inputs]
    try:
        dtype = numpy_result(op, dtypes, args)
    except (TypeError, OverflowError, KeyError) as error:
        raise ArgumentError(f"cannot {op} with {' and '.join(dtypes)}: cast first ({error})") from None
    return Tiled(dtype, shape, ()) if 0 in shape else Map(dtype, shape, op, tuple(inputs), args)


def elementwise(op: str, nodes: Sequence[Node], args: Arguments = ()) -> Node:
    """The node for numpy's function `op` of these operands, broadcast against each other."""
    rank = max(len(node.shape) for node in nodes)
    inputs = [reshape(node, (1,) * (rank - len(node.shape)) + node.shape) for node in _promoted(nodes)]
    shape = broadcast([each.shape for each in inputs])
    if shape is None:
        raise ArgumentError(f"the shapes {' and '.join(str(node.shape) for node in nodes)} do not broadcast")
    return _node(op, shape, inputs, args)


def binary(op: str, left: Node, right: Node) -> Node:
    if op != "matmul":
        return elementwise(op, [left, right])
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0]:
        raise ArgumentError(
            f"@ takes matrices of the shapes (m, k) and (k, n), and these are {left.shape} and {right.shape}"
        )
    return _node(op, (left.shape[0], right.shape[1]), _promoted([left, right]))
