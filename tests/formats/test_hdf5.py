"""HDF5 files give what h5py reads from them."""

import ctypes
import json
import pickle
import tarfile
import zlib

import h5py
import ml_dtypes
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t

import ckptio

VERSIONS = ["earliest", "latest"]
VALUES = np.random.default_rng(0).normal(size=(11, 13, 5)).astype("f4")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def assert_as_h5py(path, where=None):
    checkpoint, expected = ckptio.open(where or path), {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, each: expected.update({name: each[...]} if hasattr(each, "shape") else {})
        )
    assert checkpoint.keys() == expected.keys()
    for name, values in expected.items():
        found = checkpoint[name].to_numpy()
        assert (found.dtype.name, found.shape) == (values.dtype.name, values.shape), name
        assert found.tobytes() == values.astype(found.dtype).tobytes(), name
    return checkpoint


def creation(*calls):
    settings = h5p.create(h5p.DATASET_CREATE)
    for name, *arguments in calls:
        getattr(settings, f"set_{name}")(*arguments)
    return settings


@pytest.mark.parametrize("version", VERSIONS)
def test_every_dtype_in_every_kind_of_storage(path, version):
    with h5py.File(path, "w", libver=version) as file:
        for code in [
            "?",
            *(
                order + code
                for order in "<>"
                for code in ["i1", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16"]
            ),
        ]:
            values = (abs(VALUES[0]) * 9 + (1j if "c" in code else 0)).astype(code)
            group, fill = file.create_group(code), values[1, 1]
            group["contiguous"], group["scalar"], group["empty"] = (
                values,
                values[0, :1].reshape(()),
                values[:0],
            )
            group.create_dataset("compact", data=values, dcpl=creation(("layout", h5d.COMPACT)))
            group.create_dataset("zeros", (3, 2), code)
            group.create_dataset("filled", (3, 2), code, fillvalue=fill)
            group.create_dataset("filled scalar", (), code, fillvalue=fill)
            options = {"chunks": (4, 3), "compression": "gzip", "shuffle": True, "fletcher32": True}
            group.create_dataset("chunked", (13, 5), code, fillvalue=fill, **options)[5:] = values[5:]
    assert_as_h5py(path)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("user_block", [None, 512])
def test_every_chunk_index_with_edges_and_holes(path, version, user_block):
    chance = np.random.default_rng(1)
    limits = [None, (20, 20, 20), (None, 13, 5), (11, None, 5), (12, 17, None), (None, None, 5)]
    with h5py.File(path, "w", libver=version, userblock_size=user_block) as file:
        for number, maxshape in enumerate(limits):
            for name, options in {
                "plain": {},
                "gzip": {"compression": "gzip"},
                "sum": {"fletcher32": True},
            }.items():
                options |= {"chunks": (3, 4, 2), "maxshape": maxshape, "fillvalue": 1.5}
                file.create_dataset(f"{number}/{name}/full", data=VALUES, **options)
                holes = file.create_dataset(f"{number}/{name}/holes", VALUES.shape, "f4", **options)
                for _ in range(9):
                    holes[tuple(chance.integers(VALUES.shape))] = chance.normal()
        options = {"chunks": (1, 1), "maxshape": (2, None), "dtype": "f4"}
        file.create_dataset("first row", (2, 9), **options)[0, :4] = [1, 2, 3, 4]
        file.create_dataset("single", data=VALUES, chunks=VALUES.shape, compression="gzip")
        file.create_dataset("larger than it", data=VALUES[0], chunks=(20, 20), maxshape=(None, None))
        file.create_dataset(
            "implicit", data=VALUES, chunks=(3, 4, 2), dcpl=creation(("alloc_time", h5d.ALLOC_TIME_EARLY))
        )
        file.create_dataset("paged", data=np.arange(2500, dtype="u2"), chunks=(2,))
        file.create_dataset("shrunk", data=VALUES, chunks=(3, 4, 2)).resize((4, 9, 5))
    checkpoint = assert_as_h5py(path)
    np.testing.assert_array_equal(checkpoint["0/gzip/full"][9:2:-2, 3:].to_numpy(), VALUES[9:2:-2, 3:])


def test_filters_in_any_order_on_large_and_odd_chunks(path):
    orders = [
        ["fletcher32", "shuffle", "deflate"],
        ["deflate", "shuffle"],
        ["shuffle"],
        ["deflate", "fletcher32"],
    ]
    with h5py.File(path, "w") as file:
        for order in orders:
            for code, count in (("u1", 7), ("f8", 150_001), ("u2", 9)):
                values = (
                    np.full(count + 2, 0xFFFF, code) if code == "u2" else np.arange(count + 2).astype(code)
                )
                settings = creation(("chunk", (count,)), *((name,) for name in order))
                name, space = f"{order} {code}".encode(), h5s.create_simple(values.shape)
                h5d.create(file.id, name, h5t.py_create(code), space, settings).write(
                    h5s.ALL, h5s.ALL, values
                )
    assert_as_h5py(path)


def test_a_chunk_that_passed_a_filter_by(path):
    values = np.arange(8, dtype="i4")
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("w", (8,), "i4", chunks=(4,), compression="gzip", shuffle=True)
        dataset.id.write_direct_chunk((0,), zlib.compress(values[:4].tobytes()), filter_mask=1)
        dataset.id.write_direct_chunk((4,), values[4:].tobytes(), filter_mask=3)
    np.testing.assert_array_equal(ckptio.open(path)["w"].to_numpy(), values)


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("count", [8, 600_000])
def test_checksums_are_checked_even_where_a_chunk_overhangs(path, options, count):
    with h5py.File(path, "w") as file:
        chunk = file.create_dataset(
            "w", data=np.ones(count + 1, "f4"), chunks=(count,), **options
        ).id.get_chunk_info(1)
    data = bytearray(path.read_bytes())
    data[chunk.byte_offset + chunk.size - 1] ^= 1
    path.write_bytes(data)
    tensor = ckptio.open(path)["w"]
    assert tensor[:count].to_numpy().sum() == count
    with pytest.raises(ckptio.FormatError, match="damaged"):
        tensor.to_numpy()


@pytest.mark.parametrize(
    ("name", "size"), [("model.bin", 512), ("model.bin", 1 << 17), ("model.h5", 1 << 19)]
)
def test_user_blocks(tmp_path, name, size):
    with h5py.File(tmp_path / name, "w", userblock_size=size) as file:
        file["w"] = VALUES
        file.create_dataset("never written", (2,), "f4")
    assert_as_h5py(tmp_path / name)


def test_a_file_inside_a_tar_is_not_taken_for_one_after_a_user_block(path, tmp_path):
    with h5py.File(path, "w") as file:
        file["w"] = VALUES
    with tarfile.open(tmp_path / "all.bin", "w", format=tarfile.USTAR_FORMAT) as tar:
        tar.add(path, "model.h5")
    with pytest.raises(ckptio.FormatError, match="not a hdf5 file"):
        ckptio.open(tmp_path / "all.bin", format="hdf5")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_opaque_values_have_the_type_that_their_attribute_names(path, dtype):
    values = VALUES.astype(getattr(ml_dtypes, dtype))
    with h5py.File(path, "w") as file:
        file["named"] = file["unnamed"] = file["misnamed"] = values
        file["layers/dense/vars/0"] = values  # Keras leaves its float8 unnamed.
        file["named"].attrs["dtype"], file["misnamed"].attrs["dtype"] = dtype, "float64"
    checkpoint = ckptio.open(path)
    assert checkpoint["named"].dtype == checkpoint["layers/dense/vars/0"].dtype == dtype
    assert checkpoint["named"].to_numpy(raw=True).tobytes() == values.tobytes()
    assert checkpoint.skipped.keys() == {"unnamed", "misnamed"}


def test_types_that_h5py_would_convert_are_not_taken_for_what_it_makes_of_them(path):
    brain, narrow, biased = h5t.IEEE_F32LE.copy(), h5t.STD_I16LE.copy(), h5t.IEEE_F32LE.copy()
    brain.set_fields(15, 7, 8, 0, 7)
    brain.set_size(2)
    narrow.set_precision(12)
    biased.set_ebias(100)
    with h5py.File(path, "w") as file:
        for name, kind in {b"brain": brain, b"narrow": narrow, b"biased": biased}.items():
            h5d.create(file.id, name, kind, h5s.create_simple((2,))).write(
                h5s.ALL, h5s.ALL, np.array([-1.5, 2])
            )
        file["records"] = np.zeros(2, [("a", "f4"), ("b", "f4")])
        file.create_dataset("lzf", data=VALUES, compression="lzf")
        file.create_dataset("choices", data=[1, 0], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "i2"))
    checkpoint = ckptio.open(path)
    assert {name: (each.dtype, each.to_numpy().tolist()) for name, each in checkpoint.items()} == {
        "brain": ("bfloat16", [-1.5, 2]),
        "choices": ("int16", [1, 0]),
    }
    assert checkpoint.skipped.keys() == {"narrow", "biased", "records", "lzf"}
    assert "'lzf'" in checkpoint.skipped["lzf"]


