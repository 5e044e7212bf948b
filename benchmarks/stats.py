"""`stats()` beside loading with safetensors and computing the same in torch."""

import sys
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import save_file

import ckptio
from benchmarks.harness import Row, main, process, race

MEMORY = 64 << 20
MOMENTS, EXACT = ("mean", "std", "l2"), ("min", "max", "zeros", "nans", "infs", "hash")


def make(path: Path, dtype: torch.dtype, tiny: bool) -> Path:
    """A transformer's mix of one large table, matrices and small vectors."""
    if not path.exists():
        width, layers = (64, 2) if tiny else (2048, 8)
        shapes = {"embed": (16 * width, width)}
        for layer in range(layers):
            parts = {"qkv": (3 * width, width), "up": (4 * width, width), "norm": (width,)}
            shapes |= {f"layers.{layer}.{part}": shape for part, shape in parts.items()}
        random = torch.Generator().manual_seed(0)
        tensors = {
            name: (torch.randn(shape, generator=random) / 50).to(dtype) for name, shape in shapes.items()
        }
        save_file(tensors, partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path


def with_ckptio(path: Path) -> dict[str, dict]:
    with ckptio.open(path) as checkpoint:
        return {row["name"]: row for row in checkpoint.stats(memory=MEMORY, progress=False).to_pylist()}


def with_torch(path: Path, accumulator: torch.dtype) -> dict[str, dict]:
    """A tensor at a time, with no search for NaN unless the extremes show one."""
    rows = {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name)
            row = {"hash": xxhash.xxh3_128_hexdigest(tensor.view(torch.uint8).numpy()), "nans": 0, "infs": 0}
            low, high = tensor.aminmax()
            if not (low.isfinite() and high.isfinite()):
                row |= {"nans": int(tensor.isnan().sum()), "infs": int(tensor.isinf().sum())}
                tensor = tensor[tensor.isfinite()]
                low, high = tensor.aminmax()
            wide = tensor.to(accumulator).view(-1)
            mean, squares = float(wide.mean()), float(wide @ wide)
            rows[name] = row | {
                "min": float(low),
                "max": float(high),
                "mean": mean,
                "std": (squares / len(wide) - mean**2) ** 0.5,
                "l2": squares**0.5,
                "zeros": len(wide) - int(tensor.count_nonzero()),
            }
    return rows


def speed(path: Path, job: str) -> list[Row]:
    expected = with_ckptio(path)

    def digest(contender: str, rows: dict[str, dict]) -> object:
        tolerance = 1e-2 if "float32" in contender else 1e-9
        for name, row in rows.items():
            ours, theirs = ([each[key] for key in MOMENTS] for each in (expected[name], row))
            np.testing.assert_allclose(theirs, ours, rtol=tolerance, atol=tolerance * 1e-3)
        return {name: [row[key] for key in EXACT] for name, row in rows.items()}

    contenders = {
        "ckptio": lambda: with_ckptio(path),
        "safetensors, torch in float64": lambda: with_torch(path, torch.float64),
        "safetensors, torch in float32 (less exact)": lambda: with_torch(path, torch.float32),
    }
    return race(job, contenders, digest)


def memory(path: Path, other: Path) -> list[Row]:
    """Whole processes. What one small tensor takes is the interpreter and its imports."""
    ckptio_command = sys.executable, "-m", "ckptio"
    idle = process(*ckptio_command, "stats", path, "layers.0.norm").peak
    rows = []
    for command, status in [(("stats", path), 0), (("diff", path, other), 1)]:
        usage = process(*ckptio_command, *command, "--memory", MEMORY, status=status)
        if usage.peak - idle > MEMORY:
            raise AssertionError(f"{command[0]} took {usage.peak - idle:,} bytes of a budget of {MEMORY:,}")
        note = f"{(usage.peak - idle) / 1e6:.0f} MB above idle, of a budget of {MEMORY / 1e6:.0f} MB"
        rows.append(Row(f"{command[0]}, whole process", "ckptio", usage.seconds, usage.cpu, usage.peak, note))
    return rows


def run(data: Path, tiny: bool) -> list[Row]:
    paths = {
        name: make(data / f"stats-{name}.safetensors", getattr(torch, name), tiny)
        for name in ("bfloat16", "float32")
    }
    rows = [
        row
        for name, path in paths.items()
        for row in speed(path, f"stats of {path.stat().st_size / 1e6:,.0f} MB of {name}")
    ]
    return rows + memory(*paths.values())


if __name__ == "__main__":
    main(run)
