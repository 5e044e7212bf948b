"""Flax's msgpack files and Orbax's folders."""

import hashlib
import json
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zstandard
from msgspec.msgpack import Ext, encode

import ckptio
from seeds import orbax
from seeds.flax import array, chunked

FLAX = ["state.ckpt", "tree.msgpack"]
ORBAX = [
    "ocdbt2",
    "ocdbt3",
    "folders2",
    "folders3",
    "uncompressed",
    "options2",
    "options3",
    "inline3",
    "deep",
]
ONE_ARRAY = orbax.tree({("w",): "jax.Array"})
BYTES = orbax.VALUES.tobytes()


@pytest.fixture
def sample(tmp_path):
    """Unpacks one of the samples that the real libraries wrote, and gives its path."""

    def sample(name):
        with zipfile.ZipFile(Path(__file__).with_name("jax_samples") / "samples.zip") as archive:
            archive.extractall(tmp_path, [each for each in archive.namelist() if each.startswith(name)])
        return tmp_path / name

    return sample


@pytest.fixture
def folder_of(tmp_path):
    def folder_of(files):
        orbax.save(tmp_path / "ckpt", files)
        return tmp_path / "ckpt"

    return folder_of


def read(place, **options):
    with ckptio.open(place, **options) as ckpt:
        return {
            f"{n}|{each.dtype}|{each.shape}": each.to_numpy(raw=True).tobytes() for n, each in ckpt.items()
        }


def saved(path):
    with np.load(f"{path}.npz") as arrays:
        return {key: arrays[key].tobytes() for key in arrays}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", [*FLAX, *ORBAX, "run/1"])
def test_what_was_saved_is_read_from_disk_and_over_http(name, sample, web):
    path = sample(name)
    assert read(path) == read(web.url(name)) == saved(path)


@pytest.mark.filterwarnings("ignore:torch cannot hold the metadata")
@pytest.mark.parametrize("name", ["tree.msgpack", "ocdbt2", "ocdbt3", "folders3", "options2", "inline3"])
def test_a_plan_is_stored_pickled_and_run(name, sample, tmp_path):
    path = sample(name)
    plan = ckptio.plan(path, tmp_path / "out.pt")
    pickle.loads(pickle.dumps(ckptio.Plan.from_json(plan.to_json()))).run()
    assert read(tmp_path / "out.pt") == saved(path)


@pytest.mark.parametrize("name", ["options2", "options3"])
def test_slices_of_chunked_arrays(name, sample):
    path = sample(name)
    whole = np.frombuffer(next(iter(saved(path).values())), "i2").reshape(5, 7, 3)
    for tensor in pickle.loads(pickle.dumps(ckptio.open(path))).values():
        assert np.array_equal(tensor[1:, ::-2, 1].to_numpy(), whole[1:, ::-2, 1])


def test_plain_values_are_metadata(sample):
    flax = {"list": {"1": 5}, "epoch": 3, "z": "(1+2j)", "loss": "NaN", "note": "é", "none": None}
    assert ckptio.open(sample("tree.msgpack")).metadata == flax
    for name in ("ocdbt2", "folders3"):
        assert ckptio.open(sample(name)).metadata == {"step": 7, "rate": 0.5, "note": "hello", "none": None}


def test_subtree_auto_finds_the_params_of_a_train_state(sample, tmp_path):
    with pytest.warns(UserWarning, match="chose 'params'"):
        ckptio.convert(sample("state.ckpt"), tmp_path / "out", subtree="auto")
    assert set(ckptio.open(tmp_path / "out")) == {"dense.kernel", "dense.bias"}


def test_other_peoples_files(frameworks, web, tmp_path):
    (tmp_path / "samples").symlink_to(frameworks)
    made = json.loads((frameworks / "manifest.json").read_text())
    made = [each for each in made if each["name"].startswith(("flax", "orbax"))]
    published = json.loads((frameworks / "published/expected.json").read_text())
    assert made
    for root in (f"{frameworks}/", web.url("samples/")):
        for each in made:
            assert read(root + each["path"]) == read(frameworks / each["expected"])
        for name in (
            "uvadlc_ReverseTask.ckpt",
            "orbax_aggregate_some",
            "mlff_ckpt_75/params",
            "playground_vision_mlp",
        ):
            found = read(f"{root}published/{name}")
            assert {key: hashlib.sha256(data).hexdigest() for key, data in found.items()} == {
                f"{key}|{each['dtype']}|{tuple(each['shape'])}": each["sha256"]
                for key, each in published[name]["tensors"].items()
            }
    assert read(frameworks / "published/mlff_ckpt_75") == read(frameworks / "published/mlff_ckpt_75/params")


