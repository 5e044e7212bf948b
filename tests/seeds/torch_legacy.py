"""The containers from before PyTorch 1.6: legacy files, and the tar of PyTorch 0.1."""

import io
import pickle
import struct
import tarfile
from pathlib import Path

import torch

from seeds.torch_zip import derived, training_state, views


def save_tar(path: Path) -> Path:
    """No PyTorch that still installs writes a tar. It holds a matrix, and a view of a window on it."""

    def dumps(*values: object) -> bytes:
        return b"".join(pickle.dumps(value, 2) for value in values)

    def tensor(key: int, storage: int, shape: tuple, strides: tuple, offset: int) -> bytes:
        axes = struct.pack(f"<i4x{2 * len(shape) + 1}q", len(shape), *shape, *strides, offset)
        return dumps((key, storage, torch.FloatTensor)) + axes

    members = {
        "sys_info": dumps({"protocol_version": 1000, "little_endian": True}),
        "pickle": b"\x80\x02}(U\x06matrixU\x0220QU\x06windowU\x0221QU\x05epochK\x07u.",
        "tensors": dumps(2) + tensor(20, 10, (3, 2), (1, 3), 0) + tensor(21, 11, (2,), (2,), 1),
        "storages": dumps(1, (10, "cpu", torch.FloatStorage))
        + struct.pack("<q6f", 6, *range(6))
        + dumps([(11, 10, 2, 4)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(data), 0.5
            tar.addfile(header, io.BytesIO(data))
    return path


def write(folder: Path) -> list[Path]:
    paths = [save_tar(folder / "tar.pth")]
    for name, value, protocol in [
        ("views", views(), 2),
        ("training1", training_state(), 1),
        ("training5", training_state(), 5),
        ("derived", derived(), 3),
    ]:
        paths.append(folder / f"{name}.pth")
        torch.save(value, paths[-1], pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    return paths
