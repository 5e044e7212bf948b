"""Every readable format to every writable one, from every store, read back by the target's own library."""

import json
import struct
from collections import defaultdict

import gguf
import h5py
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

import ckptio
from ckptio._formats import registry
from seeds import arrow, flax, mila, tensorflow
from seeds.dcp import save_alone, save_rank
from seeds.parquet import chunk_table
from seeds.torch_zip import rezip
from support.values import assert_same, files_in
from support.web import serving

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot hold the metadata")

RANDOM = np.random.default_rng(0)
# Dtypes that every format has. The first is longer than the head that is fetched with a header.
ARRAYS = {
    "tensor": RANDOM.standard_normal((300, 256), "f4"),
    "layers.0.half": RANDOM.standard_normal((3, 1, 5)).astype("f2"),
    "layers.0.bytes": RANDOM.integers(-128, 128, 7, "i1"),
    "ids": RANDOM.integers(-(2**31), 2**31, (2, 3, 2, 2), "i4"),
}
TENSORS = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}


def save_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    for name, array in ARRAYS.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_deflated(path):
    torch.save(TENSORS, path.with_suffix(".stored"))
    rezip(path.with_suffix(".stored"), path, compression=8)


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        for name, array in ARRAYS.items():
            file.create_dataset(name, data=array, compression="gzip", shuffle=True)


def save_ranks(path):
    for rank in 0, 1:
        halves = {
            name: (t.chunk(2)[rank].clone(), [rank * len(t.chunk(2)[0])]) for name, t in TENSORS.items()
        }
        save_rank(path, rank + 1, {n: (t, at + [0] * (t.ndim - 1)) for n, (t, at) in halves.items()})


# Each is written by its own library. A name starts with that of its format.
SOURCES = {
    "safetensors.safetensors": lambda path: safetensors.numpy.save_file(ARRAYS, path),
    "mila.bin": lambda path: path.write_bytes(mila.build(ARRAYS)),
    "torch.pt": lambda path: torch.save(TENSORS, path),
    "torch.legacy.pt": lambda path: torch.save(TENSORS, path, _use_new_zipfile_serialization=False),
    "torch.deflated.pt": save_deflated,
    "gguf.gguf": save_gguf,
    "npy.npy": lambda path: np.save(path, np.asfortranarray(ARRAYS["tensor"])),
    "npz.npz": lambda path: np.savez(path, **ARRAYS),
    "npz.deflated.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "hdf5.h5": save_hdf5,
    "flax.msgpack": lambda path: path.write_bytes(
        msgspec.msgpack.encode({n: flax.array(a) for n, a in ARRAYS.items()})
    ),
    "tensorflow.ckpt.index": lambda path: tensorflow.save_bundle(path.with_suffix(""), ARRAYS),
    "dcp": lambda path: save_alone(path, TENSORS),
    "dcp.ranks": save_ranks,
    "parquet.parquet": lambda path: pq.write_table(chunk_table(ARRAYS, 10_000), path),
    "arrow.arrow": lambda path: arrow.save(chunk_table(ARRAYS, 10_000), path, "zstd"),
}


def load_rows(table):
    data, described = defaultdict(bytes), {}
    for row in table.sort_by("offset").to_pylist():
        data[row["name"]] += row["data"]
        described[row["name"]] = row["dtype"], row["shape"]
    return {
        name: np.frombuffer(data[name], dtype).reshape(shape) for name, (dtype, shape) in described.items()
    }


def load_mila(path):
    """Mila's reader is in C++, so this follows its steps."""
    arrays = {}
    with path.open("rb") as file:

        def take(layout):
            return struct.unpack(layout, file.read(struct.calcsize(layout)))

        magic, version, count, length = take("<4I")
        assert (magic, version, type(json.loads(file.read(length)))) == (0x4D494C41, 1, dict)
        for _ in range(count):
            name, code, rank = take(f"<{take('<I')[0]}sII")
            *shape, offset, size = take(f"<{rank}IQQ")
            data = path.read_bytes()[offset : offset + size]
            arrays[name.decode()] = np.frombuffer(data, mila.DTYPES[code]).reshape(shape)
    return arrays


