"""Export to torch: views on the CPU, and a ring of pinned buffers on the way to a GPU."""

from collections.abc import Mapping
from contextlib import closing
from functools import cache
from typing import Any, Protocol

import numpy as np

from ckptio._core.dtypes import DType, in_numpy, numpy_dtype, unit_dtype, unit_shape
from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.nodes import Node
from ckptio._stream import tuning
from ckptio._stream.budget import pinned_ring
from ckptio._stream.buffers import allocate
from ckptio._stream.loading import load, read_into
from ckptio._stream.pipeline import fill
from ckptio._stream.windows import Window, pack


class DeviceLink(Protocol):
    """Asynchronous copies to a device. Its tensors are flat bytes."""

    def pinned(self, nbytes: int) -> Any: ...

    def empty(self, nbytes: int) -> Any: ...

    def send(self, copies: list[tuple[Any, Any]]) -> Any:
        """Start each (target, source) copy, and return an event with a `synchronize` method."""


class CudaLink:
    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device
        self._stream = torch.cuda.Stream(device)
        self._has_new_targets = False

    def pinned(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def empty(self, nbytes: int) -> Any:
        self._has_new_targets = True
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device=self._device)

    def send(self, copies: list[tuple[Any, Any]]) -> Any:
        if self._has_new_targets:
            # Work queued on the caller's stream may still use their memory. In deterministic mode,
            # torch.empty itself queues a fill there, which would overwrite what we copy.
            self._stream.wait_stream(self._torch.cuda.current_stream(self._device))
            self._has_new_targets = False
        with self._torch.cuda.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()


def through_ring(tensors: Mapping[str, Node], link: DeviceLink, memory: int) -> dict[str, Any]:
    """Copy each tensor's bytes to the device through pinned slots, each reused once its copies have ended."""
    tuned = tuning.for_nodes(list(tensors.values()))
    size, count = pinned_ring(memory, sum(node.nbytes for node in tensors.values()), tuned)
    slots: list[Any] = []
    events: list[Any] = [None] * count
    taken = 0

    def next_slot(window: Window) -> memoryview:
        nonlocal taken
        index, taken = taken % count, taken + 1
        if index == len(slots):
            slots.append(link.pinned(size))
        else:
            events[index].synchronize()
        return memoryview(slots[index].numpy())[: window.nbytes]

    results = {name: link.empty(node.nbytes) for name, node in tensors.items()}
    # One slot is left to the copy in flight, so that reading does not wait for it.
    filled = fill(pack(tensors.items(), size, align=64), tuned.threads, depth=count - 1, place=next_slot)
    try:
        with closing(filled):
            for number, (parts, _) in enumerate(filled):
                slot, copies = slots[number % count], []
                for part in parts:
                    unit = part.node.dtype.unit_bytes
                    target = results[part.name][part.start * unit : part.stop * unit]
                    copies.append((target, slot[part.at : part.end]))
                events[number % count] = link.send(copies)
    finally:
        for event in filter(None, events):
            event.synchronize()
    return results


def _torch_dtype(torch: Any, name: str, dtype: DType) -> Any:
    found = getattr(torch, "float4_e2m1fn_x2" if dtype == "float4_e2m1fn" else dtype, None)
    if found is None:
        raise UnsupportedError(f"tensor {quote(name)} is {dtype}, which torch lacks: use .dequantize() first")
    return found


@cache
def _in_numpy(dtype: DType) -> "tuple[np.dtype[Any] | None, bool]":
    """The type in which to hand torch an array, and whether that is only its bits."""
    return (numpy_dtype(dtype), False) if in_numpy(dtype) else (unit_dtype(dtype), True)


def _viewed(torch: Any, node: Node, dtype: Any, memory: Any, at: int = 0) -> Any:
    """A tensor by way of numpy, which is quickest. It has its own storage, so it can be saved alone."""
    element, is_bits = _in_numpy(node.dtype)
    if is_bits:
        return torch.from_numpy(np.ndarray(unit_shape(node.dtype, node.shape), element, memory, at)).view(
            dtype
        )
    return torch.from_numpy(np.ndarray(node.shape, element, memory, at))


def _on_cpu(torch: Any, tensors: Mapping[str, Node], dtypes: Mapping[DType, Any]) -> dict[str, Any]:
    results = {}
    with closing(load(tensors)) as filled:
        for parts, buffer in filled:
            memory = np.frombuffer(buffer, np.uint8)
            for part in parts:
                results[part.name] = _viewed(torch, part.node, dtypes[part.node.dtype], memory, part.at)
    return results


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UnsupportedError("to_torch needs PyTorch: run pip install torch") from None
    return torch


def read_tensor(name: str, node: Node, device: Any, memory: int) -> Any:
    torch = _torch()
    if (device != "cpu" and torch.device(device).type != "cpu") or 0 in node.shape:
        return to_torch({name: node}, device, memory)[name]
    dtype = _torch_dtype(torch, name, node.dtype)
    read_into(name, node, buffer := allocate(node.nbytes))
    return _viewed(torch, node, dtype, buffer)


def to_torch(tensors: Mapping[str, Node], device: Any, memory: int) -> dict[str, Any]:
    torch = _torch()
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("torch finds no CUDA device on this machine")
    examples = {node.dtype: name for name, node in tensors.items()}
    dtypes = {dtype: _torch_dtype(torch, name, dtype) for dtype, name in examples.items()}

    def typed(data: Any, node: Node) -> Any:
        return data.view(dtypes[node.dtype]).view(unit_shape(node.dtype, node.shape))

    empty = {
        name: torch.empty(unit_shape(node.dtype, node.shape), dtype=dtypes[node.dtype], device=device)
        for name, node in tensors.items()
        if 0 in node.shape
    }
    tensors = {name: node for name, node in tensors.items() if name not in empty} if empty else tensors
    if device.type == "cuda":
        arrived = through_ring(tensors, CudaLink(torch, device), memory)
        return empty | {name: typed(data, tensors[name]) for name, data in arrived.items()}
    loaded = _on_cpu(torch, tensors, dtypes)
    return empty | (loaded if device.type == "cpu" else {name: t.to(device) for name, t in loaded.items()})
