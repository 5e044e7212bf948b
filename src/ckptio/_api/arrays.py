"""Arrays in memory as nodes: those of numpy and torch, and the operands of a tensor's arithmetic."""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import DTYPES, DType, in_numpy, widened
from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import MIB
from ckptio._ops.arithmetic import Operand, no_wider_than
from ckptio._ops.table import Number

if TYPE_CHECKING:
    import numpy as np
    import torch

_LARGEST_IN_A_PLAN = MIB


@cache
def safe_dtype(dtype: DType) -> DType:
    """The type of an array to compute on. The methods of an ml_dtypes array add up in its own few bits."""
    return dtype if in_numpy(dtype) else widened(dtype)


def _is_torch(value: object) -> bool:
    # Whoever holds a torch tensor has imported torch, and nobody else should wait for that.
    return bool(torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor)  # type: ignore[union-attr]


def _from_torch(value: "torch.Tensor", name: str) -> Stored:
    import torch

    if value.device.type != "cpu":
        raise UnsupportedError(f"tensor {quote(name)} is on the device {value.device}: call .cpu() first")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise UnsupportedError(f"tensor {quote(name)} is sparse, nested or quantised: make it dense first")
    dtype = DTYPES.get(str(value.dtype).removeprefix("torch."))
    if dtype is None or dtype.block > 1:
        raise UnsupportedError(f"tensor {quote(name)} has the dtype {value.dtype}, which ckptio cannot hold")
    dense = value.detach().resolve_conj().resolve_neg().contiguous()
    # numpy lacks bfloat16 and float8, so the data crosses as bytes. That takes a stride of 1, which torch
    # does not promise for a contiguous tensor of one element or none.
    flat = dense.as_strided((dense.numel(),), (1,))
    try:
        data = flat.view(torch.uint8).numpy().data
    except RuntimeError as error:
        raise UnsupportedError(f"tensor {quote(name)} has no plain data to read: {error}") from None
    return Stored(dtype, tuple(value.shape), Memory(data, portable=False), 0)


@cache
def _our_dtype(dtype: "np.dtype[Any]") -> DType | None:
    found = DTYPES.get(dtype.name)
    return found if found and found.block == 1 else None


def node_of(value: Any, name: str) -> Stored:
    """A node over an array's memory. It is not copied unless it is strided or big-endian."""
    import numpy as np

    if not isinstance(value, np.ndarray | np.generic):
        if _is_torch(value):
            return _from_torch(value, name)
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{quote(name)} is a {kind}, not a ckptio.Tensor, a numpy array or a torch tensor")
    if (dtype := _our_dtype(value.dtype)) is None:
        raise UnsupportedError(f"array {quote(name)} has the dtype {value.dtype}, which ckptio cannot hold")
    array = np.asarray(value, value.dtype if value.dtype.isnative else value.dtype.newbyteorder(), order="C")
    return Stored(dtype, array.shape, Memory(array.reshape(-1).view(np.uint8).data, portable=False), 0)


def operand(value: Any, beside: Node | None = None) -> Operand | None:
    """A number or an array as an operand, or None for anything else.

    An array is copied, so that changing it later changes no result. It does not widen the floats `beside` it.
    """
    if isinstance(value, Number) and not hasattr(value, "dtype"):
        return value
    import numpy as np

    if isinstance(value, list | tuple | range):
        value = np.asarray(value)
    # Other subclasses, such as a masked array, have rules of their own.
    is_numpy = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    if not (_our_dtype(value.dtype) if is_numpy else _is_torch(value)):
        return None
    if beside is not None and not value.ndim and beside.dtype.kind in ("float", "complex"):
        number: Number = value.item()
        return number
    node = node_of(value, "array")
    assert isinstance(node.blob, Memory)
    node = replace(node, blob=Memory(bytes(node.blob.data), portable=node.nbytes <= _LARGEST_IN_A_PLAN))
    return node if beside is None else no_wider_than(node, beside)
