"""What a loop of separate reads keeps between them: bytes that were read ahead, and decoders.

It all hangs on the file, so it is of the file's pinned version and goes when that is closed. Two queues for
the whole process bound it, by dropping the oldest.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import TYPE_CHECKING, Any
from weakref import ref

from ckptio._core.blobs import Encoded, Source
from ckptio._core.process import PerProcess
from ckptio._core.sizes import KIB, MIB
from ckptio._storage.buffers import after, first, scatter
from ckptio._storage.store import HEAD_BYTES, File
from ckptio._stream.background import in_background, succeeds

if TYPE_CHECKING:
    from ckptio._stream.decoding import Decoder

_BLOCK = HEAD_BYTES
MOST_BYTES, MOST_DECODERS, DECODED_BYTES = 64 * MIB, 8, 16 * MIB
_FIRST_WINDOW, _GROWTH, _REQUESTS_IN_A_WINDOW = 512 * KIB, 4, 8
# A zip's headers lie between neighbours. A loop over some of the tensors skips more, and needs more proof.
_NEIGHBOUR, _NEAR, _PROOF = KIB, 256 * KIB, 3
# A local read is so quick that only a long loop of short ones gains from a block.
_SHORT_LOCAL, _LOCAL_PROOF = 32 * KIB, 16
_NO_BLOCK = 0, memoryview(b"")


class _Loop:
    """The reads of one file."""

    def __init__(self) -> None:
        self.blocks: dict[int, tuple[memoryview, Future[None] | None]] = {}
        self.decoders: dict[Encoded, Decoder] = {}
        self.current = _NO_BLOCK
        """The offset and the bytes of the block that the last read ended in."""
        self.start = self.stop = -2 * _NEAR
        """Of the last read."""
        self.proof = self.window = 0


class _Oldest:
    """The order in which blocks and decoders were kept, in all files."""

    def __init__(self) -> None:
        self.blocks = deque[tuple[ref[_Loop], int]]()
        self.decoders = deque[tuple[ref[_Loop], int]]()
        self.readers = deque[int](maxlen=16)

    def add_blocks(self, loop: _Loop, numbers: Sequence[int]) -> None:
        self.blocks.extend([(ref(loop), number) for number in numbers])
        while len(self.blocks) > MOST_BYTES // _BLOCK:
            owner, number = self.blocks.popleft()
            if other := owner():
                other.blocks.pop(number, None)
                other.current = _NO_BLOCK


_oldest = PerProcess(_Oldest)


def _loop(source: Source) -> _Loop:
    if (kept := source.kept) is None:
        kept = source.kept = PerProcess(_Loop)
    return kept()  # type: ignore[no-any-return]


def read(source: Source, offset: int, buffer: memoryview) -> None:
    """Fill `buffer` from `offset`, for a call that may be one of a loop."""
    loop, stop = _loop(source), offset + len(buffer)
    base, block = loop.current
    if base <= loop.stop <= offset and stop <= base + len(block):
        loop.start, loop.stop = offset, stop
        buffer[:] = block[offset - base : stop - base]
    elif source.remote:
        expect(source, offset, stop)
        if (rest := copy_kept(source, offset, [buffer]))[1]:
            source.read_into(*rest)
        elif found := loop.blocks.get(number := (stop - 1) // _BLOCK):
            loop.current = (number * _BLOCK, found[0]) if not found[1] or succeeds(found[1]) else _NO_BLOCK
    else:
        follows = loop.stop <= offset and stop - loop.stop <= _SHORT_LOCAL
        loop.proof = min(loop.proof + 1, 2 * _LOCAL_PROOF) if follows else loop.proof // 2
        loop.stop, loop.current = stop, _NO_BLOCK
        if not follows or loop.proof < _LOCAL_PROOF or stop >= source.size:
            source.read_into(offset, [buffer])
        else:
            source.read_into(offset, [block := memoryview(bytearray(min(_BLOCK, source.size - offset)))])
            _oldest().add_blocks(loop, [-1])
            buffer[:], loop.current = block[: len(buffer)], (offset, block)


def expect(source: Source, start: int, stop: int) -> None:
    """Note that a call is about to read these remote bytes, and read ahead if it follows the calls before."""
    loop = _loop(source)
    is_repeat, gap = loop.start <= start < loop.stop, start - loop.stop
    loop.start, loop.stop = start, stop
    if is_repeat:
        return
    if abs(gap) > _NEAR:
        if start // _BLOCK not in loop.blocks:
            loop.proof, loop.window = max(0, loop.proof - 2), loop.window // _GROWTH
        return
    loop.proof = min(_PROOF, loop.proof + (_PROOF if 0 <= gap <= _NEIGHBOUR else 1))
    halfway = min(stop + loop.window // 2, source.size - 1) // _BLOCK
    if loop.proof == _PROOF and not (halfway in loop.blocks and start // _BLOCK in loop.blocks):
        _read_ahead(source, loop, start, stop)


def _read_ahead(source: Source, loop: _Loop, start: int, stop: int) -> None:
    oldest = _oldest()
    oldest.readers.append(id(loop))
    most = MOST_BYTES // 2 // max(2, len(set(oldest.readers.copy())))
    loop.window = min(most, max(_FIRST_WINDOW, _GROWTH * loop.window, 2 * (stop - start)))
    low = start if stop - start <= most // 2 else stop
    wanted = range(low // _BLOCK, -(-min(stop + loop.window, source.size) // _BLOCK))
    together = max(1, len(wanted) // _REQUESTS_IN_A_WINDOW)
    for is_held, found in groupby(wanted, loop.blocks.__contains__):
        missing = [] if is_held else list(found)
        oldest.add_blocks(loop, missing)
        if missing[:1] == [0] and isinstance(source, File) and (head := source.held_head()):
            loop.blocks[missing.pop(0)] = memoryview(head), None
        for numbers in (missing[at : at + together] for at in range(0, len(missing), together)):
            buffers = [memoryview(bytearray(min(_BLOCK, source.size - n * _BLOCK))) for n in numbers]
            reading = in_background(source.read_into, numbers[0] * _BLOCK, buffers)
            loop.blocks.update((number, (buffer, reading)) for number, buffer in zip(numbers, buffers))


def copy_kept(source: Source, offset: int, buffers: Sequence[memoryview]) -> tuple[int, Any]:
    """Fill the start of `buffers` from what was read ahead. Return the offset and buffers that are left."""
    blocks = source.kept().blocks if source.kept else {}
    while buffers and (found := blocks.get(number := offset // _BLOCK)):
        block, reading = found
        if reading and not succeeds(reading):
            blocks.pop(number, None)
            break
        piece = block[offset % _BLOCK :][: sum(map(len, buffers))]
        if not piece:
            break
        scatter(piece, first(buffers, len(piece)))
        offset, buffers = offset + len(piece), after(buffers, len(piece))
    return offset, buffers


def take_decoder(blob: Encoded) -> "Decoder | None":
    """The decoder that an earlier call left, for the caller alone."""
    decoder: Decoder | None = blob.source.kept().decoders.pop(blob, None) if blob.source.kept else None
    if decoder:
        decoder.memory = DECODED_BYTES
    return decoder


def keep_decoder(decoder: "Decoder") -> None:
    loop, queue = _loop(decoder.blob.source), _oldest().decoders
    loop.decoders[decoder.blob] = decoder
    if (entry := (ref(loop), hash(decoder.blob))) not in queue.copy():
        queue.append(entry)
    while len(queue) > MOST_DECODERS:
        owner, key = queue.popleft()
        if other := owner():
            other.decoders = {blob: each for blob, each in other.decoders.copy().items() if hash(blob) != key}
