"""HDF5 beside h5py, and a model in a gzipped tar beside unpacking it first."""

import io
import shutil
import sys
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
import xxhash

import ckptio
from benchmarks import models, torch_convert
from benchmarks.harness import Row, main, process, race
from tests.support.values import load_shards

_STORAGE: dict[str, dict[str, Any]] = {
    "contiguous": {},
    "gzip": {"compression": "gzip", "compression_opts": 1},
}


def _weights(tiny: bool) -> dict[str, np.ndarray]:
    layers, width = (3, 100) if tiny else (100, 1000)
    random = np.random.default_rng(0)
    return {
        f"layers/dense_{layer}/vars/{number}": random.standard_normal(shape, "f4") * 0.02
        for layer in range(layers)
        for number, shape in enumerate([(width, width), width])
    }


def _make(path: Path, tiny: bool, options: dict[str, Any] | None = None) -> Path:
    """An HDF5 file with these options, or else a tar as SageMaker makes one."""
    if not path.exists():
        unfinished, weights = path.with_suffix(".part"), _weights(tiny)
        if options is not None:
            with h5py.File(unfinished, "w") as file:
                for name, values in weights.items():
                    file.create_dataset(name, data=values, **options)
        else:
            tensors = {name.replace("/", "."): torch.from_numpy(each) for name, each in weights.items()}
            torch.save(tensors, saved := io.BytesIO())
            member = tarfile.TarInfo("model.pth")
            member.size = saved.tell()
            saved.seek(0)
            with tarfile.open(unfinished, "w:gz", compresslevel=1) as archive:
                archive.addfile(member, saved)
        unfinished.rename(path)
    return path


def _ours(path: Path, *, read: bool) -> dict[str, Any]:
    with ckptio.open(path) as checkpoint:
        if read:
            return dict(checkpoint.to_numpy())
        return {name: (tensor.shape, str(tensor.dtype)) for name, tensor in checkpoint.items()}


def _theirs(path: Path, *, read: bool) -> dict[str, Any]:
    found = {}

    def visit(name: str, each: Any) -> None:
        if isinstance(each, h5py.Dataset):
            found[name] = each[...] if read else (each.shape, each.dtype.name)

    with h5py.File(path) as file:
        file.visititems(visit)
    return found


def _digest(contender: str, found: dict[str, Any]) -> object:
    return {
        name: (each.shape, xxhash.xxh3_128_digest(each.data)) if isinstance(each, np.ndarray) else each
        for name, each in found.items()
    }


def _archive(data: Path, tiny: bool) -> list[Row]:
    source, out = _make(data / "model.tar.gz", tiny), data / "from-archive"
    clear = partial(shutil.rmtree, out, ignore_errors=True)
    ours = (sys.executable, "-m", "ckptio", "convert", source, out, "--no-fsync")
    theirs = (sys.executable, "-P", torch_convert.__file__, source, out)
    rows = race(
        "400 MB model.tar.gz to safetensors (process)",
        {"ckptio": partial(process, *ours), "tarfile, torch, save_file": partial(process, *theirs)},
        lambda *_: models.digest(load_shards(out)),
        rounds=1 if tiny else 3,
        before=clear,
    )
    clear()
    return rows


def run(data: Path, tiny: bool) -> list[Row]:
    rows: list[Row] = []
    for storage, options in _STORAGE.items():
        path = _make(data / f"{storage}.weights.h5", tiny, options)
        for verb, read in (("Read", True), ("List", False)):
            rows += race(
                f"{verb} 400 MB of HDF5 in 200 tensors, {storage}",
                {"ckptio": partial(_ours, path, read=read), "h5py": partial(_theirs, path, read=read)},
                _digest,
                rounds=1 if tiny else 5,
            )
    return rows + _archive(data, tiny)


if __name__ == "__main__":
    main(run)
