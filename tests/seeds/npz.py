"""npz files, stored and deflated."""

from pathlib import Path

import numpy as np


def write(folder: Path) -> list[Path]:
    arrays = {
        "a/b": np.arange(6, dtype="f2").reshape(2, 3),
        "fortran": np.arange(6, dtype=">u4").reshape(2, 3).T,
        "objects": np.array([None]),
    }
    np.savez(folder / "stored.npz", **arrays)
    np.savez_compressed(folder / "deflated.npz", **arrays)
    return [folder / "stored.npz", folder / "deflated.npz"]
