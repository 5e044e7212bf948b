"""Protobuf's varints, as integers of a fixed width."""

from collections.abc import Iterable, Iterator

import numpy as np

from ckptio._core.blobs import Arguments
from ckptio._core.errors import FormatError
from ckptio._core.sizes import KIB

_LONGEST = 10
# Decoding takes several 8-byte temporaries for each byte, so it goes a little at a time.
_STEP = 64 * KIB


def _damaged(how: str) -> FormatError:
    return FormatError(f"a tensor's list of integers is damaged: {how}. Download or copy the file again")


def _decode_some(data: bytes, width: int) -> tuple[bytes, bytes]:
    """The low `width` bytes of each whole varint, and the start of the one that is cut off."""
    octets = np.frombuffer(data, np.uint8)
    edges = np.concatenate([[0], np.flatnonzero(octets < 0x80) + 1])
    starts, lengths, rest = edges[:-1], np.diff(edges), data[edges[-1] :]
    longest = int(lengths.max(initial=0))
    if longest > _LONGEST or len(rest) >= _LONGEST:
        raise _damaged("one is too long")
    values = np.zeros(len(starts), np.uint64)
    for index in range(longest):
        reach = lengths > index
        values[reach] |= (octets[starts[reach] + index] & 0x7F).astype(np.uint64) << np.uint64(7 * index)
    return values.astype(f"<u{width}").tobytes(), rest


def decode_varints(pieces: Iterable[bytes], args: Arguments, size: int) -> Iterator[bytes]:
    """Decode exactly `size` bytes. The one argument is the width of a value in bytes.

    The last bytes are held back until it is sure that no more follow.
    """
    if args not in ((1,), (2,), (4,), (8,)):
        raise _damaged("its values have no usable width")
    held = rest = b""
    for piece in pieces:
        for start in range(0, len(piece), _STEP):
            decoded, rest = _decode_some(rest + piece[start : start + _STEP], int(args[0]))
            size -= len(decoded)
            if size < 0:
                raise _damaged("it has more values than the tensor's shape")
            if decoded:
                yield held
                held = decoded
    if size or rest:
        raise _damaged("it does not fill the tensor's shape")
    yield held
