"""Loading a local file into memory that the caller owns."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from runai_model_streamer import SafetensorsStreamer

import ckptio
from benchmarks import models
from benchmarks.harness import Row, main, race, touch_free_memory

_PART = 8 << 20
_BIN = ", .bin"


def _preadv(path: Path, buffer: memoryview) -> None:
    with path.open("rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        offsets = range(0, path.stat().st_size, _PART)
        list(pool.map(lambda at: os.preadv(file.fileno(), [buffer[at : at + _PART]], at), offsets))


def runai(path: Path, device: str = "cpu") -> models.Tensors:
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(path))
        return {name: tensor.to(device) for name, tensor in streamer.get_tensors()}


def _contenders(plain: Path, pickled: Path) -> dict[str, Callable[[], Any]]:
    return {
        "ckptio": lambda: ckptio.open(plain).to_torch(),
        "ckptio" + _BIN: lambda: ckptio.open(pickled).to_torch(),
        "Run:ai Model Streamer": partial(runai, plain),
        "safetensors, mmap + clone": lambda: {
            name: tensor.clone() for name, tensor in safetensors.torch.load_file(plain).items()
        },
        "safetensors, pread": lambda: safetensors.torch.load_file(plain, backend="pread"),
        "torch.load": lambda: torch.load(pickled, weights_only=True),
    }


def _digest(contender: str, tensors: models.Tensors | None) -> object:
    return tensors and models.digest(tensors)


def _start_afresh(files: list[Path], *, cold: bool = False) -> None:
    # Otherwise an allocator may hand back memory that is already mapped, which saves most of a turn's time.
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    for path in files if cold else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    touch_free_memory(files[0].stat().st_size * (5 if cold else 3) // 2)


def _split(rows: list[Row], bin_job: str) -> list[Row]:
    """One job for each of the two formats, since each is compared with its own peers."""
    pickled = [row for row in rows if row.contender.endswith((_BIN, "torch.load"))]
    return [
        *(row for row in rows if row not in pickled),
        *(replace(row, job=bin_job, contender=row.contender.removesuffix(_BIN)) for row in pickled),
    ]


def _with_a_cast(job: str, path: Path, dtype: torch.dtype, rounds: int) -> list[Row]:
    contenders = {
        "ckptio": lambda: ckptio.open(path).cast(dtype).to_torch(),
        "safetensors, mmap + to": lambda: {
            name: tensor.to(dtype) for name, tensor in safetensors.torch.load_file(path).items()
        },
    }
    return race(job, contenders, _digest, rounds=rounds, before=partial(_start_afresh, [path]))


def run(data: Path, tiny: bool) -> list[Row]:
    rounds = 1 if tiny else 4
    files = [models.model(data, "bf16-2GB", extension, tiny) for extension in (".safetensors", ".bin")]
    contenders, baseline = _contenders(*files), "threaded preadv (baseline)"
    touched = np.ones(max(file.stat().st_size for file in files), np.uint8).data
    baselines = {
        name: partial(_preadv, file, touched) for name, file in zip((baseline, baseline + _BIN), files)
    }
    warm = race(
        "Load 2 GB safetensors, warm",
        contenders | baselines,
        _digest,
        rounds=rounds,
        before=partial(_start_afresh, files),
    )
    del touched, baselines
    cold = race(
        "Load 2 GB safetensors, cold",
        contenders,
        _digest,
        rounds=min(rounds, 3),
        before=partial(_start_afresh, files, cold=True),
    )
    files = [models.model(data, "20000-small", each.suffix, tiny) for each in files]
    small = race(
        "Load 20,000 small tensors, safetensors",
        _contenders(*files),
        _digest,
        rounds=min(rounds, 3),
        before=partial(_start_afresh, files),
    )
    wide = models.model(data, "f32-2GB", ".safetensors", tiny)
    return [
        *_split(warm, "Load 2 GB .bin, warm"),
        *_split(cold, "Load 2 GB .bin, cold"),
        *_with_a_cast("Load 2 GB of float32 as bfloat16, warm", wide, torch.bfloat16, rounds),
        *_split(small, "Load 20,000 small tensors, .bin"),
    ]


if __name__ == "__main__":
    main(run)
