"""What reads from GCS and from Azure have in common."""

import json
import multiprocessing
import pickle
import subprocess
import sys

import pytest
from safetensors.numpy import load, save

import ckptio
from ckptio._core.errors import AccessDeniedError, ArgumentError, NotFoundError
from ckptio._storage.urls import locate
from support.values import assert_same, random_arrays

pytestmark = pytest.mark.heavy

ARRAYS, OTHERS = (random_arrays(3, (512, 256), seed) for seed in (0, 1))
FIRST, SECOND, LAST = ARRAYS
KEY = "m/model.safetensors"


def opened(cloud, key=KEY):
    cloud.put(KEY, save(ARRAYS))
    return ckptio.open(cloud.url(key), storage_options=cloud.options)


def test_each_range_is_one_request(cloud):
    checkpoint = opened(cloud)
    assert len(cloud.relay.log) == 1
    assert_same({LAST: checkpoint[LAST]}, {LAST: ARRAYS[LAST]})
    assert len(cloud.relay.log) == 2


@pytest.mark.parametrize("key", [KEY, "m"])
def test_a_replaced_or_deleted_object_is_noticed(cloud, key):
    checkpoint = opened(cloud, key)
    checkpoint[FIRST].to_numpy()
    cloud.put(KEY, save(OTHERS))
    with pytest.raises(ckptio.SourceChangedError, match="replaced"):
        checkpoint[LAST].to_numpy()
    assert cloud.relay.log[-1].received < 1000
    cloud.remove(KEY)
    with pytest.raises(ckptio.SourceChangedError):
        checkpoint[LAST].to_numpy()


@pytest.mark.parametrize("key", [KEY, "m"])
def test_the_cache_spares_a_second_fetch_and_is_never_stale(cloud, key, tmp_path):
    def fetched(arrays):
        checkpoint = ckptio.open(cloud.url(key), storage_options=cloud.options, cache=tmp_path / "cache")
        assert_same(checkpoint, arrays)
        return checkpoint.traffic.bytes / checkpoint.nbytes

    for arrays in (ARRAYS, OTHERS):
        cloud.put(KEY, save(arrays))
        assert fetched(arrays) >= 1
        assert fetched(arrays) < 0.01


def test_a_file_reads_without_the_right_to_list(cloud):
    url = cloud.put("weights", save(ARRAYS))
    cloud.relay.intercept = lambda call, forward: cloud.denial() if cloud.is_listing(call) else forward()
    assert_same(ckptio.open(url, storage_options=cloud.options), ARRAYS)


@pytest.mark.parametrize("key", [KEY, "m"])
def test_denied_is_not_missing(cloud, key):
    with pytest.raises(NotFoundError, match="not found"):
        ckptio.open(cloud.url(key), storage_options=cloud.options)
    cloud.relay.intercept = lambda call, forward: cloud.denial()
    with pytest.raises(AccessDeniedError, match="access denied") as caught:
        opened(cloud, key)
    assert "not found" not in str(caught.value)


def test_busy_and_broken_replies_are_retried(cloud):
    faults = [(503, {}, b""), None, (200, {"Content-Type": "text/html"}, b"<html>Log in</html>")]
    cloud.relay.intercept = lambda call, forward: faults.pop() if faults else forward()
    assert_same(opened(cloud, "m"), ARRAYS)
    assert not faults


@pytest.mark.parametrize("name", ["a b+c", "x[1]*", "50%25", "a#b?c=d&e", "größe::模型"])
def test_names_are_literal(cloud, name):
    folder = locate(cloud.url(name), cloud.options)
    written = (folder / name).put(b"data")
    assert cloud.get(f"{name}/{name}") == b"data"
    assert folder.list().files == {name: written}
    assert (folder / name).current().read(0, 4) == b"data"
    folder.store.delete((folder / name).path)
    assert cloud.names() == []


def test_listings_have_neither_markers_nor_neighbours(cloud):
    for key in ("m/", "m/a", "m/sub/", "m/sub/b", "m-7b/c"):
        cloud.put(key, b"")
    folder = locate(cloud.url("m"), cloud.options)
    assert (list(folder.list().files), folder.list().folders) == (["a"], ["sub"])
    assert [name for name, _ in folder.store.walk(folder.path)] == ["a", "sub/b"]
    assert folder.parent.list().folders == ["m", "m-7b"]
    assert folder.parent.stat() is None


