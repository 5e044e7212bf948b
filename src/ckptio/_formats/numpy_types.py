"""numpy's ways of describing an array, shared by npy files and pickles."""

from ckptio._core.blobs import Blob
from ckptio._core.dtypes import DTYPES, DType, Shape, in_numpy
from ckptio._core.nodes import Node, Stored
from ckptio._ops import layout

_LETTERS = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c"}

CODES = {dtype: f"{_LETTERS[dtype.kind]}{dtype.unit_bytes}" for dtype in DTYPES.values() if in_numpy(dtype)}
BY_CODE = {code: dtype for dtype, code in CODES.items()}


def array_node(
    dtype: DType, shape: Shape, blob: Blob, offset: int, *, fortran: bool, big_endian: bool
) -> Node:
    if fortran:
        node = layout.strided(dtype, shape, blob, offset, layout.row_major(shape[::-1])[::-1])
    else:
        node = Stored(dtype, shape, blob, offset)
    return layout.mapped(node, "byteswap") if big_endian and dtype.unit_bytes > 1 else node
