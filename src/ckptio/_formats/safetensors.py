"""safetensors: a length, a JSON header, then the data with no gaps."""

import json
import re
from collections.abc import Sequence

import msgspec

from ckptio._core.blobs import Source
from ckptio._core.dtypes import DTYPES, DType, Shape
from ckptio._core.errors import FormatError, PlanError, UnsupportedError, quote
from ckptio._core.json import check_items, parse_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._formats.base import (
    Contents,
    Entry,
    Format,
    HeaderTooLarge,
    LayoutWriter,
    Metadata,
    Segment,
    Shard,
    checked_size,
    cut_short,
    header_of,
    unwritable_dtype,
)

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float6_e2m3fn": "F6_E2M3",
    "float6_e3m2fn": "F6_E3M2",
    "float4_e2m1fn": "F4",
}
_DTYPES = {code: DTYPES[name] for name, code in _CODES.items()}
_METADATA = "__metadata__"
# The reference library reads no longer header.
_LONGEST_HEADER = 100_000_000
_LONGEST_VALUE = 8_000_000


class _TensorRecord(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_record = msgspec.json.Decoder(_TensorRecord).decode


def _parse(header: bytes, limits: Limits) -> tuple[list[tuple[str, _TensorRecord]], Metadata]:
    check_items(header, limits)
    name, records = None, []
    try:
        fields = _split(header)
        text = bytes(fields.pop(_METADATA, b"null"))
        limits.check("max_file_tensors", len(fields), "the number of tensors")
        for name, raw in fields.items():
            records.append((name, _record(raw)))
    except (ValueError, RecursionError) as error:
        subject = "the header" if name is None else f"the header's entry for {quote(name)}"
        raise FormatError(f"{subject} is damaged ({error})") from None
    return records, Metadata({} if text == b"null" else parse_object(text, limits), "safetensors")


def _describe(name: str, record: _TensorRecord, limits: Limits) -> tuple[DType, Shape, int]:
    dtype = _DTYPES.get(record.dtype)
    if dtype is None:
        raise UnsupportedError(f"tensor {quote(name)} has the unknown dtype {quote(record.dtype)}")
    return dtype, record.shape, checked_size(name, dtype, record.shape, limits)


def _place(
    records: list[tuple[str, _TensorRecord]], source: Source, start: int, limits: Limits
) -> tuple[dict[str, Node], int]:
    """The tensors in data order, and where the last one ends."""
    tensors: dict[str, Node] = {}
    # A model repeats a few shapes, so each is checked once. A longer name may be over the limit.
    checked: dict[tuple[str, Shape], tuple[DType, Shape, int]] = {}
    end, short_name = 0, limits.max_name_bytes // 4
    records.sort(key=lambda named: named[1].data_offsets)
    for name, record in records:
        begin, stop = record.data_offsets
        known = checked.get((record.dtype, record.shape))
        if known is None or len(name) > short_name:
            known = checked[record.dtype, record.shape] = _describe(name, record, limits)
        dtype, shape, size = known
        if stop - begin != size:
            raise FormatError(
                f"tensor {quote(name)} needs {size:,} bytes, but its offsets span {stop - begin:,}"
            )
        if begin != end:
            fault = "overlaps another" if begin < end else "follows a gap, perhaps left by a repeated name"
            raise FormatError(f"the data of tensor {quote(name)} {fault}")
        tensors[name] = Stored(dtype, shape, source, start + begin)
        end = stop
    return tensors, start + end


class Safetensors(Format):
    name = "safetensors"
    extensions = (".safetensors",)
    precedence = 0
    usual_names = ("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors")

    def sniff(self, source: Source) -> bool:
        return re.match(rb"....\0\0\0\0\s*\{", source.head(), re.DOTALL) is not None

    def read(self, source: Source, limits: Limits) -> Contents:
        length = int.from_bytes(source.head()[:8], "little")
        limits.check("max_header_bytes", length, "the size of the header")
        if 8 + length > source.size:
            raise cut_short(8 + length, source.size)
        header = source.read(8, length)
        records, metadata = _parse(header, limits)
        tensors, end = _place(records, source, 8 + length, limits)
        if end > source.size:
            raise cut_short(end, source.size)
        if end < source.size:
            raise FormatError(
                f"{source.size - end:,} bytes follow the last tensor: "
                "the file is damaged, or its header repeats a name"
            )
        return Contents(tensors, metadata)


def _alignment(dtype: DType) -> int:
    return dtype.unit_bytes if dtype.block == 1 else 1


def _aligned(entries: Sequence[Entry]) -> Sequence[Entry]:
    """The given order, except that tensors which would misalign a later one move to the end."""
    offset = 0
    for entry in entries:
        if offset % _alignment(entry.node.dtype):
            break
        offset += entry.node.nbytes
    else:
        return entries
    widest = max(_alignment(entry.node.dtype) for entry in entries)
    return sorted(entries, key=lambda e: -_alignment(e.node.dtype) if e.node.nbytes % widest else -widest)


class SafetensorsWriter(LayoutWriter):
    extension = ".safetensors"
    may_regroup = True

    def check(self, entry: Entry) -> None:
        if entry.node.dtype not in _CODES:
            raise unwritable_dtype(entry, "safetensors")
        if entry.name == _METADATA:
            raise PlanError(f"safetensors reserves the name {_METADATA!r}: change it with --rename")

    def carry(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        values = dict(metadata.values)
        if metadata.format == "mila":
            values["mila_config"] = metadata.values  # where Mila itself looks in a safetensors file
        texts = {
            key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in values.items()
        }
        dropped = [key for key, text in texts.items() if len(text) > _LONGEST_VALUE]
        # transformers refuses a file whose "format" it does not know.
        if texts.setdefault("format", "pt") not in ("pt", "tf", "flax", "mlx"):
            dropped.append("format")
        kept = {key: text for key, text in texts.items() if key not in dropped}
        return Metadata({"format": "pt"} | kept, "safetensors"), dropped

    def check_header(self, shard: Shard, limits: Limits) -> None:
        header = header_of(self, shard)[8:]
        limits.check("max_header_bytes", len(header), "the size of the header")
        check_items(header, limits)
        parse_object(msgspec.json.encode(shard.metadata.values), limits)

    def layout(self, shard: Shard) -> list[Segment]:
        entries = _aligned(shard.entries)
        fields: dict[str, object] = {_METADATA: shard.metadata.values}
        offset = 0
        for entry in entries:
            node, start = entry.node, offset
            offset += node.nbytes
            fields[entry.name] = _TensorRecord(_CODES[node.dtype], node.shape, (start, offset))
        header = msgspec.json.encode(fields)
        header += b" " * (-len(header) % 8)
        if len(header) > _LONGEST_HEADER:
            raise HeaderTooLarge(
                f"the header would take {len(header):,} bytes, and safetensors allows {_LONGEST_HEADER:,}. "
                "Shorten the names with --rename"
            )
        return [len(header).to_bytes(8, "little") + header, *entries]


FORMAT = Safetensors()
FORMAT.writer = SafetensorsWriter()
