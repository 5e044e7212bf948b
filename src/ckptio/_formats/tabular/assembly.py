"""Puts tensors together from rows that come in any order, and proves that none is missing."""

from math import prod

from msgspec import Struct
from msgspec.structs import replace

from ckptio._core.dtypes import DTYPES, DType, Shape
from ckptio._core.errors import FormatError, UnsupportedError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._formats.base import checked_size
from ckptio._formats.tabular.chunking import ChunkRow
from ckptio._formats.tally import Tally
from ckptio._ops import layout


def checked_dtype(name: str, dtype_name: str, shape: Shape, limits: Limits) -> DType:
    dtype = DTYPES.get(dtype_name)
    if dtype is None:
        raise UnsupportedError(
            f"tensor {quote(name)} has the unknown dtype {quote(dtype_name)}: correct it, or upgrade ckptio"
        )
    checked_size(name, dtype, shape, limits)
    if dtype.kind == "quantized" and shape[-1] % dtype.block:
        raise FormatError(f"the rows of tensor {quote(name)} do not fill whole blocks of {dtype}")
    return dtype


class _PartialTensor(Struct, gc=False):
    dtype: DType
    shape: Shape
    pieces: dict[int, Stored]


class Assembly:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tensors: dict[str, _PartialTensor] = {}
        self._text_bytes = Tally(limits, "max_header_bytes", "the size of the names of all rows")

    def row(self, name: str | bytes, dtype: str | bytes, shape: Shape, offset: int, count: int) -> ChunkRow:
        """Check a row's description, and return it as a `ChunkRow`."""
        # A dictionary can repeat a long name at no cost to the file.
        self._text_bytes.add(len(name) + len(dtype))
        try:
            label, dtype_name = (text if isinstance(text, str) else text.decode() for text in (name, dtype))
        except UnicodeDecodeError:
            raise FormatError("a row's name or dtype is not UTF-8: the file is damaged") from None
        self._limits.check("max_rank", len(shape), "the rank of a tensor")
        kind = checked_dtype(label, dtype_name, shape, self._limits)
        if not 0 <= offset <= offset + count <= prod(shape) or offset % kind.block or count % kind.block:
            raise FormatError(
                f"tensor {quote(label)}, of {kind} and shape {shape}, cannot have a row with offset "
                f"{offset:,} and count {count:,}"
            )
        return ChunkRow(label, kind, shape, offset, count, kind.nbytes((count,)))

    def place(self, row: ChunkRow, data: Stored) -> None:
        """Record a flat node as the row's data."""
        tensor = self._tensors.get(row.name)
        if tensor is None:
            tensor = self._tensors[row.name] = _PartialTensor(row.dtype, row.shape, {})
        elif tensor.dtype is not row.dtype or tensor.shape != row.shape:
            raise FormatError(
                f"the rows named {quote(row.name)} disagree: {tensor.dtype} {tensor.shape} and {row.dtype} "
                f"{row.shape}. Give each tensor a name of its own"
            )
        if row.length or 0 in row.shape:
            if row.offset in tensor.pieces:
                raise _repeated(row.name, row.offset)
            tensor.pieces[row.offset] = data

    def finish(self) -> dict[str, Node]:
        return {name: _joined(name, tensor) for name, tensor in self._tensors.items()}


def _repeated(name: str, offset: int) -> FormatError:
    return FormatError(f"two rows of tensor {quote(name)} both cover element {offset:,}: remove the repeats")


def _adjoin(first: Stored, second: Stored) -> bool:
    return first.blob is second.blob and first.offset + first.nbytes == second.offset


def _joined(name: str, tensor: _PartialTensor) -> Node:
    """One tensor from its rows, with neighbouring ranges merged. It refuses gaps and repeats."""
    pieces: list[Stored] = []
    gaps, covered, total = [], 0, prod(tensor.shape)
    for offset, piece in sorted(tensor.pieces.items()):
        if offset < covered:
            raise _repeated(name, offset)
        if offset > covered:
            gaps.append((covered, offset))
        covered = offset + piece.shape[0]
        if pieces and _adjoin(pieces[-1], piece):
            pieces[-1] = replace(pieces[-1], shape=(pieces[-1].count + piece.count,))
        else:
            pieces.append(piece)
    if covered < total:
        gaps.append((covered, total))
    if gaps:
        shown = ", ".join(f"[{start:,}, {stop:,})" for start, stop in gaps[:5])
        raise FormatError(
            f"tensor {quote(name)} is missing the chunks for elements {shown}{', …' if gaps[5:] else ''} of "
            f"its {total:,}. Keep all of a tensor's rows in one file: filter and partition by name"
        )
    if len(pieces) == 1:
        return replace(pieces[0], shape=tensor.shape)
    return layout.reshape(layout.concat(pieces, 0), tensor.shape)
