"""The file object that h5py reads, in the lister's process. It keeps every page that it has been given."""

import struct
from collections.abc import Callable, Iterable
from io import SEEK_END, RawIOBase
from itertools import groupby
from typing import Any

from ckptio._core.limits import Limits

_PAGE = 1024
# libhdf5 sets aside room for small structures 2 KiB at a time, and a heap of strings has 4 KiB.
_LEAST_FETCH = 6 * _PAGE
_FIRST_FETCH = 256 * _PAGE
_TREE_HEADER = 24


class Missing(Exception):
    """Bytes are needed that have not been fetched yet."""


class Pages(RawIOBase):
    def __init__(
        self, size: int, limits: Limits, ask: Callable[[list[tuple[int, int]]], list[bytes]]
    ) -> None:
        self._size, self._limits, self._ask, self._position = size, limits, ask, 0
        self._held: dict[int, bytes] = {}
        self._wanted = set(self._numbers(0, min(_FIRST_FETCH, limits.max_header_bytes // 2)))
        self.waits = True
        """Whether a read fetches what it lacks. If not, it fails, and leaves that to the next `fetch`."""
        self.misses = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + self._size * (whence == SEEK_END)
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, length = self._position, max(0, min(len(buffer), self._size - self._position))
        self._limits.check("max_header_bytes", length, "the size of a part of the file's structure")
        numbers = self._numbers(start, length)
        if not all(map(self._held.__contains__, numbers)):
            self._wanted.update(self._numbers(start, max(length, _LEAST_FETCH)))
            if not self.waits:
                self.misses += 1
                raise Missing
            self.fetch()
        data = b"".join(map(self._held.__getitem__, numbers))[start % _PAGE :][:length]
        memoryview(buffer).cast("B")[:] = data.ljust(len(buffer), b"\0")
        if data.startswith(b"TREE") and not self.waits:
            for child in _children(data):
                self._wanted.update(self._numbers(child, length))
        return len(buffer)

    def _numbers(self, start: int, length: int) -> range:
        return range(start // _PAGE, -(-min(start + length, self._size) // _PAGE) if length else 0)

    def fetch(self) -> None:
        """Get all the pages that are wanted, in one round."""
        wanted, self._wanted = sorted(n for n in self._wanted if n not in self._held), set()
        runs = [[n for _, n in run] for _, run in groupby(enumerate(wanted), lambda at: at[1] - at[0])]
        ranges = [(run[0] * _PAGE, min(len(run) * _PAGE, self._size - run[0] * _PAGE)) for run in runs]
        for run, data in zip(runs, self._ask(ranges)):
            self._held.update((number, data[at * _PAGE : (at + 1) * _PAGE]) for at, number in enumerate(run))


def _children(node: bytes) -> Iterable[int]:
    """Where the nodes below one of a version 1 B-tree are, if the file has the usual parameters.

    libhdf5 would ask for them one after another. This is only a hint, so a wrong answer does no harm.
    """
    is_of_chunks, level, count = struct.unpack_from("<2BH", node.ljust(8), 4)
    most = 64 if is_of_chunks else 32
    key, rest = divmod(len(node) - _TREE_HEADER - 8 * most, most + 1)
    if rest or key < 8 or count > most or (is_of_chunks and not level):  # Those point to the data.
        return ()
    return struct.unpack_from("<" + f"{key}xQ" * count, node, _TREE_HEADER)
