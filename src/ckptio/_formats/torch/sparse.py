"""The shapes that the parts of a sparse tensor must have. Their values are checked when they are read."""

from ckptio._core.dtypes import Shape
from ckptio._core.errors import quote
from ckptio._core.nodes import Node, Sparse
from ckptio._formats.torch.storages import Unreadable, malformed

_LAYOUTS = {f"torch.sparse_{name}": name for name in ("coo", "csr", "csc", "bsr", "bsc")}


def sparse_node(torch_layout: str, shape: Shape, parts: tuple[Node, ...]) -> Sparse:
    layout = _LAYOUTS.get(torch_layout)
    if layout is None:
        raise Unreadable(f"its layout, {quote(torch_layout)}, is unknown to ckptio")
    *indices, values = parts
    if values.dtype.block > 1 or values.dtype.kind == "bits":
        raise Unreadable(f"a sparse tensor of {values.dtype}")
    shapes = [part.shape for part in parts]
    fits = _coordinates_fit(shape, *shapes) if layout == "coo" else _compressed_fit(layout, shape, *shapes)
    if not fits or any(part.dtype not in ("int32", "int64") for part in indices):
        raise malformed("sparse tensor")
    return Sparse(values.dtype, shape, layout, parts)


def _coordinates_fit(shape: Shape, indices: Shape, values: Shape) -> bool:
    return len(indices) == 2 and indices[0] <= len(shape) and values == (indices[1], *shape[indices[0] :])


def _compressed_fit(layout: str, shape: Shape, compressed: Shape, plain: Shape, values: Shape) -> bool:
    """Whether the parts suit `shape`, which is the batch axes, rows and columns, then the dense axes."""
    batch = len(plain) - 1
    if batch < 0 or len(shape) < batch + 2:
        return False
    saved_block = values[batch + 1 : batch + 3] if layout.startswith("b") else ()
    block = saved_block if layout.startswith("b") else (1, 1)
    if len(block) != 2 or 0 in block or shape[batch] % block[0] or shape[batch + 1] % block[1]:
        return False
    axis = int(layout.endswith("c"))
    return (
        compressed == (*shape[:batch], shape[batch + axis] // block[axis] + 1)
        and plain[:-1] == shape[:batch]
        and values == (*plain, *saved_block, *shape[batch + 2 :])
    )