# Flax


def test_listing_fetches_little_in_few_rounds(tmp_path, web, monkeypatch):
    from ckptio._storage.store import File

    sizes = [1 << 20] * 4 + [3 << 20, 2 << 20]
    with (tmp_path / "m.msgpack").open("wb") as file:
        file.write(b"\xde" + struct.pack(">H", 40))
        for layer in range(40):
            file.write(encode(f"layer_{layer}") + bytes([0x80 + len(sizes)]))
            for number, size in enumerate(sizes):
                header = b"\x93" + encode([size]) + encode("uint8") + b"\xc6" + struct.pack(">I", size)
                file.write(
                    encode(f"w{number}") + b"\xc9" + struct.pack(">IB", len(header) + size, 1) + header
                )
                file.seek(size - 1, 1)
                file.write(bytes([layer]))
    rounds, read_many = [], File.read_many
    monkeypatch.setattr(File, "read_many", lambda *args: rounds.append(len(args[1])) or read_many(*args))
    ckpt = ckptio.open(web.url("m.msgpack"))
    ranges = [each.headers["Range"].removeprefix("bytes=").split("-") for each in web.log]
    assert sum(int(last) - int(first) for first, last in ranges) < 40 * sum(sizes) / 200
    assert len(rounds) + len(web.log) - sum(rounds) < 20
    assert len(ckpt) == 240 and ckpt["layer_33.w4"][-1].to_numpy() == 33


def test_shards_with_the_index_of_transformers(folder_of, web):
    shards = {name: f"flax_model-0000{n}-of-00002.msgpack" for n, name in enumerate("ab", 1)}
    files = {shard: encode({"bert": {name: array(orbax.VALUES)}}) for name, shard in shards.items()}
    index = {"weight_map": {f"bert/{name}": shard for name, shard in shards.items()}}
    folder = folder_of(files | {"flax_model.msgpack.index.json": json.dumps(index).encode()})
    assert read(folder) == read(web.url("ckpt")) == {"bert.a|int16|(6,)": BYTES, "bert.b|int16|(6,)": BYTES}