TARGETS = {
    "safetensors": safetensors.numpy.load_file,
    "mila": load_mila,
    "torch": lambda path: torch.load(path, weights_only=True, mmap=True),
    "gguf": lambda path: {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors},
    "npz": lambda path: dict(np.load(path)),
    "parquet": lambda path: load_rows(pq.read_table(path)),
    "arrow": lambda path: load_rows(pa.ipc.open_file(path).read_all()),
}


def expected(source):
    return {"tensor": ARRAYS["tensor"]} if source == "npy.npy" else ARRAYS


def load(folder, to):
    paths = sorted(folder.glob(f"*{registry.named(to).writer.extension}"))
    return {name: value for path in paths for name, value in TARGETS[to](path).items()}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, save in SOURCES.items():
        save(folder / name)
    return folder


@pytest.fixture(scope="module", params=["http", pytest.param("s3", marks=pytest.mark.heavy)])
def remote(request, sources):
    """The address of the sources, and the options that reach it."""
    if request.param == "http":
        with serving(sources) as server:
            yield server.url(), {}
    else:
        s3 = request.getfixturevalue("s3")
        yield s3.new_bucket().upload(sources, "top") + "/", s3.options


def test_no_format_is_left_out():
    own_files = (
        "pt2",
        "onnx",
        "zero",
        "fsdp",
        "meta",
        "orbax",
        "archive",
    )  # These have test files of their own.
    built_in = [registry.named(name) for name in registry._BUILT_IN if name not in own_files]
    assert {name.partition(".")[0] for name in SOURCES} == {format.name for format in built_in}
    assert TARGETS.keys() == {format.name for format in built_in if format.writer}


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("source", SOURCES)
def test_conversion(sources, tmp_path, source, to):
    ckptio.convert(sources / source, tmp_path, to=to, max_shard_size="100KB", fsync=False)
    assert_same(load(tmp_path, to), expected(source))
    assert ckptio.verify(tmp_path, deep=True).ok
    assert set(ckptio.diff(sources / source, tmp_path)["status"].to_pylist()) <= {"equal"}


@pytest.mark.parametrize("source", SOURCES)
def test_reading_from_a_remote_store(remote, source):
    root, options = remote
    if source == "dcp.ranks" and root.startswith("http"):
        # Only a listing can say how many ranks there were.
        with pytest.raises(ckptio.StorageError, match="none of the usual names"):
            ckptio.open(root + source)
        return
    with ckptio.open(root + source, storage_options=options) as checkpoint:
        assert checkpoint.format == source.partition(".")[0]
        assert_same(load_rows(checkpoint.batches(batch_size="50KB").read_all()), expected(source))
        assert np.array_equal(checkpoint["tensor"][290:, ::-3].to_numpy(), ARRAYS["tensor"][290:, ::-3])


@pytest.mark.parametrize("to", TARGETS)
def test_writing_to_s3_gives_the_same_bytes(sources, bucket, tmp_path, to):
    options = {"to": to, "max_shard_size": "100KB"}
    ckptio.convert(sources / "torch.pt", tmp_path / "local", **options)
    ckptio.convert(sources / "torch.pt", bucket.url("out"), dest_options=bucket.s3.options, **options)
    assert files_in(bucket.download("out", tmp_path / "fetched")) == files_in(tmp_path / "local")
    assert_same(ckptio.open(bucket.url("out"), storage_options=bucket.s3.options), ARRAYS)


@pytest.mark.parametrize("to", TARGETS)
def test_metadata_is_carried_or_reported(tmp_path, to):
    source = tmp_path / "m.safetensors"
    safetensors.numpy.save_file(ARRAYS, source, {"format": "pt", "licence": "mit"})
    warnings = ckptio.convert(source, tmp_path / "out", to=to).warnings
    if to in ("torch", "npz"):
        assert list(warnings) == [f"{to} cannot hold the metadata 'licence', which is left out"]
    else:
        assert (len(warnings), ckptio.open(tmp_path / "out").metadata["licence"]) == (to == "gguf", "mit")
