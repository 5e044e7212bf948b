"""Reading the short headers between a file's long values, in few dependent rounds of requests.

Each header says where the next one is, so they would take a round trip each. But a model's layers repeat,
and once a jump has been seen before, the jumps that followed it then are a good guess. A wrong guess costs
a small request, and its bytes are never used as anything but what they are.
"""

from itertools import cycle, islice

from ckptio._core.blobs import Source
from ckptio._core.prefetch import Prefetched
from ckptio._core.sizes import KIB

_JUMP, _WINDOW, _LONGEST_GUESS = 32 * KIB, 16 * KIB, 64 * KIB
# Names differ in length from layer to layer, so places drift.
_SLACK = 512
_LONGEST_PERIOD, _LONGEST_MATCH = 256, 16
_FIRST_GUESSES, _GROWTH, _MOST_GUESSES = 4, 4, 256


class Skimmer(Prefetched):
    """For a caller that reads on through a file, and jumps over its long values."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._steps: list[tuple[int, int]] = []
        """For each jump, how far the caller had read since the one before, and how far it then jumped."""
        self._landed = self._reached = self._hits = 0

    def read_on(self, offset: int, length: int) -> bytes:
        if offset - self._reached > _JUMP and offset < self.source.size:
            self._land(offset)
        self._reached = offset + length
        return super().read_on(offset, length)

    def _land(self, offset: int) -> None:
        self._steps.append((self._reached - self._landed, offset - self._reached))
        self._landed = offset
        if self._held(offset):
            self._hits += 1
        else:
            self.fetch(self._guesses(offset))
            self._hits = 0
        self.slide(offset, offset + self._held(offset))

    def _held(self, offset: int) -> int:
        """How many bytes from here on are at hand in one piece."""
        _, _, data = next(self._parts(offset, min(offset + _LONGEST_GUESS, self.source.size)))
        return len(data or b"")

    def _period(self) -> int:
        """How many jumps ago the latest ones were most alike; 0 if the last is new."""
        jumps = [jump for _, jump in reversed(self._steps[-_LONGEST_PERIOD:])]

        def likeness(period: int) -> int:
            pairs = zip(jumps[:_LONGEST_MATCH], jumps[period:])
            return next((n for n, (now, then) in enumerate([*pairs, (0, 1)]) if now != then))

        return max((n for n in range(1, len(jumps)) if jumps[n] == jumps[0]), key=likeness, default=0)

    def _guesses(self, offset: int) -> list[tuple[int, int]]:
        """The range to read here, and those where the next jumps may land."""
        period = self._period() if self.source.remote else 0
        count = min(_FIRST_GUESSES + _GROWTH * self._hits, _MOST_GUESSES)
        ranges = [(offset, offset + _WINDOW)]
        for length, jump in islice(cycle(self._steps[-period:]), count) if period else ():
            ranges.append((offset - _SLACK, offset + min(length + _SLACK, _LONGEST_GUESS)))
            offset += length + jump
        size = self.source.size
        return [(start, min(stop, size) - start) for start, stop in ranges if start < size]
