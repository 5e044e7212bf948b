"""A name means just that file, on every kind of storage; and a file that changes is noticed."""

import os
import uuid
import zipfile

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.numpy import load, save, save_file

import ckptio
from support.servers import S3
from support.values import assert_same, files_in, random_arrays

ARRAYS, DECOY = random_arrays(2, (256, 256)), random_arrays(2, (256, 256), seed=1)
# Each with the name that a careless reading would take it for.
ODD = {
    "m[1]": "m1",
    "m*": "m1",
    "m?": "m1",
    "m#1": "m",
    "m 1": "m%201",
    "m%201": "m 1",
    "m+1": "m 1",
    "m::1": "m",
    "1:1": "1",
    "m?lr=1&b=2": "m",
    "m?versionId=1": "m",
    "modèle-模型": "m",
}


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.heavy), "memory"])
def place(request, tmp_path):
    """The URL of an empty folder, its options, and functions to put and get a file there."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return bucket.url(), bucket.s3.options, bucket.put, bucket.get
    if request.param == "memory":
        root, fs = f"memory://{uuid.uuid4()}/", fsspec.filesystem("memory")
    else:
        root, fs = f"{tmp_path}/", LocalFileSystem(auto_mkdir=True)
    return root, {}, lambda name, data: fs.pipe_file(root + name, data), lambda name: fs.cat_file(root + name)


@pytest.mark.parametrize("name", ODD)
def test_an_odd_name_means_just_that_file(place, name):
    root, options, put, get = place
    both = {"source_options": options, "dest_options": options}
    decoys = [f"{ODD[name]}.safetensors", f"out/{ODD[name]}/model.safetensors"]
    for decoy in decoys:
        put(decoy, save(DECOY))
    put(f"{name}.safetensors", save(ARRAYS))
    source, dest = f"{root}{name}.safetensors", f"{root}out/{name}"
    assert_same(ckptio.open(source, storage_options=options), ARRAYS)
    ckptio.convert(source, dest, max_shard_size=1, **both)
    plan = ckptio.plan(source, dest, **both)
    if not root.startswith("memory"):
        plan = ckptio.Plan.from_json(plan.to_json(), **both)
    plan.run(overwrite=True)
    assert_same(load(get(f"out/{name}/model.safetensors")), ARRAYS)
    assert ckptio.verify(dest, deep=True, storage_options=options).ok
    assert [get(decoy) for decoy in decoys] == [save(DECOY)] * 2


def test_dots_in_a_key_are_not_folded(server):
    (server.root / "bucket/a").mkdir(parents=True)
    save_file(ARRAYS, server.root / "bucket/m.safetensors")
    ckptio.open("s3://bucket/a/../m.safetensors", storage_options=S3(server.url()).options)
    assert server.log[0].path == "/bucket/a/../m.safetensors"


def test_a_relative_name_with_colons_is_local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(ARRAYS, "run::best.safetensors")
    assert_same(ckptio.open("run::best.safetensors"), ARRAYS)


def test_a_path_that_is_not_unicode_converts(tmp_path):
    source = tmp_path / os.fsdecode(b"caf\xe9.safetensors")
    try:
        source.write_bytes(save(ARRAYS))
    except OSError:
        pytest.skip("this disk takes only Unicode names")
    plan = ckptio.plan(source, tmp_path / "out")
    plan.run()
    assert_same(ckptio.open(tmp_path / "out"), ARRAYS)
    with pytest.raises(ckptio.PlanError, match="not valid Unicode"):
        plan.to_json()


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_caching_chain_reads_and_plans(bucket, tmp_path, cache):
    ckptio.convert(ckptio.Checkpoint(ARRAYS), tmp_path / "src", max_shard_size=1)
    url = f"{cache}::{bucket.upload(tmp_path / 'src', 'src')}"
    options = {"s3": bucket.s3.options, cache: {"cache_storage": str(tmp_path / "cache")}}
    text = ckptio.plan(url, tmp_path / "out", max_shard_size=1, source_options=options).to_json()
    ckptio.Plan.from_json(text, source_options=options).run()
    assert files_in(tmp_path / "out") == files_in(tmp_path / "src")
    assert list((tmp_path / "cache").iterdir())


def test_a_file_in_an_archive_reads(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("model/model.safetensors", save(ARRAYS))
    url = f"zip://model::{tmp_path}/a.zip"
    assert_same(ckptio.open(url), ARRAYS)
    ckptio.Plan.from_json(ckptio.plan(url, tmp_path / "out").to_json()).run()
    assert_same(ckptio.open(tmp_path / "out"), ARRAYS)


def test_a_subclassed_filesystem_is_not_bypassed(tmp_path):
    class Scrambled(LocalFileSystem):
        def cat_file(self, path, start=None, end=None):
            return bytes(byte ^ 1 for byte in super().cat_file(path, start=start, end=end))

    (tmp_path / "m.safetensors").write_bytes(bytes(byte ^ 1 for byte in save(ARRAYS)))
    assert_same(ckptio.open(tmp_path / "m.safetensors", filesystem=Scrambled()), ARRAYS)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data + b"!"])
def test_a_filesystem_that_returns_another_length_is_caught(damage):
    class Careless(MemoryFileSystem):
        def cat_file(self, path, start=None, end=None):
            return damage(super().cat_file(path, start=start, end=end))

    Careless().pipe_file("/careless.safetensors", save(ARRAYS))
    with pytest.raises(ckptio.StorageError, match="asked for"):
        ckptio.open("/careless.safetensors", filesystem=Careless())


def test_a_replaced_file_is_noticed_and_nothing_is_published(place, tmp_path):
    root, options, put, _ = place
    put("m.safetensors", save(ARRAYS))
    plan = ckptio.plan(f"{root}m.safetensors", tmp_path / "out", source_options=options)
    put("m.safetensors", save(DECOY))
    with pytest.raises(ckptio.SourceChangedError):
        plan.run()
    assert not files_in(tmp_path / "out")


def _swap_keeping_the_time(path):
    other = path.with_name("other")
    save_file(DECOY, other)
    os.utime(other, ns=(0, path.stat().st_mtime_ns))
    other.replace(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_swap_keeping_the_time, "replaced"),
        (lambda path: os.truncate(path, 999), "cut short"),
        (os.unlink, "deleted"),
    ],
)
def test_a_local_file_that_changes_in_mid_stream_is_noticed(tmp_path, change, cause):
    save_file(ARRAYS, path := tmp_path / "m.safetensors")
    chunks = ckptio.open(path).chunks(chunk_size="4KiB", memory="32KiB")
    next(chunks)
    change(path)
    with pytest.raises(ckptio.SourceChangedError, match=cause):
        list(chunks)


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "m.safetensors")
    with pytest.raises(ckptio.StorageError, match="pipe"):
        ckptio.open(tmp_path / "m.safetensors")
