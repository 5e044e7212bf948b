"""Small GGUF files, and the means to build ones that the gguf package cannot write."""

import struct
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

Type = gguf.GGUFValueType


def string(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def key(name: str | bytes, kind: int, value: bytes) -> bytes:
    return string(name) + struct.pack("<I", kind) + value


def array(kind: int, items: Sequence[bytes]) -> bytes:
    return struct.pack("<IQ", kind, len(items)) + b"".join(items)


def tensor(name: str | bytes, extents: Sequence[int], kind: int = 0, offset: int = 0) -> bytes:
    return string(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


def assemble(
    keys: Sequence[bytes] = (), tensors: Sequence[bytes] = (), data: bytes = b"", version=3
) -> bytes:
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32) + data


def awkward(version: int = 3) -> bytes:
    """Values that JSON has no direct form for."""
    singles = [struct.pack("<I", bits) for bits in (0x7FC00000, 0xFFC00000, 0x7F800001, 0xFF800000, 1 << 31)]
    nested = [array(Type.INT16, [b"\1\0"]), array(Type.STRING, [string("x")]), array(Type.ARRAY, [])]
    tokens = [b"\xe2\x96", "é\0", "NaN", "\U0010ffe2"]
    keys = [
        key("singles", Type.ARRAY, array(Type.FLOAT32, singles)),
        key("double", Type.FLOAT64, struct.pack("<d", float("inf"))),
        key("tokens", Type.ARRAY, array(Type.STRING, list(map(string, tokens)))),
        key("nested", Type.ARRAY, array(Type.ARRAY, nested)),
        key("empty", Type.ARRAY, array(Type.UINT64, [])),
    ]
    tensors = [tensor("scalar", []), tensor("empty", [0, 3], offset=32)]
    return assemble(keys, tensors, struct.pack("<f28x", 1.5), version)


def random_blocks(name: str, rows: int, blocks: int, seed: int = 0) -> np.ndarray:
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    return np.random.default_rng(seed).integers(0, 256, (rows, blocks * size), dtype=np.uint8)


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_blocks(path: Path, name: str, blocks: np.ndarray, **options) -> Path:
    """A file with the one tensor "w", of the quantised type of this name."""
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_tensor("w", blocks, raw_dtype=gguf.GGMLQuantizationType[name])
    save(writer)
    return path


def model(path: Path, alignment: int | None = None, **options) -> Path:
    """Each type of value, and plain and quantised tensors, as the gguf package writes them."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind in "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64":
        getattr(writer, f"add_{kind}")(f"test.{kind}", np.iinfo(kind).min or np.iinfo(kind).max)
    writer.add_float32("test.float32", 0.1)
    writer.add_float64("test.float64", 0.1)
    writer.add_bool("test.bool", True)
    writer.add_token_list(["<s>", "▁é", ""])
    writer.add_token_scores([0.0, -1.5, 2.25])
    for kind in "float32", "float16", "float64", "int8", "int16", "int32", "int64":
        writer.add_tensor(kind, np.arange(-3, 3).astype(kind).reshape(2, 3))
    for name in "Q4_0", "Q8_0", "Q6_K":
        writer.add_tensor(name, random_blocks(name, 2, 1), raw_dtype=gguf.GGMLQuantizationType[name])
    save(writer)
    return path


def write(folder: Path) -> list[Path]:
    (folder / "awkward.gguf").write_bytes(awkward(version=2))
    return [
        folder / "awkward.gguf",
        model(folder / "little.gguf"),
        model(folder / "big.gguf", alignment=8, endianess=gguf.GGUFEndian.BIG),
    ]
