"""Fetched ranges on disk: nothing twice, nothing stale, nothing damaged and nothing secret."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, strategies as st
from safetensors.numpy import save_file

import ckptio
from ckptio._storage import disk_cache
from ckptio._storage.buffers import scatter
from ckptio._storage.store import FileVersion
from support.values import assert_same, random_arrays
from support.web import FileHandler, serving

ARRAYS, OTHERS = (random_arrays(3, (700, 512), seed=seed) for seed in (0, 1))


@pytest.fixture
def url(tmp_path, web):
    save_file(ARRAYS, tmp_path / "m.safetensors")
    return web.url("m.safetensors")


@pytest.fixture
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def fetched(url, cache, wanted=ARRAYS, **options):
    checkpoint = ckptio.open(url, cache=cache, **options)
    assert_same(checkpoint.to_numpy(), wanted)
    return checkpoint.traffic.bytes


def test_nothing_is_fetched_twice(url, folder):
    first = ckptio.open(url, cache=folder)
    first.stats()
    assert first.traffic.bytes < first.nbytes + 1000
    again, name = ckptio.open(url, cache=folder), next(iter(ARRAYS))
    assert_same(pickle.loads(pickle.dumps(again)).to_numpy(), ARRAYS)
    np.testing.assert_array_equal(again[name][::9, 5:90].T.to_numpy(), ARRAYS[name][::9, 5:90].T)
    assert again.traffic == (1, 1)


def test_two_streams_share_one_fetch(url, folder):
    checkpoint = ckptio.open(url, cache=folder)
    assert set(ckptio.diff(checkpoint, checkpoint.cast("bfloat16"))["status"].to_pylist()) == {"dtype"}
    assert abs(checkpoint.traffic.bytes - checkpoint.nbytes) < 1000


def test_bytes_that_were_read_through_are_kept_right(url, folder):
    checkpoint = ckptio.open(url, cache=folder)
    for tensor in checkpoint.values():
        tensor[list(range(0, 700, 3))].to_numpy()
    assert fetched(url, folder) < checkpoint.nbytes / 10


@given(st.lists(st.tuples(st.integers(0, 2999), st.integers(1, 900), st.floats(0, 1)), max_size=12))
def test_any_ranges_come_back_right(tmp_path_factory, reads):
    content = np.random.default_rng(0).bytes(3000)
    cache, asked = disk_cache.DiskCache(tmp_path_factory.mktemp("c")), []

    def fetch(offset, buffers, length):
        asked.extend(range(offset, offset + length))
        scatter(content[offset : offset + length], buffers)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_ENTRY_BYTES": 256, "_REGION_BYTES": 1024, "_SMALLEST_ISLAND": 0}.items():
            patch.setattr(disk_cache, name, value)
        for start, length, share in reads:
            buffer = memoryview(bytearray(min(length, 3000 - start)))
            cut, stop = int(share * len(buffer)), start + len(buffer)
            cache.fill("file", FileVersion(3000, "1"), start, [buffer[:cut], buffer[cut:]], stop, fetch)
            assert buffer == content[start:stop]
    assert len(asked) == len(set(asked))


def test_a_changed_source_is_fetched_anew(url, folder, tmp_path):
    fetched(url, folder)
    save_file(OTHERS, tmp_path / "m.safetensors")
    assert fetched(url, folder, OTHERS) > 4e6


@pytest.mark.parametrize(
    "headers", [{}, {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, {"ETag": 'W/"1"'}]
)
def test_a_file_with_no_sure_version_is_not_kept(url, folder, tmp_path, headers):
    class Vague(FileHandler):
        def answer(self):
            status, given, body = super().answer()
            return status, given | {"ETag": None} | headers, body

    with serving(tmp_path, Vague) as server:
        fetched(server.url("m.safetensors"), folder)
    assert not files_in(folder)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[::-1], lambda data: b""])
def test_a_damaged_entry_is_fetched_again(url, folder, damage):
    fetched(url, folder)
    victim = max(files_in(folder), key=os.path.getsize)
    size = victim.stat().st_size
    victim.write_bytes(damage(victim.read_bytes()))
    assert (fetched(url, folder), fetched(url, folder)) == (size + 1, 1)


def test_a_signature_is_left_out_and_other_parameters_count(url, folder):
    secret = url.replace("://", "://user:SECRET@") + "?id=1&X-Amz-Signature=SECRET"
    fetched(secret, folder, storage_options={"headers": {"X-Token": "SECRET"}})
    assert not any(b"SECRET" in bytes(path) + path.read_bytes() for path in files_in(folder))
    assert fetched(f"{url}?id=1&X-Amz-Signature=other", folder) == 1
    assert fetched(f"{url}?id=2&X-Amz-Signature=other", folder) > 4e6
    assert (folder / "ranges-1").stat().st_mode & 0o077 == 0


def test_processes_share_it_within_its_bound(url, folder):
    (folder / "mine.txt").write_text("keep")
    program = (
        "import sys, ckptio, ckptio._storage.disk_cache as d; d.MOST_BYTES = 3_000_000\n"
        "for _ in range(4): print(ckptio.open(sys.argv[1]).stats()['hash'].to_pylist())"
    )
    env = os.environ | {"CKPTIO_CACHE": str(folder)}
    running = [
        subprocess.Popen([sys.executable, "-c", program, url], env=env, stdout=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    lines = [line for each in running for line in each.communicate()[0].splitlines()]
    assert lines == [str(ckptio.open(url).stats()["hash"].to_pylist())] * 12
    assert 1e6 < sum(map(os.path.getsize, files_in(folder))) <= 3e6
    assert (folder / "mine.txt").read_text() == "keep"


def test_the_settings(url, folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    assert min(fetched(url, None), fetched(url, True)) > 4e6
    assert files_in(folder / "ckptio")
    monkeypatch.setenv("CKPTIO_CACHE", "1")
    assert fetched(url, None) == 1
    assert fetched(url, False) > 4e6
    with pytest.raises(ckptio.Error, match="cache takes"):
        ckptio.open(url, cache="s3://bucket")
    with pytest.raises(ckptio.StorageError, match="cannot keep a cache in"):
        ckptio.open(url, cache=files_in(folder)[0])


def test_an_object_store(s3, bucket, folder):
    url, options = f"s3://{bucket.name}/m", {"storage_options": s3.options}
    for arrays in (ARRAYS, OTHERS):
        ckptio.convert(ckptio.Checkpoint(arrays), url, dest_options=s3.options, overwrite=True)
        assert fetched(url, folder, arrays, **options) > 4e6
        assert fetched(url, folder, arrays, **options) < 10_000
