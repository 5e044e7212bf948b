"""Lists one GGUF file."""

from typing import Any, NamedTuple

from ckptio._core.blobs import Source
from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import round_up
from ckptio._formats.base import Contents, Metadata, checked_size, cut_short
from ckptio._formats.gguf import spec
from ckptio._formats.gguf.header import GgufHeader
from ckptio._ops import layout


class _Listed(NamedTuple):
    name: str
    shape: Shape
    type_id: int
    offset: int


def read_file(source: Source, limits: Limits) -> Contents:
    header = GgufHeader(source, limits)
    tensor_count, key_count = header.unpack("QQ")
    limits.check("max_file_tensors", tensor_count, "the number of tensors")
    contents = Contents({}, _metadata(header, key_count))
    alignment = contents.metadata.values.get(spec.ALIGNMENT_KEY, spec.DEFAULT_ALIGNMENT)
    if not spec.is_alignment(alignment):
        raise FormatError(f"{spec.ALIGNMENT_KEY} is not a power of two, so the data cannot be found")
    listed = [_tensor(header, limits) for _ in range(tensor_count)]
    limits.check("max_gguf_header_bytes", header.position, "the size of the header")
    data_start = round_up(header.position, alignment)

    end, last = 0, ""
    for name, shape, type_id, offset in sorted(listed, key=lambda tensor: tensor.offset):
        if name in contents.tensors or name in contents.skipped:
            raise FormatError(f"two tensors are named {quote(name)}")
        if offset % alignment:
            raise FormatError(f"the offset of tensor {quote(name)} is not a multiple of {alignment}")
        dtype = spec.TENSOR_TYPES.get(type_id)
        if dtype is None:
            contents.skipped[name] = f"its ggml type, {type_id}, is retired, new or from a fork"
            continue
        size = checked_size(name, dtype, shape, limits)
        if shape and shape[-1] % dtype.block:
            raise FormatError(f"the rows of tensor {quote(name)} do not fill whole blocks of {dtype}")
        if size:
            if data_start + offset < end:
                raise FormatError(f"tensors {quote(last)} and {quote(name)} overlap")
            end, last = data_start + offset + size, name
        # An empty tensor may point past the end of a file that stops before its padding.
        node: Node = Stored(dtype, shape, source, data_start + offset if size else 0)
        if header.big_endian and size and dtype.unit_bytes > 1:
            if not _swappable(dtype):
                contents.skipped[name] = f"ckptio cannot read {dtype} blocks in a big-endian file"
                continue
            node = layout.mapped(node, "byteswap")
        contents.tensors[name] = node
    if end > source.size:
        raise cut_short(end, source.size)
    return contents


def _metadata(header: GgufHeader, count: int) -> Metadata:
    values: dict[str, Any] = {}
    types = {}
    header.count_containers(count)
    for _ in range(count):
        key = header.name("a metadata key")
        if key in values:
            raise FormatError(f"the metadata has two keys named {quote(key)}")
        values[key], tags = header.value()
        types[key] = spec.TAG_SEPARATOR.join(tags)
    return Metadata(values, "gguf", types)


def _tensor(header: GgufHeader, limits: Limits) -> _Listed:
    name = header.name("a tensor's name")
    (rank,) = header.unpack("I")
    if rank > limits.max_rank:
        limits.check("max_rank", rank, f"the rank of {quote(name)}")
    *extents, type_id, offset = header.unpack(f"{rank}QIQ")
    return _Listed(name, tuple(reversed(extents)), type_id, offset)


def _swappable(dtype: DType) -> bool:
    from ckptio._ops.blocks import SWAPPABLE

    return dtype.block == 1 or dtype in SWAPPABLE
