"""TensorFlow's checkpoints, written by hand so that they may have what TensorFlow no longer writes."""

import struct
from functools import lru_cache

import numpy as np
import pyarrow as pa
from google_crc32c import value as crc32c

CHECKSUM = "ckptio._formats.tensorflow.table.crc32c"
MAGIC = bytes.fromhex("57fb808b247547db")
CODES = {"float32": 1, "int32": 3, "int8": 6, "complex64": 8, "int64": 9, "float16": 19}


@lru_cache
def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, bytes):
        return varint(number << 3 | 2) + varint(len(value)) + value
    return varint(number << 3) + varint(value)


def masked(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def shape_of(shape):
    return b"".join(field(2, field(1, extent)) for extent in shape)


def slice_of(name, *extents):
    """The key and the message for a start and a length on each axis. All are under 64, or -1."""
    key = b"\0%b\0\1\1%c%b" % (name, len(extents), bytes(0x80 + n for pair in extents for n in pair))
    return key, b"".join(field(1, b"" if n < 0 else field(1, start) + field(2, n)) for start, n in extents)


def block(items):
    body, last = b"", b""
    for key, value in items:
        shared = next((n for n, (a, b) in enumerate(zip(last, key)) if a != b), min(len(last), len(key)))
        body += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        last = key
    return body + struct.pack("<II", 0, 1)


def table(entries, *, snappy=False, per_block=3):
    items, out, index = sorted(entries.items()), bytearray(), []

    def add(data):
        data = pa.compress(data, "snappy", asbytes=True) if snappy else data
        place = varint(len(out)) + varint(len(data))
        out.extend(data + bytes([snappy]) + masked(data + bytes([snappy])))
        return place

    for at in range(0, len(items), per_block):
        index.append((items[at : at + per_block][-1][0], add(block(items[at : at + per_block]))))
    places = add(block([])) + add(block(index))
    return bytes(out) + places.ljust(40, b"\0") + MAGIC


def header(shards=1, big_endian=False, least_reader=0):
    versions = field(1, 1) + (field(2, least_reader) if least_reader else b"")
    return field(1, shards) + (field(2, 1) if big_endian else b"") + field(3, versions)


def entry(code, shape, offset=0, data=b"", shard=0):
    place = field(3, shard) + field(4, offset) + field(5, len(data))
    return field(1, code) + field(2, shape_of(shape)) + place + b"\x35" + masked(data)


def save_bundle(prefix, arrays, *, big_endian=False, snappy=False, more=None):
    """`more` has entries to add or to replace."""
    entries, data = {b"": header(big_endian=big_endian)}, bytearray()
    for name, array in arrays.items():
        stored = (array.byteswap() if big_endian else array).tobytes()
        key = name if isinstance(name, bytes) else name.encode()
        entries[key] = entry(CODES[array.dtype.name], array.shape, len(data), stored)
        data += stored
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_name(f"{prefix.name}.data-00000-of-00001").write_bytes(data)
    (index := prefix.with_name(f"{prefix.name}.index")).write_bytes(
        table(entries | (more or {}), snappy=snappy)
    )
    return index


def save_single(path, arrays, *, packed=True, per_block=3):
    entries, listed = {}, b""
    for name, array in arrays.items():
        key, whole = slice_of(name.encode(), *[(0, -1)] * array.ndim)
        if array.dtype == "float32":
            values = field(5, array.tobytes())
        else:
            number, numbers = {"int32": 7, "int64": 10}[array.dtype.name], array.ravel().tolist()
            runs = [b"".join(map(varint, numbers))] if packed else numbers
            values = b"".join(field(number, run) for run in runs)
        about = field(1, name.encode())
        entries[key] = field(2, about + field(2, whole) + field(3, values))
        about += field(2, shape_of(array.shape)) + field(3, CODES[array.dtype.name]) + field(4, whole)
        listed += field(1, about)
    path.write_bytes(table(entries | {b"": field(1, listed + field(2, field(1, 1)))}, per_block=per_block))
    return path


def write(folder):
    arrays = {
        "w": np.arange(6, dtype="f4").reshape(2, 3),
        "w/Adam": np.ones(2, "f4"),
        "ids": np.arange(-2, 300, 99),
    }
    (top, first), (bottom, second) = (slice_of(b"s", (start, 1), (0, -1)) for start in (0, 1))
    halves = dict.fromkeys((top, bottom), np.ones((1, 2), "f4"))
    more = {
        b"s": entry(1, (2, 2)) + field(7, first) + field(7, second),
        b"text": entry(7, ()),
        b"i4": entry(29, ()),
    }
    (folder / "checkpoint").write_text('model_checkpoint_path: "/r\\303\\251/plain"\n')
    return [
        folder / "checkpoint",
        save_bundle(folder / "plain", arrays | halves, more=more),
        save_bundle(folder / "snappy", arrays, snappy=True, big_endian=True),
        save_single(folder / "packed", arrays, per_block=2),
        save_single(folder / "loose", arrays, packed=False),
    ]
