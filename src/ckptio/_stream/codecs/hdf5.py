"""Undoing the filters that a chunk of an HDF5 dataset went through."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from ckptio._core.blobs import Encoded
from ckptio._core.errors import FormatError, UnsupportedError, quote
from ckptio._core.sizes import KIB, MIB
from ckptio._stream.codecs.arrow_io import damaged
from ckptio._stream.codecs.deflate import inflate

Pieces = Iterator[Any]

_MODULUS = 0xFFFF
_STEP = 128 * KIB


def _damaged(blob: Encoded, cause: str) -> FormatError:
    return damaged(f"chunk at byte {blob.offset:,}", cause)


def _unshuffle(blob: Encoded, width: int, pieces: Pieces) -> Pieces:
    """The first bytes of all values come first, so none is known until the whole chunk is in memory."""
    most = int(blob.args[0]) + 4 * len(blob.args)  # with room for checksums
    blob.source.limits.check("max_expanded_tensor_bytes", int(blob.args[0]), "the size of a shuffled chunk")
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > max(most, blob.length):
            raise _damaged(blob, "it holds more than its shape calls for")
    count = len(data) // width if width > 1 else 0
    planes, step = (
        np.frombuffer(data, np.uint8, count * width).reshape(width, count),
        max(1, MIB // (width or 1)),
    )
    for start in range(0, count, step):
        values = np.empty((min(step, count - start), width), np.uint8)
        if width > 16:
            values[:] = planes[:, start : start + step].T
        else:  # Several times quicker, as numpy's inner loop is then the long one.
            for byte, plane in enumerate(planes):
                values[:, byte] = plane[start : start + step]
        yield values.reshape(-1).data
    yield data[count * width :]


@cache
def _countdown() -> Any:
    return np.arange(_STEP // 2 + 4, 0, -1, dtype=np.int64)


def _check_fletcher32(blob: Encoded, pieces: Pieces) -> Pieces:
    """Pass on all but the last four bytes, which are the checksum of the others as big-endian words."""
    low = high = 0

    def add(data: bytes) -> None:
        nonlocal low, high
        words = np.frombuffer(data, ">u2").astype(np.int64)
        high += len(words) * low + int(words @ _countdown()[len(_countdown()) - len(words) :])
        low += int(words.sum())

    held = b""
    for piece in pieces:
        for start in range(0, len(piece), _STEP):
            held += piece[start : start + _STEP]
            ready = max(0, len(held) - 4) & ~1
            data, held = held[:ready], held[ready:]
            add(data)
            yield data
    if odd := held[:-4]:
        add(odd + b"\0")
    stored = int.from_bytes(held[-4:], "little")
    if len(held) < 4 or (low - (stored & 0xFFFF)) % _MODULUS or (high - (stored >> 16)) % _MODULUS:
        raise _damaged(blob, "it fails its Fletcher-32 check")
    yield odd


def undo_filters(blob: Encoded, pieces: Pieces) -> Pieces:
    """The blob's arguments are the chunk's size, then each filter's name and number, in writing order."""
    for name, width in reversed(list(zip(blob.args[1::2], blob.args[2::2]))):
        if name == "zlib":
            pieces = inflate(blob, "zlib", pieces)
        elif name == "fletcher32":
            pieces = _check_fletcher32(blob, pieces)
        elif name == "shuffle" and type(width) is int and width >= 0:
            pieces = _unshuffle(blob, width, pieces)
        else:
            raise UnsupportedError(f"there is no HDF5 filter named {quote(str(name))}: upgrade ckptio")
    return pieces
