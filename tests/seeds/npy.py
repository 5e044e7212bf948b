"""npy files of each version, order and kind."""

from pathlib import Path

import numpy as np


def write(folder: Path) -> list[Path]:
    paths = []
    for name, array, version in [
        ("plain", np.arange(6, dtype="f4").reshape(2, 3), (1, 0)),
        ("fortran", np.arange(24, dtype=">i2").reshape(2, 3, 4).T, (2, 0)),
        ("scalar", np.array(1j), (3, 0)),
        ("empty", np.empty((0, 2), bool), (1, 0)),
        ("records", np.zeros(2, [("a", "u1")]), (1, 0)),
    ]:
        paths.append(folder / f"{name}.npy")
        with paths[-1].open("wb") as file:
            np.lib.format.write_array(file, array, version)
    return paths
