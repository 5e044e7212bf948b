"""Deflated data: bare as in a zip, or inside zlib's or gzip's header and checksum."""

from collections.abc import Iterator
from typing import Any

from ckptio._core.blobs import Encoded
from ckptio._core.errors import FormatError
from ckptio._core.sizes import KIB

_STEP = 256 * KIB
_WINDOW_BITS = {"deflate": -15, "zlib": 15, "gzip": 31}


def inflate(blob: Encoded, wrapper: str, pieces: Iterator[Any]) -> Iterator[bytes]:
    from zlib_ng import zlib_ng as zlib

    inflater = zlib.decompressobj(_WINDOW_BITS[wrapper])
    try:
        # zlib copies whatever input a call leaves, so it is given little at a time.
        for data in (
            memoryview(each)[at : at + _STEP] for each in pieces for at in range(0, len(each), _STEP)
        ):
            while not inflater.eof and (piece := inflater.decompress(data, _STEP)):
                yield piece
                data = memoryview(inflater.unconsumed_tail)
    except zlib.error as error:  # type: ignore[misc]
        raise FormatError(f"the deflated data at byte {blob.offset:,} is damaged ({error})") from None
    if wrapper != "deflate" and not inflater.eof:
        raise FormatError(f"the deflated data at byte {blob.offset:,} is damaged (it lacks its end)")
