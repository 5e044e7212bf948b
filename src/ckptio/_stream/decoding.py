"""Reading any part of a blob that can only be decoded from its start."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count

from ckptio._core.blobs import Encoded
from ckptio._core.sizes import KIB, MIB
from ckptio._core.workers import check_cancelled
from ckptio._stream.background import in_background, succeeds
from ckptio._stream.budget import MOST_ENCODED_AHEAD
from ckptio._stream.codecs.decoders import decode
from ckptio._stream.crcs import Crcs

_MOST_AHEAD, _SHORTEST_STEP, _LONGEST_STEP = 4, 256 * KIB, 4 * MIB
_under_way: set[int] = set()


def _encoded_pieces(blob: Encoded, shared: int) -> Iterator[bytes]:
    """The blob's range of the file, undecoded. A remote one is asked for ahead, more as it goes on.

    A tensor in chunks of columns has a decoder under way for each, so all of them share `shared` bytes.
    """
    source, coming = blob.source, deque[tuple[int, int, Future[bytes] | None]]()
    at, stop, step, ahead = blob.offset, blob.offset + blob.length, _SHORTEST_STEP, 0
    try:
        for number in count():
            if source.remote:
                _under_way.add(id(coming))
                share = shared // len(_under_way)
                step = max(_SHORTEST_STEP, min(share // 2, _LONGEST_STEP))
                ahead = max(0, min(2 * number, _MOST_AHEAD, share // step - 1))
            while at < stop and len(coming) <= ahead:
                length = min(step, stop - at)
                coming.append((at, length, in_background(source.read, at, length) if coming else None))
                at += length
            if not coming:
                return
            start, length, asked = coming.popleft()
            yield asked.result() if asked and succeeds(asked) else source.read(start, length)
    finally:
        _under_way.discard(id(coming))


def _watched(blob: Encoded, ahead: int, watching: list[Crcs | None]) -> Iterator[bytes]:
    """The encoded pieces, shown to the `Crcs` of the moment. A file's CRC may cover these very bytes."""
    at = blob.offset
    for piece in _encoded_pieces(blob, ahead):
        if crcs := watching[0]:
            crcs.see(blob.source, at, memoryview(piece))
        at += len(piece)
        yield piece


class Decoder:
    """Goes on from where it was, and starts again only for bytes that it has let go of."""

    def __init__(
        self, blob: Encoded, encoded: memoryview | None = None, ahead: int = MOST_ENCODED_AHEAD
    ) -> None:
        """`encoded` is the blob's range of the file, if that has been fetched."""
        self.blob, self._encoded, self._ahead = blob, encoded, ahead
        self.memory = 0
        """How many decoded bytes to keep behind the current piece, for a reader that steps back."""
        self._watching: list[Crcs | None] = [None]  # Shared in place of `self`, which would make a cycle.
        self._restart()

    def _restart(self) -> None:
        encoded = (
            _watched(self.blob, self._ahead, self._watching)
            if self._encoded is None
            else iter([self._encoded])
        )
        self._coming = decode(self.blob, encoded)
        self._pieces: list[memoryview] = []
        self._edges = [0]
        """Where each piece starts, and where the last one ends."""

    def _advance(self, crcs: Crcs | None) -> None:
        check_cancelled()
        edges, self._watching[0] = self._edges, crcs
        if (old := bisect_right(edges, edges[-1] - self.memory) - 1) > 0:
            del self._pieces[:old], edges[:old]
        self._pieces.append(piece := next(self._coming))
        if crcs:
            crcs.see(self.blob, edges[-1], piece)
        edges.append(edges[-1] + len(piece))

    def read(self, offset: int, buffer: memoryview, crcs: Crcs | None) -> None:
        if offset < self._edges[0]:
            self._restart()
        try:
            while buffer:
                while offset >= self._edges[-1]:
                    self._advance(crcs)
                number = bisect_right(self._edges, offset) - 1
                piece = self._pieces[number][offset - self._edges[number] :][: len(buffer)]
                buffer[: len(piece)] = piece
                buffer, offset = buffer[len(piece) :], offset + len(piece)
        except BaseException:
            self._restart()
            raise
