"""Packing tensors into windows: the buffers that are read as one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import prod

from msgspec import Struct

from ckptio._core.dtypes import unit_shape
from ckptio._core.nodes import Node, Stored, View, byte_range, walk
from ckptio._ops.table import row_step
from ckptio._stream.strides import is_permuted

_MOST_KEPT_GAP = 256


class Part(Struct, frozen=True, gc=False):
    """The row-major units [start, stop) of a tensor, which are bytes [at, end) of a window."""

    name: str
    node: Node
    start: int
    stop: int
    at: int
    end: int


@dataclass
class Window:
    parts: list[Part] = field(default_factory=list)
    joined: bool = False
    """The parts are consecutive pieces of one tensor: read together, handed out one by one."""

    @property
    def nbytes(self) -> int:
        return self.parts[-1].end

    def reads(self) -> list[Part]:
        """The parts to read, as a single one where that gives the same bytes."""
        first, last = self.parts[0], self.parts[-1]
        if self.joined:
            return [Part(first.name, first.node, first.start, last.stop, 0, last.end)]
        if len(self.parts) > 1 and isinstance(first.node, Stored) and self._mirrors(first.node):
            whole = byte_range(first.node.blob, first.node.offset, last.end)
            return [Part(first.name, whole, 0, last.end, 0, last.end)]
        return self.parts

    def _mirrors(self, first: Stored) -> bool:
        """Whether the tensors lie in the file as they will in the window, so that one range has them all."""
        blob, offset = first.blob, first.offset
        return all(
            type(node := part.node) is Stored
            and node.offset - part.at == offset
            and node.blob is blob
            and node.strides is None
            for part in self.parts
        )


def is_transposed(node: Node) -> bool:
    """Whether a few rows of the node lie scattered over all of its storage."""
    views = (each for each in walk([node]) if isinstance(each, Stored | View) and each.count >= node.count)
    return any(each.strides and is_permuted(each.shape, each.strides) for each in views)


def _cuts(node: Node, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of units of about `size` bytes: whole rows where a row fits, else pieces of one row."""
    shape = unit_shape(node.dtype, node.shape)
    total, row, most = prod(shape), prod(shape[1:]), max(1, size // node.dtype.unit_bytes)
    if row <= most:
        together = row * row_step(node)
        step = most // together * together or most // row * row
        yield from ((start, min(start + step, total)) for start in range(0, total, step))
    else:
        step = -(-row // -(-row // most))
        for first in range(0, total, row):
            yield from ((start, min(start + step, first + row)) for start in range(first, first + row, step))


def _pieces(name: str, node: Node, size: int, wide: int) -> Iterator[Window]:
    """The windows for one tensor that is larger than `size`."""
    joined = is_transposed(node)
    window, unit = Window(joined=joined), node.dtype.unit_bytes
    for start, stop in _cuts(node, size):
        nbytes = (stop - start) * unit
        if window.parts and window.nbytes + nbytes > (wide if joined else 0):
            yield window
            window = Window(joined=joined)
        at = window.nbytes if window.parts else 0
        window.parts.append(Part(name, node, start, stop, at, at + nbytes))
    yield window


def pack(
    tensors: Iterable[tuple[str, Node]], size: int, *, align: int = 1, wide: int = 0, whole: bool = False
) -> Iterator[Window]:
    """Pack tensors into windows of about `size` bytes, or `wide` for a transpose. `whole` cuts no tensor."""
    parts: list[Part] = []
    at = 0
    for name, node in tensors:
        dtype = node.dtype
        units = prod(node.shape) // dtype.block
        nbytes = units * dtype.unit_bytes
        if whole and parts and type(node) is Stored and type(first := parts[0].node) is Stored:
            # Keeping a zip's small headers between the tensors lets one range fill the window.
            gap = node.offset - first.offset - at
            at += gap if 0 < gap <= _MOST_KEPT_GAP and not gap % align else 0
        if parts and at + nbytes > size:
            yield Window(parts)
            parts, at = [], 0
        if nbytes > size and not whole:
            yield from _pieces(name, node, size, wide)
        else:
            parts.append(Part(name, node, 0, units, at, at + nbytes))
            at = -(-(at + nbytes) // align) * align
    if parts:
        yield Window(parts)
