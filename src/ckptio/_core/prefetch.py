"""Ranges of a file that are fetched ahead of the many small reads that will fall in them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import itemgetter

from ckptio._core.blobs import Source

_offset = itemgetter(0)


class Prefetched:
    def __init__(self, source: Source) -> None:
        self.source = source
        # Each piece is an offset and the bytes there. They are sorted, and never overlap.
        self._pieces = [(0, source.head())]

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
