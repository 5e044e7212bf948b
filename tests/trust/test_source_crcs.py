"""A source that fails its own CRCs does not convert into an output that verifies."""

import random
import zipfile
import zlib
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptio
from ckptio._core.blobs import Memory
from ckptio._core.dtypes import UINT8
from ckptio._core.nodes import Stored
from ckptio._stream.crcs import Crcs
from support.values import files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FLAT = torch.arange(90_000.0)
MATRIX = FLAT.reshape(300, 300)
SAVERS = {
    "plain": lambda path: torch.save({"w": MATRIX, "b": torch.ones(3)}, path),
    "transposed": lambda path: torch.save({"w": MATRIX.T}, path),
    "a part of a storage": lambda path: torch.save({"w": MATRIX[20:280]}, path),
    "views in several shards": lambda path: torch.save(dict(enumerate(MATRIX[1:].chunk(3))), path),
    "npz": lambda path: np.savez(path.open("wb"), w=MATRIX.numpy()),
    "deflated npz": lambda path: np.savez_compressed(
        path.open("wb"), w=np.random.default_rng(0).integers(256, size=9**6, dtype="u1")
    ),
    "dcp": lambda path: dcp.save({"w": MATRIX}, checkpoint_id=path),
}


def damage(path):
    path = next(path.glob("*.distcp")) if path.is_dir() else path
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "options", [{}, {"cast": "bfloat16", "memory": "64KiB"}, {"max_shard_size": 100_000}]
)
@pytest.mark.parametrize("kind", SAVERS)
def test_damage_is_refused(tmp_path, kind, options):
    SAVERS[kind](source := tmp_path / "m.bin")
    assert ckptio.convert(source, tmp_path / "good", strict=True, **options).status == "converted"
    damage(source)
    plan = ckptio.Plan.from_json(ckptio.plan(source, tmp_path / "out", **options).to_json())
    for _ in range(2):
        with pytest.raises(ckptio.FormatError, match=r"m\.bin.* fails its CRC"):
            plan.run()
    assert not {"model.safetensors", "model.safetensors.index.json"} & set(files_in(tmp_path / "out"))


def test_bulk_workers_check_too(tmp_path):
    for name in ("plain", "views in several shards"):
        SAVERS[name](tmp_path / name)
        damage(tmp_path / name)
    jobs = [(path, tmp_path / "out" / path.name) for path in tmp_path.iterdir()]
    reports = list(ckptio.convert_many(jobs, workers=1, max_shard_size=100_000))
    assert ["CRC" in report.error for report in reports] == [True, True]


def test_a_damaged_pickle_does_not_open(tmp_path):
    torch.save({"weight": MATRIX}, path := tmp_path / "m.pt")
    path.write_bytes(path.read_bytes().replace(b"weight", b"wejght"))
    with pytest.raises(ckptio.FormatError, match=r"data\.pkl' fails its CRC"):
        ckptio.open(path)


def test_a_storage_that_the_pickle_does_not_use_is_damage(tmp_path):
    torch.save({"weight": MATRIX}, path := tmp_path / "m.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("m/data/.DS_Store", b"no storage")
    assert list(ckptio.open(path)) == ["weight"]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("m/data/1", bytes(8))
    with pytest.raises(ckptio.FormatError, match="damaged: it holds 'm/data/1'"):
        ckptio.open(path)


def test_a_damaged_name_of_an_array_is_noticed(tmp_path):
    np.savez(path := tmp_path / "m.npz", weight=np.ones(3))
    path.write_bytes(b"wejght".join(path.read_bytes().rsplit(b"weight", 1)))
    with pytest.raises(ckptio.FormatError, match=r"'wejght\.npy' for member 'weight\.npy'"):
        ckptio.open(path)


def test_what_the_store_copies_is_said_to_be_unchecked(tmp_path, bucket):
    torch.save({"w": torch.ones(5_000_000)}, tmp_path / "m.pt")
    source, options = bucket.upload(tmp_path / "m.pt", "m.pt"), bucket.s3.options
    stores = {"source_options": options, "dest_options": options, "strict": True}
    (warning,) = ckptio.convert(source, bucket.url("copied"), **stores).warnings
    assert "not checked against the source's CRCs" in warning
    assert not ckptio.convert(source, bucket.url("streamed"), server_copy=False, **stores).warnings


@pytest.mark.parametrize("seed", range(20))
def test_reads_in_any_order_give_zlibs_crc(seed):
    chance = random.Random(seed)
    blob = Memory(chance.randbytes(1000))
    ranges = [Stored(UINT8, (300,), blob, start) for start in (650, 10, 310)]
    cuts = sorted({0, 1000, *chance.choices(range(1000), k=seed)})
    reads, crcs = [*pairwise(cuts)] * 2, Crcs([(node, "crc32") for node in ranges])
    for start, stop in chance.sample(reads, len(reads)):
        crcs.see(blob, start, blob.data[start:stop])
    for number, node in enumerate(ranges):
        assert crcs.runs(number) == [(0, 300, zlib.crc32(blob.data[node.offset :][:300]))]
