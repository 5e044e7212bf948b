"""Loading onto a CUDA device. It needs `pip install fastsafetensors instanttensor` as well."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import ckptio
from benchmarks import models
from benchmarks.harness import Row, main, race
from benchmarks.loading import runai

_DEVICE = "cuda:0"


def _fastsafetensors(path: Path) -> models.Tensors:
    from fastsafetensors import fastsafe_open

    with fastsafe_open([str(path)], device=_DEVICE, nogds=True) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _instanttensor(path: Path) -> models.Tensors:
    from instanttensor import safe_open

    with safe_open(str(path), framework="pt", device=0) as file:
        return dict(file.tensors())


def _arrived(load: Callable[[], Any]) -> Any:
    tensors = load()
    torch.cuda.synchronize()
    return tensors


def _digest(contender: str, result: Any) -> object:
    return models.digest({name: t.cpu() for name, t in result.items()}) if isinstance(result, dict) else None


def run(data: Path, tiny: bool) -> list[Row]:
    if not torch.cuda.is_available():
        return []
    path = models.model(data, "bf16-8GB", ".safetensors", tiny)
    pinned = torch.empty(path.stat().st_size, dtype=torch.uint8, pin_memory=True)
    peers = {
        "safetensors": partial(safetensors.torch.load_file, path, device=_DEVICE),
        "Run:ai Model Streamer": partial(runai, path, _DEVICE),
        "fastsafetensors": partial(_fastsafetensors, path),
        "InstantTensor": partial(_instanttensor, path),
    }
    loads = {
        "ckptio": lambda: ckptio.open(path).to_torch(_DEVICE),
        **peers,
        "pinned to device (baseline)": partial(pinned.to, _DEVICE, non_blocking=True),
    }
    return race(
        "Load 8 GB onto the GPU",
        {name: partial(_arrived, load) for name, load in loads.items()},
        _digest,
        before=torch.cuda.empty_cache,
    )


if __name__ == "__main__":
    main(run)
