"""Mila files, laid out from the format's description and not by our writer."""

import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

# In the order of their codes.
DTYPES = [
    *(np.float32, np.float16, ml_dtypes.bfloat16, np.int32),
    *(np.uint8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int8),
]
ARRAYS = {np.dtype(dtype).name: np.arange(6).reshape(2, 3).astype(dtype) for dtype in DTYPES}
METADATA = {"architecture": "gpt2", "num_layers": 2, "use_bias": True, "rope_theta": 1e4}


def build(arrays: dict, metadata: dict = METADATA, *, padding: int = 0) -> bytes:
    text = json.dumps(metadata, indent=2).encode()
    header, data = b"ALIM" + struct.pack("<3I", 1, len(arrays), len(text)) + text, b""
    start = len(header) + sum(28 + len(name.encode()) + 4 * array.ndim for name, array in arrays.items())
    for name, array in arrays.items():
        data += bytes(padding)
        header += struct.pack("<I", len(name.encode())) + name.encode()
        header += struct.pack(f"<II{array.ndim}I", DTYPES.index(array.dtype), array.ndim, *array.shape)
        header += struct.pack("<QQ", start + len(data), array.nbytes)
        data += array.tobytes()
    return header + data


def write(folder: Path) -> list[Path]:
    (folder / "all.bin").write_bytes(build(ARRAYS))
    odd = {"scalar": np.array(1, "i4"), "none": np.zeros((0, 3), "f2")}
    (folder / "padded.bin").write_bytes(build(odd, {}, padding=3))
    return [folder / "all.bin", folder / "padded.bin"]