@pytest.mark.parametrize("version", VERSIONS)
def test_links_inside_the_file_are_ties_and_loops_end(path, version):
    with h5py.File(path, "w", libver=version) as file:
        file["a/w"] = VALUES
        file["a/hard"], file["a/self"], file["a/root"], file["b"] = file["a/w"], file["a"], file, file["a"]
        for name, target in {
            "absolute": "/a//w",
            "chain": "b/./near",
            "a/near": "w",
            "gone": "x",
            "round": "round",
        }.items():
            file[name] = h5py.SoftLink(target)
    checkpoint = ckptio.open(path)
    assert checkpoint.keys() == {
        "absolute",
        "chain",
        *(f"{a}/{b}" for a in "ab" for b in ("w", "hard", "near")),
    }
    assert len({tensor._node for tensor in checkpoint.values()}) == 1
    np.testing.assert_array_equal(checkpoint["chain"].to_numpy(), VALUES)
    assert checkpoint.skipped.keys() == {"gone", "round"}


def test_names_and_attributes(path):
    with h5py.File(path, "w") as file:
        for name in ("layers\\dense/vars/0", "größe", b"caf\xe9"):
            file[name] = 1.0
        file["words"], file["nothing"], file["type"] = ["a", "b"], h5py.Empty("f4"), np.dtype("f4")
        config = '{"function": "__import__(1)"}' * 300
        file.attrs.update({"config": np.bytes_(config), "names": ["a", "é"], "none": [], "loss": np.nan})
        file.attrs.update({"odd": np.bytes_(b"\xff"), "empty": h5py.Empty("f4"), "pointer": file.ref})
        file["größe"].attrs.update({"grid": np.eye(2, dtype="u1"), "on": True, "z": 1j})
    checkpoint = ckptio.open(path)
    assert checkpoint.keys() == {"layers\\dense/vars/0", "größe", "caf\\xe9"}
    assert not checkpoint.skipped
    assert checkpoint.metadata == {
        "config": config,
        "names": ["a", "é"],
        "none": [],
        "loss": "NaN",
        "odd": "\\xff",
        "empty": None,
        "größe@grid": [[1, 0], [0, 1]],
        "größe@on": True,
        "größe@z": "1j",
        "words": "<text of shape (2,)>",
    }
    with h5py.File(path, "a") as file:
        file["caf\\xe9"] = 2.0
    with pytest.raises(ckptio.FormatError, match="both spelled"):
        ckptio.open(path)


