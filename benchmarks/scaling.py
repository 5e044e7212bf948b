"""Listing and converting at 50,000 and 500,000 tensors. A ratio near 10 means that cost is linear."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

import ckptio
from benchmarks.harness import Row, main, race

SOURCES = {
    **{name: {"to": name} for name in ("safetensors", "torch", "mila", "gguf", "npz", "parquet", "arrow")},
    "safetensors shards": {"max_shard_size": "250KB"},
}
WIDTH = 8


def name_of(number: int) -> str:
    return f"model.layers.{number // 1000}.mlp.experts.{number % 1000}.weight"


def make(data: Path, count: int) -> Path:
    """A folder for each of `SOURCES`. Each tensor is filled with its own number."""
    folder = data / f"scaling-{count}"
    seed = folder / "seed.safetensors"
    if not seed.exists():
        folder.mkdir(exist_ok=True)
        save_file({name_of(n): np.full((2, WIDTH // 2), n, "f4") for n in range(count)}, seed)
    for name, options in SOURCES.items():
        ckptio.convert(seed, folder / name, fsync=False, **options)
    return folder


def holds(checkpoint: ckptio.Checkpoint, count: int) -> bool:
    samples = range(0, count, count // 20)
    if len(checkpoint) != count or any((checkpoint[name_of(n)].to_numpy() != n).any() for n in samples):
        raise AssertionError(f"{checkpoint.url} does not hold the tensors that were written")
    return True


def convert(source: Path, scratch: Path) -> TemporaryDirectory:
    dest = TemporaryDirectory(dir=scratch)
    ckptio.convert(source, dest.name, fsync=False)
    return dest


def run(data: Path, tiny: bool) -> list[Row]:
    counts = {f"{count:,} tensors": count for count in ((100, 1000) if tiny else (50_000, 500_000))}
    folders = {label: make(data, count) for label, count in counts.items()}
    rows = []
    for name in SOURCES:
        rows += race(
            f"List {name}",
            {label: partial(ckptio.open, folder / name) for label, folder in folders.items()},
            lambda label, checkpoint: holds(checkpoint, counts[label]),
            rounds=2,
        )
    for name in ("safetensors", "torch"):
        rows += race(
            f"Convert {name} to safetensors",
            {label: partial(convert, folder / name, data) for label, folder in folders.items()},
            lambda label, dest: holds(ckptio.open(dest.name), counts[label]),
            rounds=1,
        )
    for row in rows:
        row.note = f"{row.seconds / counts[row.contender] * 1e6:.1f} µs a tensor"
    return rows


if __name__ == "__main__":
    main(run)