def test_arrays_that_cannot_be_read_are_skipped_and_not_lost(file_of):
    tree = {"w": array([1]), "text": array(["a"]), "far": "//GDAPlaceholder:far", "other": Ext(9, b"abc")}
    tree |= {name: Ext(1, encode([[2], name, b"\1\2"])) for name in ("int4", "float4_e2m1fn")}
    ckpt = ckptio.open(file_of(encode(tree)))
    assert list(ckpt) == ["w"] and set(ckpt.skipped) == tree.keys() - {"w"}


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (encode({"w": array(np.ones(9))})[:-1], "cut short"),
        (encode({"w": array([1])}) + b"\0", "damaged near byte"),
        (encode({"w": Ext(1, encode([[3], "int16", b"abcd"]))}), "'w' .* does not fit int16 of shape"),
        (encode({"w": Ext(1, encode([[-1, -2], "int16", b"abcd"]))}), "negative extent"),
        (encode({"w": chunked((2, 2), array([1, 2, 3]))}), "chunks of the array 'w' do not fill"),
        (encode({"w": chunked((2,), array([1]), array([1.0]))}), "damaged near byte"),
        (encode({"a.b": array([1]), "a": {"b": array([2])}}), "two arrays have the name 'a.b'"),
        (b"\x82" + (encode("w") + encode(array([1]))) * 2, "the key 'w' twice"),
        (b"\x81\xa1a" * 200 + encode(array([1])), "max_depth"),
        (b"\x82\xa1w" + encode(array([1])) + b"\xa1a\xdd\xff\xff\xff\xff", "max_array_items"),
        (encode({"w": "PLACEHOLDER://w", "b": array([1])}), "only a part of an Orbax checkpoint"),
        (encode({"settings": {"layers": 2}}), "not a checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_msgpack(data, problem, file_of):
    with pytest.raises(ckptio.Error, match=problem):
        ckptio.open(file_of(data))


# Orbax


def test_listing_reads_only_the_index(sample, web):
    folder = sample("ocdbt2")
    ckptio.open(web.url("ocdbt2"))
    found = {each.path for each in web.log if (folder.parent / each.path[1:]).is_file()}
    assert {path.split("/")[2] for path in found} == {"_METADATA", "_strings.json", "manifest.ocdbt", "d"}


def test_a_step_with_several_trees_names_them(sample, web):
    for place in (sample("run/2"), web.url("run/2")):
        with pytest.raises(ckptio.FormatError, match=r"several trees of arrays \('ema', 'model'\)"):
            ckptio.open(place)


def test_old_trees(folder_of):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": "target.k"}}
    tree = {
        "w": "PLACEHOLDER://w",
        "target": {"k": spec},
        "pair": Ext(4, encode([array(orbax.VALUES), None])),
    }
    files = {
        f"{name}/{key}": data
        for name in ("w", "target.k")
        for key, data in [(".zarray", orbax.zarray()), ("0.0", BYTES)]
    }
    files["checkpoint"] = encode(tree)
    step = folder_of({f"default/{name}": data for name, data in files.items()} | {"metrics/metrics": b"{}"})
    expected = dict.fromkeys(["w|int16|(2, 3)", "target.k|int16|(2, 3)", "pair.0|int16|(6,)"], BYTES)
    assert read(step) == read(step / "default") == expected


@pytest.mark.parametrize("name", ["ocdbt3", "options2", "run/1"])
def test_a_folder_in_a_bucket(name, sample, s3, bucket):
    path = sample(name)
    bucket.upload(path, "ckpt")
    assert read(bucket.url("ckpt"), storage_options=s3.options) == saved(path)


def test_a_folder_in_an_archive(sample, tmp_path):
    for name in ("deep", "folders3"):
        path = sample(name)
        assert read(shutil.make_archive(path, "gztar", tmp_path, name)) == saved(path)


@pytest.mark.parametrize("inner", ["", "model"])
def test_an_unfinished_save_is_refused(inner, sample, tmp_path):
    step = sample("run/1").rename(tmp_path / "1.orbax-checkpoint-tmp-17")
    with pytest.raises(ckptio.FormatError, match="has not finished saving"):
        ckptio.open(step / inner)


@pytest.mark.parametrize(
    ("name", "lost", "problem"),
    [
        ("folders2", "*/.zarray", r"\.zarray is missing.*hidden files"),
        ("folders2", "params.half/0.0", "a chunk is missing"),
        ("folders3", "params.grid/c/1/0", "a chunk is missing"),
        ("ocdbt2", "manifest.ocdbt", "'manifest.ocdbt' is missing"),
        ("ocdbt2", "d/*", "names this file, which is missing"),
        ("ocdbt3", "ocdbt.process_0/d/*", "names this file, which is missing"),
    ],
)
def test_a_lost_file_is_never_read_as_zeros(name, lost, problem, sample, web):
    folder = sample(name)
    for path in folder.glob(lost):
        path.unlink()
    for place in (folder, web.url(name)):
        with pytest.raises(ckptio.FormatError, match=problem):
            read(place)


@pytest.mark.parametrize(
    ("name", "changed", "at"),
    [("ocdbt2", "manifest.ocdbt", 20), ("ocdbt2", "d/*", 40), ("folders3", "params.grid/c/0/0", -20)],
)
def test_crcs_are_checked(name, changed, at, sample):
    folder = sample(name)
    for path in folder.glob(changed):
        flip(path, at)
    with pytest.raises(ckptio.FormatError, match="fails its CRC check"):
        read(folder)


@pytest.mark.parametrize(
    ("changes", "chunk", "problem"),
    [
        ({"compressor": {"id": "blosc"}}, BYTES, "codec 'blosc'"),
        ({"filters": [{"id": "delta"}]}, BYTES, "filter 'delta'"),
        ({"fill_value": 1, "shape": [4, 3]}, BYTES, "fill value other than 0"),
        ({}, BYTES[:-1], "a chunk of 12 bytes has 11"),
        ({"compressor": {"id": "zstd"}}, zstandard.compress(BYTES * 2), "more than its 12 bytes"),
        ({"chunks": [2]}, BYTES, "do not fit its shape"),
        ({"chunks": [0, 3]}, BYTES, "Zarr metadata is damaged"),
        ({"shape": [1 << 25, 1 << 25]}, BYTES, "the number of chunks is"),
        ({"chunks": [2, 1 << 40]}, BYTES, "max_expanded_bytes"),
        ({"shape": [1 << 20, 1 << 20], "chunks": [1 << 20, 1 << 20]}, None, "max_expanded_tensor_bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays(changes, chunk, problem, folder_of):
    files = {"_METADATA": ONE_ARRAY, "w/.zarray": orbax.zarray(**changes)} | (
        {"w/0.0": chunk} if chunk else {}
    )
    with pytest.raises(ckptio.Error, match=problem):
        read(folder_of(files))


@pytest.mark.parametrize(
    ("entries", "problem"),
    [((0, 6, 46, 6), "shorter than its index"), ((0, 40, 0, 40), "longer than the shard")],
)
def test_bad_shards(entries, problem, folder_of):
    shard = BYTES + orbax.with_crc(struct.pack("<4Q", *entries))
    tree = orbax.tree({("w",): "jax.Array"}, use_zarr3=True)
    with pytest.raises(ckptio.FormatError, match=problem):
        read(folder_of({"_METADATA": tree, "w/zarr.json": orbax.zarr_json(), "w/c.0.0": shard}))


@pytest.mark.parametrize("path", ["../secret", "/secret", "a/../../secret"])
def test_paths_stay_inside_the_folder(path, folder_of, tmp_path):
    (tmp_path / "secret").write_bytes(BYTES)
    node = orbax.leaf({"w/.zarray": orbax.zarray()}, [("w/0.0", 0, 12)], path)
    database = {"_METADATA": ONE_ARRAY, "manifest.ocdbt": orbax.manifest("leaf", len(node)), "leaf": node}
    for files in ({"checkpoint": encode({"w": f"PLACEHOLDER://{path}"})}, database):
        with pytest.raises(ckptio.FormatError, match="not a plain path inside its own folder"):
            ckptio.open(folder_of(files))


def test_an_index_is_bounded(folder_of):
    def open_with(root, height, **files):
        files |= {"_METADATA": ONE_ARRAY, "manifest.ocdbt": orbax.manifest("root", len(root), height)}
        ckptio.open(folder_of(files | {"root": root}), limits=ckptio.Limits(max_json_bytes=1 << 20))

    leaf = orbax.leaf({"w/.zarray": orbax.zarray()})
    with pytest.raises(ckptio.FormatError, match="reaches one node twice"):
        open_with(orbax.interior("leaf", len(leaf), len(leaf)), 1, leaf=leaf)
    with pytest.raises(ckptio.FormatError, match="not at the height"):
        open_with(leaf, 1)
    with pytest.raises(ckptio.LimitError, match="the size of the OCDBT index"):
        open_with(orbax.framed("0cdb20de", zstandard.compress(bytes(1 << 24)), 1), 0)


def test_bulk_notices_a_change_to_any_file(tmp_path):
    def run():
        (job,) = ckptio.bulk(
            tmp_path / "in", tmp_path / "out", workers=1, update=True, allow="upload-in-progress"
        ).jobs
        return job.error or job.status, ckptio.open(job.dest)["w"].to_numpy().tobytes()

    folder = tmp_path / "in/model"
    orbax.save(folder, {"_METADATA": ONE_ARRAY, "w/.zarray": orbax.zarray(shape=[4, 3]), "w/0.0": BYTES})
    assert run() == ("converted", BYTES + bytes(12))
    assert run()[0] != "converted"
    swapped = orbax.VALUES.byteswap().tobytes()
    for files, expected in [
        ({"w/1.0": BYTES}, BYTES * 2),
        ({"w/0.0": swapped}, swapped + BYTES),
        ({"w/.zarray": orbax.zarray(shape=[4, 3], dtype=">i2")}, BYTES + swapped),
    ]:
        orbax.save(folder, files)
        assert run() == ("converted", expected)
