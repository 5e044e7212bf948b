"""CRCs of ranges of files, put together from whatever reads pass by, in whatever order."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptio._core.blobs import Blob
from ckptio._core.nodes import CrcAlgorithm, Stored

CrcRun = tuple[int, int, int]
"""A start and a stop within a range, and the CRC of the bytes between them."""
# Runs are joined only late, since one that is read again could not be fitted into a longer one.
_MOST_RUNS = 4096


class CrcFunctions(NamedTuple):
    extend: Callable[[memoryview, int], int]
    combine: Callable[[int, int, int], int]


@cache
def functions_of(algorithm: CrcAlgorithm) -> CrcFunctions:
    if algorithm == "crc32":
        return CrcFunctions(crc32, crc32_combine)
    from ckptio._core.crc32c import crc32c, crc32c_combine

    return CrcFunctions(crc32c, crc32c_combine)


class Crcs:
    """Collects the CRCs of what is read of some ranges of bytes, which do not overlap."""

    def __init__(self, ranges: Sequence[tuple[Stored, CrcAlgorithm]]) -> None:
        self._functions = [functions_of(algorithm) for _, algorithm in ranges]
        self._lock = threading.Lock()
        self._runs: list[list[CrcRun]] = [[] for _ in ranges]
        self._room: dict[int, int] = {}
        self.nbytes = [0] * len(ranges)
        """How much of each has passed by, repeats included."""
        self._places: dict[Blob, list[tuple[int, int, int]]] = {}
        for number, (node, _) in enumerate(ranges):
            self._places.setdefault(node.blob, []).append((node.offset + node.shape[0], node.offset, number))
        for places in self._places.values():
            places.sort()

    def see(self, blob: Blob, offset: int, data: memoryview) -> None:
        """Record the CRC of each part of `data`, read at `offset`, that lies in one of the ranges."""
        places, end = self._places.get(blob, ()), offset + len(data)
        for at in range(bisect_right(places, (offset + 1,)), len(places)):
            stop, start, number = places[at]
            if start >= end:
                break
            low, high = max(start, offset), min(stop, end)
            crc = self._functions[number].extend(data[low - offset : high - offset], 0)
            self.add(number, (low - start, high - start, crc))

    def add(self, number: int, run: CrcRun) -> None:
        with self._lock:
            runs = self._runs[number]
            runs.append(run)
            self.nbytes[number] += run[1] - run[0]
            if len(runs) > self._room.get(number, _MOST_RUNS):
                runs[:] = joined(runs, self._functions[number])
                self._room[number] = max(_MOST_RUNS, 2 * len(runs))

    def runs(self, number: int) -> list[CrcRun]:
        runs = self._runs[number]
        return runs if len(runs) < 2 else list(joined(runs, self._functions[number]))


def joined(runs: Iterable[CrcRun], functions: CrcFunctions) -> Iterator[CrcRun]:
    """Sort runs and combine neighbours. Of runs that overlap, the one that starts first is used."""
    last: CrcRun | None = None
    for start, stop, crc in sorted(runs, key=lambda run: (run[0], -run[1])):
        if last is None or start > last[1]:
            yield from [last] if last else []
            last = start, stop, crc
        elif start == last[1]:
            last = last[0], stop, functions.combine(last[2], crc, stop - start)
    yield from [last] if last else []
