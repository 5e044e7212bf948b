"""Chunks that are decoded into a temporary file, since the budget has no room for their decoders.

A stream of rows passes through every chunk of columns at once, and an array may have hundreds of those.
"""

import threading
from collections.abc import Collection
from functools import cached_property

from ckptio._core.blobs import Encoded
from ckptio._core.errors import StorageError
from ckptio._core.log import log
from ckptio._core.nodes import Node, Stored, children, walk
from ckptio._core.sizes import KIB
from ckptio._ops.layout import is_gather
from ckptio._storage.temporary import TemporaryCopy
from ckptio._stream.buffers import scratch
from ckptio._stream.codecs.decoders import footprint
from ckptio._stream.crcs import Crcs
from ckptio._stream.decoding import Decoder
from ckptio._stream.strides import extent

_STEP = 512 * KIB


class SpillFile(TemporaryCopy):
    def __init__(self) -> None:
        super().__init__("some decoded chunks")
        self._adding = threading.Lock()

    def add(self, data: memoryview) -> int:
        """Append from any thread, and return where the data starts."""
        with self._adding:
            self.append(data)
            return self.size - len(data)


class SpillingDecoder(Decoder):
    """Its first read decodes all of `wanted` into the file, and lets go of the decoder's state."""

    def __init__(self, blob: Encoded, ahead: int, wanted: range, file: SpillFile) -> None:
        super().__init__(blob, ahead=ahead)
        self._wanted, self._file = wanted, file
        self._places: list[int] | None = None

    def _spill(self, crcs: Crcs | None) -> list[int]:
        places, buffer = [], scratch(min(_STEP, len(self._wanted)))
        for start in self._wanted[::_STEP]:
            super().read(start, piece := buffer[: self._wanted.stop - start], crcs)
            try:
                places.append(self._file.add(piece))
            except StorageError as error:  # More memory is better than no result.
                log.info("%s", error)
                places = []
                break
        self._restart()
        return places

    def read(self, offset: int, buffer: memoryview, crcs: Crcs | None) -> None:
        if self._places is None:
            self._places = self._spill(crcs)
        if not (self._places and self._wanted.start <= offset <= self._wanted.stop - len(buffer)):
            super().read(offset, buffer, crcs)
            return
        while buffer:
            number, at = divmod(offset - self._wanted.start, _STEP)
            count = min(len(buffer), _STEP - at)
            self._file.read_into(self._places[number] + at, [buffer], count)
            buffer, offset = buffer[count:], offset + count


class DecoderRoom:
    """Counts the memory of the decoders that one stream has left in the middle of a chunk."""

    def __init__(self, nodes: Collection[Node], memory: int) -> None:
        self._nodes, self._free = nodes, memory
        self._taken: dict[Encoded, int] = {}

    @cached_property
    def _wanted(self) -> dict[Encoded, range]:
        found: dict[Encoded, range] = {}
        for node in walk(self._nodes, lambda each: () if is_gather(each) else children(each)):
            if type(node) is Stored and type(blob := node.blob) is Encoded and node.count:
                start, length = extent(node)
                known = found.get(blob, range(start, start))
                found[blob] = range(min(known.start, start), max(known.stop, start + length))
        return found

    def wanted(self, blob: Encoded) -> range | None:
        """The part of a chunk that the stream needs. None for other blobs, and where a list picks rows."""
        return self._wanted.get(blob) if footprint(blob) else None

    def take(self, blob: Encoded) -> bool:
        """Whether there was room for its decoder. There always is for one."""
        if self._taken and footprint(blob) > self._free:
            return False
        self._free -= self._taken.setdefault(blob, footprint(blob))
        return True

    def release(self, blob: Encoded) -> None:
        self._free += self._taken.pop(blob, 0)
