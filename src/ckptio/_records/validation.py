"""Checking that a plan read from JSON is one that a planner could have made."""

from ckptio._core.blobs import Encoded, Memory, Source
from ckptio._core.dtypes import UINT8, unit_shape
from ckptio._core.errors import FormatError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Map, Node, Sparse, Stored, Tiled, View, children, walk
from ckptio._formats.base import checked_size
from ckptio._formats.registry import writer_for
from ckptio._ops.layout import strides_of
from ckptio._ops.table import operation
from ckptio._ops.tiling import assemble
from ckptio._records.spec import Spec


def _stays_within(node: Stored | View, step: int, size: int) -> bool:
    """`step` is the size of a unit, in the measure of the node's offset and of `size`."""
    shape, strides = unit_shape(node.dtype, node.shape), strides_of(node)
    if len(strides) != len(shape) or not node.count:
        return len(strides) == len(shape)
    reaches = [(extent - 1) * stride * step for extent, stride in zip(shape, strides)]
    low, high = sum(min(0, each) for each in reaches), sum(max(0, each) for each in reaches)
    return node.offset + low >= 0 and node.offset + high + step <= size


def _is_sound(name: str, node: Node) -> bool:
    """Whether every byte of the node comes from a byte of its inputs."""
    match node:
        case Stored(blob=Source() | Memory() | Encoded() as blob):
            return _stays_within(node, node.dtype.unit_bytes, blob.size)
        case View():
            units = node.node.count // node.dtype.block
            return node.node.dtype is node.dtype and _stays_within(node, 1, units)
        case Tiled():
            assemble(name, node.dtype, node.shape, node.tiles)
            return all(start >= 0 for tile in node.tiles for start in tile.origin)
        case Map():
            return operation(node.op).accepts(node)
        case Sparse():
            return len(node.parts) == (2 if node.layout == "coo" else 3)
    return False


def _check_node(name: str, root: Node, limits: Limits) -> None:
    for node in walk([root]) if children(root) else [root]:
        checked_size(name, node.dtype, node.shape, limits)
        if not _is_sound(name, node):
            raise FormatError(f"the layout of {quote(name)} does not fit its source")


def check_spec(spec: Spec, limits: Limits) -> None:
    if not spec.tasks:
        raise FormatError("it has no tasks")
    counts = [family.count for family in spec.families] or [1]
    if min(counts) < 1 or sum(counts) != len(spec.tasks):
        raise FormatError("it does not have one task for each shard")
    shards = [file for family in spec.families for file in family.files]
    if (shards and shards != [task.file for task in spec.tasks]) or len(set(spec.files)) < len(spec.files):
        raise FormatError("its tasks are not the shards that it lists, each once")
    for task in spec.tasks:
        writer = writer_for(task.format)
        if not task.entries or len(set(task.names)) < len(task.entries):
            raise FormatError(f"{quote(task.file)} has no tensors, or has one twice")
        for entry in task.entries:
            _check_node(entry.name, entry.node, limits)
            writer.check(entry)
    runs = [(extra.file, extra.content) for extra in spec.extras]
    for name, node in runs + [(crc.label, crc.node) for crcs in spec.crcs.values() for crc in crcs]:
        _check_node(name, node, limits)
        if node.dtype is not UINT8 or len(node.shape) != 1:
            raise FormatError(f"{quote(name)} is not a run of bytes")
