"""Memory for tensors."""

import ctypes
from typing import Any

import numpy as np

from ckptio._core.errors import ArgumentError, LimitError
from ckptio._core.sizes import format_size

_UNUSABLE = "read_into needs a writable, C-contiguous buffer in the CPU's memory"


def allocate(nbytes: int) -> memoryview:
    """Allocate a buffer from Arrow's pool, which aligns to 64 bytes and gets huge pages."""
    import pyarrow as pa

    try:
        return memoryview(pa.allocate_buffer(nbytes)).cast("B")
    except (MemoryError, OverflowError, pa.ArrowException):
        raise LimitError(
            f"there is not {format_size(nbytes)} of memory for this: slice the tensor, or use chunks()"
        ) from None


def scratch(nbytes: int) -> memoryview:
    """Allocate a buffer that no caller keeps. It is numpy's, which spares a conversion pyarrow's import."""
    return np.empty(nbytes, np.uint8).data


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def writable_bytes(buffer: Any) -> memoryview:
    """The caller's memory as flat bytes. Torch tensors and bfloat16 arrays lack the buffer protocol."""
    if hasattr(buffer, "data_ptr"):
        import torch

        if not buffer.is_contiguous() or not buffer.is_cpu:
            raise ArgumentError(_UNUSABLE)
        buffer = buffer.detach().as_strided((buffer.numel(),), (1,)).view(torch.uint8).numpy()
    if isinstance(buffer, np.ndarray):
        if not buffer.flags.c_contiguous:
            raise ArgumentError(_UNUSABLE)
        buffer = np.asarray(buffer).reshape(-1).view(np.uint8)
    view = memoryview(buffer)
    if view.readonly or not view.c_contiguous:
        raise ArgumentError(_UNUSABLE)
    return view.cast("B")
