"""Orbax's folders. Every file lies at the top of its folder, and the indexes are not compressed."""

import json
import struct
from pathlib import Path

import numpy as np
import zstandard
from msgspec.msgpack import encode

from ckptio._core.crc32c import crc32c
from seeds.flax import array

OPEN_FOLDER = True
CHECKSUM = "ckptio._formats.orbax.ocdbt.crc32c"

VALUES = np.arange(6, dtype="<i2")
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}


def varints(*numbers):
    data = bytearray()
    for number in numbers:
        while number > 127:
            data.append(number & 127 | 128)
            number >>= 7
        data.append(number)
    return bytes(data)


def with_crc(data):
    return data + struct.pack("<I", crc32c(data))


def framed(magic, body, compression=0):
    return with_crc(bytes.fromhex(magic) + struct.pack("<QBB", len(body) + 18, 0, compression) + body)


def strings(texts, *, has_stems):
    """A count, and then strings that share nothing."""
    count, stems = len(texts), [0] * len(texts) * has_stems
    return varints(count, *[0] * (count - 1), *map(len, texts), *stems) + "".join(texts).encode()


def leaf(inline, apart=(), path="data"):
    """`apart` has the key, offset and length of each value in the file at `path`."""
    keys, offsets, lengths = zip(*apart) if apart else ((), (), ())
    kinds = [0] * len(inline) + [1] * len(keys)
    body = b"\0" + strings([path], has_stems=True) + strings([*inline, *keys], has_stems=False)
    body += varints(*map(len, inline.values()), *lengths, *kinds, *[0] * len(keys), *offsets)
    return framed("0cdb20de", body + b"".join(inline.values()))


def interior(path, *lengths):
    """Its children all start the file at `path`."""
    zeros = [0] * len(lengths)
    body = b"\1" + strings([path], has_stems=True) + strings([""] * len(lengths), has_stems=True)
    return framed("0cdb20de", body + varints(*zeros, *zeros, *lengths, *zeros * 3))


def manifest(path, length, height=0):
    config = bytes(16) + varints(0, 1024, 1 << 20, 4, 0)
    version = varints(1, 1, height, 0, 0, length, 0, 0, 0) + bytes(8)
    return framed("0cdb3a2a", config + strings([path], has_stems=True) + version + b"\0")


def tree(leaves, **settings):
    """`_METADATA`, from each leaf's keys and its type. A type that ends in "!" has no Zarr array."""
    described = {
        repr(keys): {
            "key_metadata": [{"key": key, "key_type": 2} for key in keys],
            "value_metadata": {"value_type": kind.rstrip("!"), "skip_deserialize": kind.endswith("!")},
        }
        for keys, kind in leaves.items()
    }
    return json.dumps({"tree_metadata": described, **settings}).encode()


def zarray(**changes):
    usual = {"zarr_format": 2, "shape": [2, 3], "chunks": [2, 3], "dtype": "<i2", "order": "C"}
    return json.dumps(usual | {"compressor": None, "fill_value": None} | changes).encode()


def zarr_json(*more_codecs):
    inner = [{"name": "transpose", "configuration": {"order": [1, 0]}}, _BYTES, *more_codecs]
    sharding = {"chunk_shape": [1, 3], "codecs": inner, "index_codecs": [_BYTES, {"name": "crc32c"}]}
    described = {
        "zarr_format": 3,
        "shape": [2, 3],
        "data_type": "int16",
        "fill_value": 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [2, 3]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    return json.dumps(described).encode()


SHARD = VALUES.tobytes() + with_crc(struct.pack("<4Q", 0, 6, 6, 6))


def save(folder: Path, files: dict[str, bytes]) -> list[Path]:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return [folder / name for name in files]


def write(folder: Path) -> list[Path]:
    packed, zstd = zstandard.compress(VALUES.tobytes()), zarray(compressor={"id": "zstd"}, shape=[3, 3])
    inline = {
        "a.w/.zarray": zstd,
        "a.w/0.0": packed,
        "n/.zarray": zarray(shape=[], chunks=[]),
        "n/0": b"\7\0",
    }
    node = leaf(inline, [("a.w/1.0", 0, len(packed))])
    root = interior("leaf", len(node))
    leaves = {("a", "w"): "jax.Array", ("n",): "scalar", ("s",): "string", ("e",): "Dict!"}
    folders = {
        "ocdbt": {
            "_METADATA": tree(leaves | {("old", "0"): "np.ndarray!"}),
            "manifest.ocdbt": manifest("root", len(root), 1),
            "_strings.json": b'{"s": "text"}',
            "checkpoint": encode({"old": [array(VALUES)]}),
            "root": root,
            "leaf": node,
            "data": packed,
        },
        "zarr2": {"checkpoint": encode({"w": "PLACEHOLDER://"}), ".zarray": zstd, "0.0": packed},
        "zarr3": {
            "_METADATA": tree({(): "jax.Array"}, use_zarr3=True),
            "zarr.json": zarr_json(),
            "c.0.0": SHARD,
        },
    }
    return [path for name, files in folders.items() for path in save(folder / name, files)]
