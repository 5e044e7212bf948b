"""A compressed chunk of an array is checked to its end: its length, and the checksum that follows it."""

import gzip
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

import ckptio
from ckptio._core.blobs import Encoded
from ckptio._stream.codecs.decoders import decode

DATA = np.random.default_rng(0).integers(0, 16, 5 << 19, dtype="u1").tobytes()
# A zstd frame of one plain block, "abcd", and the low half of that block's XXH64.
ZSTD_FRAME = bytes.fromhex("28b52ffd2404210000") + b"abcd" + bytes.fromhex("cc925dd2")
STREAMS = {
    "gzip": (gzip.compress(DATA, 1), DATA),
    "zlib": (zlib.compress(DATA, 1), DATA),
    "zstd": (ZSTD_FRAME, b"abcd"),
}
pytestmark = pytest.mark.parametrize("codec", STREAMS)


def read(codec, stream, size, whole):
    """Take pieces until there are enough, as a reader does, with the stream's last bytes coming alone."""
    blob = Encoded(SimpleNamespace(url="chunk"), 0, len(stream), size, codec, (whole,))
    pieces, found = decode(blob, iter([stream[:-3], stream[-3:]])), b""
    while len(found) < size:
        found += next(pieces)
    return found


@pytest.mark.parametrize("part", [1, 4])
def test_a_sound_chunk_gives_its_bytes(codec, part):
    stream, data = STREAMS[codec]
    assert read(codec, stream, len(data) // part, len(data)) == data[: len(data) // part]


@pytest.mark.parametrize("part", [1, 4])
@pytest.mark.parametrize("damage", ["checksum", "cut", "longer", "shorter"])
def test_damage_after_the_last_byte_wanted_is_found(codec, part, damage):
    stream, data = STREAMS[codec]
    whole = len(data) + {"longer": -1, "shorter": 1}.get(damage, 0)
    if damage == "checksum":
        at = -6 if codec == "gzip" else -2
        stream = stream[:at] + bytes([stream[at] ^ 1]) + stream[at + 1 :]
    with pytest.raises(ckptio.FormatError, match=r"damaged|early"):
        read(codec, stream[:-1] if damage == "cut" else stream, max(1, whole // part), whole)


def test_a_blob_may_carry_its_chunk(codec):
    stream, data = STREAMS[codec]
    blob = Encoded(SimpleNamespace(url="index"), 0, 0, len(data), codec, (len(data), stream.hex()))
    assert b"".join(decode(blob, iter([b""]))) == data
