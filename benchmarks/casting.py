"""The cast kernel alone, on one thread, into memory that is already mapped."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Row, main, race
from ckptio._core.dtypes import DTYPES, FLOAT32
from ckptio._ops.cast import cast


def _race(values: torch.Tensor, dtype: str) -> list[Row]:
    theirs = torch.ones(len(values)).to(getattr(torch, dtype))
    ours = np.ones(len(values), f"u{theirs.itemsize}")
    return race(
        f"Cast 256 MB of float32 to {dtype}, one thread",
        {
            "ckptio": partial(cast, values.numpy().view(np.uint32), FLOAT32, ours, DTYPES[dtype]),
            "torch": partial(theirs.copy_, values),
        },
        lambda name, _: (ours if name == "ckptio" else theirs.view(torch.uint8).numpy()).tobytes(),
        rounds=7,
    )


def run(data: Path, tiny: bool) -> list[Row]:
    values, threads = torch.randn(1000 if tiny else 64_000_000), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [
            row
            for dtype in ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
            for row in _race(values, dtype)
        ]
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    main(run)
