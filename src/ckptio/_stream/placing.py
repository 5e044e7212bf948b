"""Reading tensors into torch tensors that already exist, with no second copy of them."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import torch
from msgspec.structs import replace

from ckptio._core.blobs import Memory
from ckptio._core.nodes import Node, Stored, leaves
from ckptio._core.progress import Meter
from ckptio._core.sizes import MIB
from ckptio._ops import layout
from ckptio._stream.buffers import address_of, writable_bytes
from ckptio._stream.loading import read_all_into
from ckptio._stream.pipeline import stream
from ckptio._stream.spoiled import Effects, Spoiled

_MEMORY, _WINDOW_BYTES = 512 * MIB, 16 * MIB


def _apart(nodes: Mapping[str, Node], targets: Mapping[str, Any]) -> Mapping[str, Node]:
    """The nodes, with a copy of any memory that is also a target, as when a module loads its own tensors."""
    blobs = {
        leaf.blob
        for node in nodes.values()
        for leaf in leaves(node)
        if isinstance(leaf, Stored) and isinstance(leaf.blob, Memory)
    }
    storages = (target.untyped_storage() for target in targets.values() if blobs and target.is_cpu)
    spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    copies: dict[object, Memory] = {}
    for blob in blobs:
        start = address_of(blob.data) if blob.size and not blob.data.readonly else 0
        if start and any(low < start + blob.size and start < high for low, high in spans):
            copies[blob] = Memory(bytes(blob.data), portable=False)

    def copied(node: Node) -> Node | None:
        return replace(node, blob=copies[node.blob]) if type(node) is Stored and node.blob in copies else None

    return {name: layout.substitute(node, copied) for name, node in nodes.items()} if copies else nodes


def _through_windows(
    nodes: Mapping[str, Node], targets: Mapping[str, Any], meter: Meter, effects: Effects
) -> None:
    """Copy through a stream's windows, into targets on another device or with strides of their own."""
    filled = stream(nodes, _MEMORY, _WINDOW_BYTES, align=64, effects=effects)
    with closing(filled), torch.inference_mode():
        for parts, buffer in filled:
            for part in parts:
                target = torch.atleast_1d(targets[part.name].detach())
                values = torch.frombuffer(buffer[part.at : part.end], dtype=torch.uint8).view(target.dtype)
                for box, block in layout.in_boxes(values, tuple(target.shape), part.start):
                    target[tuple(slice(each.start, each.stop) for each in box)].copy_(block)
                meter.add(part.end - part.at)


def place(nodes: Mapping[str, Node], targets: Mapping[str, Any], meter: Meter) -> Spoiled:
    """Read each node into its target, of the same dtype and shape."""
    nodes = _apart({name: node for name, node in nodes.items() if node.count}, targets)
    direct = {
        name: writable_bytes(target)
        for name in nodes
        if (target := targets[name]).is_cpu and target.is_contiguous()
    }
    # Autograd must notice that values which it saved have changed, as it does after `copy_`.
    for name in direct:
        if not targets[name].is_inference():
            torch.autograd.graph.increment_version(targets[name])
    effects = read_all_into({name: nodes[name] for name in direct}, direct, meter.add)
    _through_windows({n: node for n, node in nodes.items() if n not in direct}, targets, meter, effects)
    return effects.spoiled()