def test_a_filesystem_that_is_passed_does_the_reading(cloud):
    checkpoint = ckptio.open(cloud.put(KEY, save(ARRAYS)), filesystem=cloud.filesystem())
    assert_same(checkpoint, ARRAYS)
    assert "ckptio" not in {call.headers["User-Agent"] for call in cloud.relay.log}


def test_a_filesystem_that_the_program_registered_keeps_its_scheme(cloud):
    import fsspec

    stock = type(cloud.filesystem())
    fsspec.register_implementation(cloud.scheme, type("Mine", (stock,), {"__module__": "mine"}), clobber=True)
    try:
        assert_same(opened(cloud), ARRAYS)
    finally:
        fsspec.register_implementation(cloud.scheme, stock, clobber=True)
    assert "ckptio" not in {call.headers["User-Agent"] for call in cloud.relay.log}


def test_options_may_stand_under_the_scheme(cloud):
    url = cloud.put(KEY, save(ARRAYS))
    assert_same(ckptio.open(url, storage_options={cloud.scheme: cloud.options}), ARRAYS)


def test_a_chain_reaches_the_same_object(cloud):
    url = cloud.url(KEY)
    chained = locate(f"simplecache::{url}", {cloud.scheme: cloud.options})
    assert locate(url, cloud.options).identities() & chained.identities()


def test_a_pickle_keeps_its_options_and_its_pin(cloud):
    file = locate(cloud.put("a", b"before"), cloud.options).file()
    file.head()
    pickled = pickle.dumps(file)
    assert pickle.loads(pickled).read(0, 6) == b"before"
    cloud.put("a", b"after!")
    with pytest.raises(ckptio.SourceChangedError):
        pickle.loads(pickled).read(0, 6)


def test_forked_children_read_beside_their_parent(cloud):
    checkpoint = opened(cloud)

    def read():
        for _ in range(3):
            assert_same(checkpoint, ARRAYS)

    children = [multiprocessing.get_context("fork").Process(target=read, daemon=True) for _ in range(2)]
    for child in children:
        child.start()
    read()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0]


def test_a_forked_child_can_exit_normally(cloud):
    """multiprocessing's children skip the exit handlers, and those of a plain fork run them."""
    program = """if True:
        import json, os, signal, sys
        import ckptio

        checkpoint = ckptio.open(sys.argv[1], storage_options=json.loads(sys.argv[2]))
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1] != 0)
        signal.alarm(60)
        print(sum(tensor.to_numpy().size for tensor in checkpoint.values()))
    """
    command = [sys.executable, "-c", program, cloud.put(KEY, save(ARRAYS)), json.dumps(cloud.options)]
    assert int(subprocess.check_output(command)) == 3 * 512 * 256


def test_a_plan_of_the_first_release_runs_and_stays_pinned(cloud, tmp_path):
    """That release took the version from fsspec."""
    url, fs = cloud.put(KEY, save(ARRAYS)), cloud.filesystem()
    path, file = f"{cloud.name}/{KEY}", locate(url, cloud.options).file()
    old_version = fs.info(path)["etag"]

    def old_plan(name):
        text = ckptio.plan(url, tmp_path / name, source_options=cloud.options).to_json()
        text = text.replace(file.pin.version.strip('"'), old_version.strip('"'))
        return ckptio.Plan.from_json(text, source_options=cloud.options)

    old_plan("a.safetensors").run()
    assert_same(load((tmp_path / "a.safetensors").read_bytes()), ARRAYS)
    stale = old_plan("b.safetensors")
    cloud.put(KEY, save(OTHERS))
    with pytest.raises(ckptio.SourceChangedError):
        stale.run()


@pytest.mark.parametrize(
    ("url", "name", "value"),
    [
        ("gs://b/m", "token", 12345),
        ("gs://b/m", "endpoint_url", "127.0.0.1:12345"),
        ("gs://b/m", "requester_pays", ["12345"]),
        ("gs://b/m", "session_kwargs", "12345"),
        ("az://b/m", "account_key", 12345),
        ("az://b/m", "credential", 12345),
        ("az://b/m", "anon", "12345"),
        ("az://b@one.dfs.core.windows.net/m", "account_name", "12345"),
    ],
)
def test_an_odd_option_is_named(url, name, value):
    harmless = {"token": "anon", "endpoint_url": "http://127.0.0.1:1"} if "gs" in url else {"anon": True}
    with pytest.raises(ArgumentError, match=name) as caught:
        locate(url, harmless | {name: value})
    assert "12345" not in str(caught.value)
