"""Packing tensors into windows: the buffers that are read as one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from math import prod
from operator import attrgetter, itemgetter

from msgspec import Struct

from ckptio._core.blobs import Blob
from ckptio._core.dtypes import unit_shape
from ckptio._core.nodes import Map, Node, Stored, View, byte_range, nodes_in
from ckptio._core.ranges import merged
from ckptio._core.sizes import round_up
from ckptio._ops.layout import is_gather
from ckptio._ops.table import row_step
from ckptio._stream.strides import extent, has_gaps, is_permuted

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
    ends: list[int] = field(default_factory=list)
    """Where each lot of parts ends, if several lots are read together and then handed out one by one."""

    @property
    def nbytes(self) -> int:
        return self.parts[-1].end

    def lots(self) -> Iterator[list[Part]]:
        return (self.parts[start:end] for start, end in pairwise([0, *(self.ends or [len(self.parts)])]))

    def reads(self) -> list[Part]:
        """The parts to read, as fewer where that gives the same bytes."""
        parts = self.parts
        if self.ends:
            ends = (
                (each[0], each[-1]) for _, run in groupby(parts, attrgetter("name")) if (each := list(run))
            )
            parts = [Part(a.name, a.node, a.start, b.stop, a.at, b.end) for a, b in ends]
        first, end = parts[0], parts[-1].end
        if (
            len(parts) > 1
            and isinstance(node := first.node, Stored)
            and not first.start
            and _mirror(parts, node)
        ):
            return [Part(first.name, byte_range(node.blob, node.offset, end), 0, end, 0, end)]
        return parts


def _mirror(parts: list[Part], first: Stored) -> bool:
    """Whether the tensors lie in the file as they will in the window, so that one range has them all."""
    blob, offset = first.blob, first.offset
    return all(
        type(node := part.node) is Stored
        and node.offset - part.at == offset
        and node.blob is blob
        and node.strides is None
        for part in parts
    )


def is_shuffled(node: Node) -> bool:
    """Whether it has rows that a list picks out of order, so that a few of them lie all over the storage."""
    lists = (
        each.args for each in nodes_in(node) if is_gather(each) and prod(each.shape[: each.args[0]]) == 1
    )
    return any(a > b for args in lists for a, b in pairwise(args[1:]))


def is_transposed(node: Node) -> bool:
    """Whether a few rows of the node lie scattered over all of its storage."""
    views = (each for each in nodes_in(node) if isinstance(each, Stored | View) and each.count >= node.count)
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


def pack(
    tensors: Iterable[tuple[str, Node]], size: int, *, align: int = 1, wide: int = 0, whole: bool = False
) -> Iterator[Window]:
    """Pack tensors into windows of about `size` bytes. `whole` cuts no tensor.

    A transpose is cut so that some of its windows just fill `wide` bytes, which makes its passes fewest.
    """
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
            piece = wide // -(-wide // size) if size < wide < nbytes and is_transposed(node) else size
            for start, stop in _cuts(node, piece):
                yield Window([Part(name, node, start, stop, 0, (stop - start) * dtype.unit_bytes)])
        else:
            parts.append(Part(name, node, 0, units, at, at + nbytes))
            at = -(-(at + nbytes) // align) * align
    if parts:
        yield Window(parts)


def _passes(tensors: Mapping[str, Node], size: int) -> dict[str, int]:
    """The tensors whose windows would each take a pass over the same bytes, with the last that shares them.

    Those are large transposes and shuffles, and slices that interleave. A tensor is given by its number.
    """
    found: dict[str, int] = {}
    slices: defaultdict[Blob, list[tuple[int, int, int, str]]] = defaultdict(list)
    for number, (name, node) in enumerate(tensors.items()):
        if type(node) is Stored and node.strides is None:
            continue
        if node.nbytes > size and (is_transposed(node) or is_shuffled(node)):
            found[name] = number
        while type(node) is View or (type(node) is Map and len(node.inputs) == 1):
            node = node.node if isinstance(node, View) else node.inputs[0]
        if type(node) is Stored and has_gaps(node):
            slices[node.blob].append((*extent(node), number, name))
    for extents in slices.values():
        for *_, run in merged(sorted(extents), -1):
            if len(run) > 1:
                found |= dict.fromkeys(map(itemgetter(3), run), max(map(itemgetter(2), run)))
    return found


def together(
    windows: Iterable[Window], tensors: Mapping[str, Node], size: int, wide: float
) -> Iterator[list[Window]]:
    """Group the tensors' windows to be read as one: up to `size` bytes, or `wide` where that saves a pass."""
    lasts = _passes(tensors, size)
    numbers = {name: number for number, name in enumerate(tensors)} if lasts else {}
    group: list[Window] = []
    held, until = 0, -1
    for window in windows:
        is_wide = numbers.get(window.parts[0].name, 0) <= until
        if group and held + window.nbytes > (max(wide, size) if is_wide else size):
            yield group
            group, held, until = [], 0, -1
        group.append(window)
        held += window.nbytes
        until = max(until, *(lasts.get(part.name, -1) for part in window.parts)) if lasts else -1
    if group:
        yield group


def joined(windows: list[Window]) -> Window:
    """One window that hands out these as its lots."""
    if len(windows) == 1:
        return windows[0]
    whole = Window()
    for window in windows:
        at = whole.nbytes if whole.parts else 0
        at = at if window.parts[0].start else round_up(at, 64)
        whole.parts += (Part(p.name, p.node, p.start, p.stop, p.at + at, p.end + at) for p in window.parts)
        whole.ends.append(len(whole.parts))
    return whole
