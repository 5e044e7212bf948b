"""Fetching ahead of the many small reads of a header: known ranges, or on from the last read."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

from ckptio._core.blobs import Source
from ckptio._core.sizes import KIB, MIB

_offset = itemgetter(0)
_LEAST_WINDOW, _LARGEST_WINDOW = 32 * KIB, 4 * MIB


class Prefetched:
    def __init__(self, source: Source) -> None:
        self.source = source
        # Each piece is an offset and the bytes there. They are sorted, and never overlap.
        self._pieces = [(0, source.head())]
        self.window_start, self.window = self._pieces[0]
        """The bytes that were last fetched for reading on. Each new window replaces the one before."""

    def slide(self, start: int, stop: int) -> None:
        """Make the window this range. What the old one has of it is not fetched again."""
        held = self.window[start - self.window_start : stop - self.window_start] * (
            start >= self.window_start
        )
        self.window_start, self.window = start, held + self.read(start + len(held), stop - start - len(held))

    def read_on(self, offset: int, length: int) -> bytes:
        """These bytes, or as many as the file has, in few requests for a caller that moves forward."""
        at = offset - self.window_start
        if at < 0 or at + length > len(self.window):
            if offset >= self.source.size:
                return b""
            # Windows grow along a run of small reads, and start small again after a jump over data.
            is_near = 0 <= at <= len(self.window) + _LEAST_WINDOW
            ahead = min(2 * len(self.window), _LARGEST_WINDOW) if is_near else _LEAST_WINDOW
            self.slide(offset, min(offset + max(length, ahead), self.source.size))
            at = 0
        return self.window[at : at + length]

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Hold each (offset, length), fetching together all that is not yet held."""
        gaps, covered = [], 0
        for offset, length in sorted(ranges):
            parts = self._parts(max(offset, covered), offset + length)
            gaps += [(start, stop - start) for start, stop, data in parts if data is None]
            covered = max(covered, offset + length)
        self._pieces += zip(map(_offset, gaps), self.source.read_many(gaps))
        self._pieces.sort(key=_offset)

    def tail(self, most: int) -> bytes:
        """The last `most` bytes of the file, or all of a smaller one. They stay held."""
        length = min(most, self.source.size)
        self.fetch([(self.source.size - length, length)])
        return self.read(self.source.size - length, length)

    def read(self, offset: int, length: int) -> bytes:
        """Exactly these bytes. Those that are not held are fetched, and are not kept."""
        return b"".join(
            self.source.read(start, stop - start) if data is None else data
            for start, stop, data in self._parts(offset, offset + length)
        )

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, int, memoryview | None]]:
        """The range cut at the edges of the pieces, with the bytes of each part that is held."""
        while start < stop:
            following = bisect_right(self._pieces, start, key=_offset)
            first, data = self._pieces[following - 1]
            if first <= start < first + len(data):
                end = min(stop, first + len(data))
                yield start, end, memoryview(data)[start - first : end - first]
            else:
                end = min(stop, self._pieces[following][0]) if following < len(self._pieces) else stop
                yield start, end, None
            start = end