def test_a_plan_is_stored_and_runs(path, tmp_path):
    with h5py.File(path, "w") as file:
        file["plain"], file["big"], file["empty"] = VALUES, VALUES.astype(">f8"), VALUES[:0]
        file.create_dataset("compact", data=VALUES, dcpl=creation(("layout", h5d.COMPACT)))
        options = {"chunks": (4, 4, 4), "compression": "gzip", "shuffle": True, "fillvalue": 3}
        file.create_dataset("chunked", VALUES.shape, "f4", **options)[5:] = VALUES[5:]
    plan = ckptio.plan(path, tmp_path / "out.safetensors")
    pickle.loads(pickle.dumps(ckptio.Plan.from_json(plan.to_json()))).run()
    assert_as_h5py(path, tmp_path / "out.safetensors")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("chunks", [None, (1 << 14,)])
def test_listing_over_http_takes_little_of_the_file_in_few_rounds(path, web, monkeypatch, version, chunks):
    from ckptio._storage.store import File

    early = creation(
        ("alloc_time", h5d.ALLOC_TIME_EARLY), ("fill_time", h5d.FILL_TIME_NEVER)
    )  # a sparse file
    with h5py.File(path, "w", libver=version) as file:
        for number in range(200):
            file.create_dataset(f"layer_{number}/vars/0", (1 << 19,), "f4", chunks=chunks, dcpl=early)[-1] = (
                number
            )
            file[f"layer_{number}/vars"].attrs["name"] = f"dense_{number}"
    rounds, read_many = [], File.read_many
    monkeypatch.setattr(
        File, "read_many", lambda self, ranges: rounds.append(ranges) or read_many(self, ranges)
    )
    checkpoint = ckptio.open(web.url("model.h5"))
    assert len(rounds) < 16
    assert sum(length for ranges in rounds for _, length in ranges) < path.stat().st_size / 100
    assert len(checkpoint) == 200
    assert checkpoint.metadata == ckptio.open(path).metadata
    assert [checkpoint[f"layer_{n}/vars/0"][-1].to_numpy() for n in (7, 199)] == [7, 199]


