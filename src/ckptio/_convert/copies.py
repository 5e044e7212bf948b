"""Choosing which bytes of a shard S3 can copy by itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptio._core.nodes import Stored, byte_range
from ckptio._core.sizes import MIB
from ckptio._formats.base import Entry, Segment
from ckptio._storage.store import LEAST_PART, MOST_PARTS, File, Store

# A smaller copy saves less than the request costs.
_LEAST_COPY = 8 * MIB
_LARGE = 16 * MIB


class Copy(NamedTuple):
    name: str
    source: File
    offset: int
    length: int

    def streamed(self, length: int) -> Entry:
        return Entry(self.name, byte_range(self.source, self.offset, length))


def size_of(segment: Segment | Copy) -> int:
    if isinstance(segment, Entry):
        return segment.node.nbytes
    return segment.length if isinstance(segment, Copy) else len(segment)


def _unchanged_runs(segments: Sequence[Segment], dest: Store) -> Iterator[Segment | Copy]:
    """Small tensors join the neighbours that they also have in the source; large ones start a part."""
    run: Copy | None = None
    for segment in segments:
        node = segment.node if isinstance(segment, Entry) else None
        if (
            isinstance(node, Stored)
            and node.strides is None
            and isinstance(node.blob, File)
            and dest.can_copy(node.blob)
        ):
            assert isinstance(segment, Entry)
            adjacent = run is not None and run.source is node.blob and run.offset + run.length == node.offset
            if run and adjacent and min(run.length, node.nbytes) < _LARGE:
                run = run._replace(length=run.length + node.nbytes)
                continue
            yield from filter(None, [run])
            run = Copy(segment.name, node.blob, node.offset, node.nbytes)
        elif size_of(segment):
            yield from filter(None, [run, segment])
            run = None
    yield from filter(None, [run])


def with_copies(segments: Sequence[Segment], dest: Store) -> Sequence[Segment | Copy]:
    """The same bytes, as copies where that pays."""
    if not dest.copies:
        return segments
    result: list[Segment | Copy] = []
    pending = copies = 0
    for segment in _unchanged_runs(segments, dest):
        if isinstance(segment, Copy):
            # What is streamed before a copy must make a whole part, so it borrows the copy's start.
            borrowed = max(0, LEAST_PART - pending) if pending else 0
            if segment.length - borrowed >= _LEAST_COPY:
                result += [segment.streamed(borrowed)] if borrowed else []
                offset, length = segment.offset + borrowed, segment.length - borrowed
                result.append(segment._replace(offset=offset, length=length))
                pending, copies = 0, copies + 1
                continue
            segment = segment.streamed(segment.length)
        result.append(segment)
        pending += size_of(segment)
    # Each copy may add two parts to those of a streamed upload.
    streamed = sum(size_of(each) // (256 * MIB if isinstance(each, Copy) else _LEAST_COPY) for each in result)
    parts = 2 * copies + streamed
    return result if copies and parts < MOST_PARTS // 2 else segments


def grouped(entries: Sequence[Entry]) -> Sequence[Entry]:
    """Small tensors first, if in their own order they would make over 5% of the shard borrowed.

    It goes by sizes alone, so that the output is the same wherever and however it is written.
    """
    sizes = [entry.node.nbytes for entry in entries]
    borrowed = pending = 0
    for size in sizes:
        if size >= _LARGE:
            borrowed, pending = borrowed + (max(0, LEAST_PART - pending) if pending else 0), 0
        else:
            pending += size
    if borrowed <= max(LEAST_PART, sum(sizes) // 20):
        return entries
    return sorted(entries, key=lambda entry: entry.node.nbytes >= _LARGE)
