"""safetensors files: the reference library's, and ones with headers that it accepts but never writes."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def build(header: dict | bytes, data: bytes = b"") -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def record(dtype: str, shape: list[int], begin: int, end: int) -> dict:
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def write(folder: Path) -> list[Path]:
    arrays = {
        "w": np.arange(6, dtype="f4").reshape(2, 3),
        "é": np.array(True),
        "no": np.zeros((0, 2), "i8"),
    }
    save_file(arrays, folder / "usual.safetensors", {"format": "pt", "mila_config": '{"num_layers": 1}'})
    header = {
        "six": record("F6_E2M3", [4], 5, 8),
        "__metadata__": None,
        "four": record("F4", [2, 3], 0, 3) | {"extra": [1.5]},
        "half": record("BF16", [], 3, 5),
    }
    (folder / "odd.safetensors").write_bytes(build(header, bytes(range(8))))
    return [folder / "usual.safetensors", folder / "odd.safetensors"]
