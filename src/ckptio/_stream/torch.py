"""Export to torch: views on the CPU, and a ring of pinned buffers on the way to a GPU."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, Protocol

from ckptio._model.dtypes import unit_shape
from ckptio._model.errors import UnsupportedError, quote
from ckptio._model.nodes import Node
from ckptio._model.sizes import MIB
from ckptio._stream import tuning
from ckptio._stream.pipeline import fill, load
from ckptio._stream.windows import pack

_SLOT_BYTES = 16 * MIB


class Link(Protocol):
    """Asynchronous copies to a device. Its tensors are flat bytes."""

    def pinned(self, nbytes: int) -> Any: ...

    def empty(self, nbytes: int) -> Any: ...

    def send(self, copies: list[tuple[Any, Any]]) -> Any:
        """Start each (target, source) copy, and return an event with a `synchronize` method."""


class CudaLink:
    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device = torch, device
        self._stream = torch.cuda.Stream(device)
        # Memory that we are about to get may still be in use by work queued on the caller's stream.
        self._stream.wait_stream(torch.cuda.current_stream(device))

    def pinned(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=True)

    def empty(self, nbytes: int) -> Any:
        return self._torch.empty(nbytes, dtype=self._torch.uint8, device=self._device)

    def send(self, copies: list[tuple[Any, Any]]) -> Any:
        with self._torch.cuda.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()


def through_ring(tensors: Mapping[str, Node], link: Link, memory: int) -> dict[str, Any]:
    """Each tensor's bytes on the device. A slot is read into again only after its copies have ended."""
    tuned = tuning.for_nodes(list(tensors.values()))
    size = max(1024, min(_SLOT_BYTES, memory // 4, sum(node.nbytes for node in tensors.values())))
    count = max(3, min(memory * 3 // 4, tuned.ahead + 2 * size) // size)
    slots: list[Any] = []
    events: list[Any] = [None] * count
    taken = 0

    def next_slot(nbytes: int) -> memoryview:
        nonlocal taken
        index, taken = taken % count, taken + 1
        if index == len(slots):
            slots.append(link.pinned(size))
        else:
            events[index].synchronize()
        return memoryview(slots[index].numpy())[:nbytes]

    results = {name: link.empty(node.nbytes) for name, node in tensors.items()}
    # One slot is left to the copy in flight, so that reading does not wait for it.
    filled = fill(pack(tensors.items(), size, align=64), tuned.threads, depth=count - 1, allocator=next_slot)
    try:
        with closing(filled):
            for number, (parts, _) in enumerate(filled):
                slot, copies = slots[number % count], []
                for part in parts:
                    unit = part.node.dtype.unit_bytes
                    copies.append(
                        (results[part.name][part.start * unit : part.stop * unit], slot[part.at : part.end])
                    )
                events[number % count] = link.send(copies)
    finally:
        for event in filter(None, events):
            event.synchronize()
    return results


def _torch_dtype(torch: Any, name: str, node: Node) -> Any:
    dtype = getattr(torch, "float4_e2m1fn_x2" if node.dtype == "float4_e2m1fn" else node.dtype, None)
    if dtype is None:
        raise UnsupportedError(
            f"tensor {quote(name)} is {node.dtype}, which torch lacks: use .dequantize() first"
        )
    return dtype


def to_torch(tensors: Mapping[str, Node], device: Any, memory: int) -> dict[str, Any]:
    try:
        import torch
    except ImportError:
        raise UnsupportedError("to_torch needs PyTorch: run pip install torch") from None
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UnsupportedError("torch finds no CUDA device on this machine")
    dtypes = {name: _torch_dtype(torch, name, node) for name, node in tensors.items()}
    shapes = {name: unit_shape(node.dtype, node.shape) for name, node in tensors.items()}
    results = {n: torch.empty(shapes[n], dtype=dtypes[n], device=device) for n in tensors if 0 in shapes[n]}
    tensors = {name: node for name, node in tensors.items() if name not in results}
    if device.type == "cuda":
        for name, data in through_ring(tensors, CudaLink(torch, device), memory).items():
            results[name] = data.view(dtypes[name]).view(shapes[name])
        return results
    with closing(load(tensors)) as filled:
        for parts, buffer in filled:
            for part in parts:
                # A storage for each tensor, or saving one would save its neighbours.
                flat = torch.frombuffer(buffer, dtype=dtypes[part.name], count=part.stop, offset=part.at)
                results[part.name] = flat.view(shapes[part.name]).to(device)
    return results
