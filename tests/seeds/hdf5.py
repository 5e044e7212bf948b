"""HDF5 files in the oldest and the newest layout, with each kind of storage, link and attribute."""

from pathlib import Path

import h5py
import numpy as np


def write(folder: Path) -> list[Path]:
    values = np.arange(35, dtype="f4").reshape(5, 7)
    for version, user_block in (("earliest", None), ("latest", 512)):
        with h5py.File(folder / f"{version}.h5", "w", libver=version, userblock_size=user_block) as file:
            file.attrs.update({"config": '{"layers": []}', "names": np.array([b"a", b"bc"]), "rate": 0.5})
            file["layer/plain"], file["layer/flag"], file["text"] = values.astype(">i2"), True, "words"
            file["complex"], file["opaque"] = values[0].astype("c8"), np.zeros(3, "V2")
            file["opaque"].attrs["dtype"] = "bfloat16"
            file["layer/tied"], file["layer/loop"] = file["complex"], file["layer"]
            file["soft"] = h5py.SoftLink("layer/plain")
            file.create_dataset("packed", data=values, chunks=(3, 4), compression="gzip", shuffle=True)
            file.create_dataset("checked", data=values, chunks=(4, 7), maxshape=(None, 7), fletcher32=True)
            holes = file.create_dataset(
                "holes", (5, 7), "f2", chunks=(2, 2), maxshape=(None, None), fillvalue=2
            )
            holes[2, 2] = 1
            compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            compact.set_layout(h5py.h5d.COMPACT)
            file.create_dataset("compact", data=values[0], dcpl=compact)
    return [folder / "earliest.h5", folder / "latest.h5"]