def keras_shards(folder):
    for number, names in enumerate([["layers/a/vars/0", "layers/b/vars/0"], ["layers/b/vars/1"]]):
        with h5py.File(folder / f"model_{number:05}.weights.h5", "w") as file:
            file.update({name: np.float32(len(names)) for name in names})
            if not number:
                file.create_group("vars").attrs["name"] = "model"
    first, second = "model_00000.weights.h5", "model_00001.weights.h5"
    index = {"metadata": {}, "weight_map": {"/layers/a/vars": first, "/layers/b/vars": [first, second]}}
    (folder / "model.weights.json").write_text(json.dumps(index))
    return folder / "model.weights.json"


def test_keras_shards_open_by_their_index(tmp_path, web):
    index = keras_shards(tmp_path)
    for where in (index, tmp_path, web.url(index.name)):
        found = ckptio.open(where).to_numpy()
        assert found == {"layers/a/vars/0": 2, "layers/b/vars/0": 2, "layers/b/vars/1": 1}
    (tmp_path / "model_00001.weights.h5").unlink()
    with pytest.raises(ckptio.FormatError, match="missing"):
        ckptio.open(index)


def test_one_keras_shard_is_not_a_model_but_an_epochs_file_is(tmp_path):
    keras_shards(tmp_path).unlink()
    for shard in sorted(tmp_path.glob("*.h5")):
        with pytest.raises(ckptio.DoubtError, match="one shard"):
            ckptio.convert(shard, tmp_path / "out.safetensors")
    epoch = (tmp_path / "model_00000.weights.h5").rename(tmp_path / "epoch_00010.weights.h5")
    ckptio.convert(epoch, tmp_path / "out.safetensors")
    assert len(ckptio.open(tmp_path / "out.safetensors")) == 2


def test_the_index_of_transformers_has_the_scopes_that_its_shards_lack(tmp_path):
    stored = {
        "tf_bert/bert/dense/kernel:0": "bert/dense/kernel:0",
        "model.shared/weight:0": "model.shared/weight:0",
    }
    weight_map = {name: f"tf_model-{number:05}-of-00002.h5" for number, name in enumerate(stored, 1)}
    for name, shard in weight_map.items():
        with h5py.File(tmp_path / shard, "w") as file:
            file[stored[name]] = VALUES
    (tmp_path / "tf_model.h5.index.json").write_text(json.dumps({"weight_map": weight_map}))
    checkpoint = ckptio.open(tmp_path)
    assert checkpoint.keys() == set(stored.values())
    assert checkpoint.metadata == {"bert/dense/kernel:0@variable": "tf_bert/bert/dense/kernel:0"}


@pytest.mark.parametrize("option", [0, 2])
def test_edge_chunks_that_skip_the_filters(path, option):
    shuffle, gzip, checksum = ("shuffle",), ("deflate", 1), ("fletcher32",)
    with h5py.File(path, "w", libver="latest") as file:
        for filters in [shuffle], [gzip], [checksum], [shuffle, gzip, checksum]:
            for chunks, most in ((4, 13, 2), None), ((4, 4, 5), (11, None, 5)), ((12, 13, 5), (12, 13, 5)):
                settings = creation(("chunk", chunks), *filters)
                assert ctypes.CDLL(h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), option) == 0
                limits = most and tuple(each or h5s.UNLIMITED for each in most)
                space, name = h5s.create_simple(VALUES.shape, limits), f"{filters} {chunks}".encode()
                h5d.create(file.id, name, h5t.IEEE_F32LE, space, settings).write(h5s.ALL, h5s.ALL, VALUES)
    assert len(assert_as_h5py(path)) == 12
