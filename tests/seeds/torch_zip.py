"""PyTorch zips: as `torch.save` and TorchScript write them, and as other programs zip them again."""

import argparse
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch


def rezip(
    source: Path,
    target: Path,
    compression: int = zipfile.ZIP_STORED,
    edit: Callable[[str, bytes], bytes | None] = lambda name, data: data,
) -> Path:
    """Copy a zip in reverse order. `edit` gets each name without its folder, and may drop the member."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in reversed(old.namelist()):
            data = edit(name.partition("/")[2], old.read(name))
            if data is not None:
                new.writestr(zipfile.ZipInfo(name), data, compression)
    return target


def views() -> dict:
    base = torch.arange(24.0).reshape(2, 3, 4)
    tagged = torch.ones(2)
    tagged.extra = torch.zeros(1)
    return OrderedDict(
        base=base,
        tied=base,
        permuted=base.permute(2, 0, 1)[1:],
        expanded=torch.ones(1, dtype=torch.int16).expand(3, 2),
        conj=torch.tensor([1 + 2j]).conj(),
        untyped=torch.arange(4).to(torch.uint16),
        parameter=torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
        tagged=tagged,
        empty=torch.empty(0, 2),
        meta=torch.empty(2, device="meta"),
    )


def training_state() -> dict:
    return {
        "model": torch.nn.Sequential(torch.nn.BatchNorm1d(1)),
        "state": {0: {"step": torch.tensor(3)}, (1, "a"): [None, 1.5, b"\xff", {2}, 1 << 70, 1j]},
        "args": argparse.Namespace(lr=np.float32(0.5), device=torch.device("cuda", 1), out=Path("a/b")),
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array([None, 1]), np.array(["x"])],
    }


def derived() -> dict:
    dense = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 3]])
    with warnings.catch_warnings(action="ignore"):
        return {
            "tensor": torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
            "channel": torch.quantize_per_channel(
                dense, torch.ones(2), torch.tensor([0, 1]), 0, torch.quint8
            ),
            "coo": torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2, 3], (3,)),
            "csr": dense.to_sparse_csr(),
            "bsc": dense.to_sparse_bsc((1, 2)),
        }


def write(folder: Path) -> list[Path]:
    # Past 256 memo entries the pickle changes its spelling, to the one that the reader has a shortcut for.
    many = {"padding": [str(n) for n in range(10, 270)], **{f"w{n}": torch.ones((1,) * n) for n in range(6)}}
    paths = []
    for name, value, protocol in [
        ("views", views(), 2),
        ("training", training_state(), 2),
        ("training4", training_state(), 4),
        ("derived", derived(), 2),
        ("many", many, 2),
    ]:
        paths.append(folder / f"{name}.pt")
        torch.save(value, paths[-1], pickle_protocol=protocol)
    paths.append(rezip(paths[0], folder / "deflated.pt", zipfile.ZIP_DEFLATED))
    paths.append(
        rezip(paths[0], folder / "big.pt", edit=lambda n, data: b"big" if n == "byteorder" else data)
    )
    paths.append(folder / "script.pt")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.freeze(torch.jit.trace(torch.nn.Linear(2, 1).eval(), torch.ones(2))).save(paths[-1])
    return paths
