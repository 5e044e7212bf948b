"""A stream of a tensor in compressed chunks of columns keeps to its memory, and decodes each chunk once."""

import tempfile
import tracemalloc
import zlib

import h5py
import numpy as np
import pytest

import ckptio

COLUMNS = np.random.default_rng(0).integers(0, 9, (5000, 32), "i4")
CHUNKS = 48


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("columns") / "model.h5"
    values = np.hstack([COLUMNS + number for number in range(CHUNKS)])[:, :-5].copy()
    with h5py.File(path, "w") as file:
        options = {"chunks": COLUMNS.shape, "compression": "gzip", "compression_opts": 1, "shuffle": True}
        file.create_dataset("w", data=values, **options)
    return path, values


def crc_of(tensor):
    crc = 0
    for chunk in ckptio.Checkpoint({"w": tensor}).chunks(memory="4MiB"):
        crc = zlib.crc32(chunk.data, crc)
    return crc


def test_memory_and_traffic(saved):
    path, values = saved
    checkpoint = ckptio.open(path)
    checkpoint["w"][:1, :1].to_numpy()  # for the imports
    tracemalloc.start()
    try:
        crc, peak = crc_of(checkpoint["w"]), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert crc == zlib.crc32(values)
    assert peak < values.nbytes * 0.7
    assert checkpoint.traffic.bytes < path.stat().st_size * 1.2


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w[700:3001],
        lambda w: w[100::3, 40:-40],
        lambda w: w[:1500].T,
        lambda w: w[list(range(2000, 0, -3))],
    ],
)
def test_parts(saved, edit):
    path, values = saved
    assert crc_of(edit(ckptio.open(path)["w"])) == zlib.crc32(np.ascontiguousarray(edit(values)))


def test_with_nowhere_to_spill(saved, tmp_path, monkeypatch):
    path, values = saved
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    assert crc_of(ckptio.open(path)["w"]) == zlib.crc32(values)
