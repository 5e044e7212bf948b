"""Models in a tar, a gzipped tar and two zips."""

import zipfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from support.archives import write_tar, write_zip


def write(folder: Path) -> list[Path]:
    members = {"m/config.json": b"{}", "m/model.safetensors": save({"w": np.arange(4.0)}), "é" * 60: b"x"}
    return [
        write_tar(folder / "m.nemo", {".": None, **members}),
        write_tar(folder / "model.tar.gz", members, "w:gz"),
        write_zip(folder / "stored.zip", members),
        write_zip(folder / "deflated.zip", members, zipfile.ZIP_DEFLATED),
    ]
