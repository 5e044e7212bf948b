"""What writes to GCS and to Azure have in common."""

import os
from collections import Counter

import pytest
from safetensors.numpy import load, save

import ckptio
from ckptio._storage.store import Conflict, Expected
from ckptio._storage.urls import locate
from support.switches import KINDS, Update
from support.updates import HOW, assert_update_fails_harmlessly
from support.values import assert_same, random_arrays

pytestmark = pytest.mark.heavy

ARRAYS = random_arrays(4, (64, 64))
SIZES = pytest.mark.parametrize("size", [900, 3500], ids=["whole", "in parts"])


def started(cloud, data):
    location = locate(cloud.url("out"), cloud.options)
    sink = location.store.create(location.path, size=len(data), memory=1 << 20, fsync=False)
    sink.write(data)
    return location, sink


def test_convert_rerun_overwrite_and_verify(cloud):
    source = cloud.put("m/model.safetensors", save(ARRAYS))
    cloud.put("m/config.json", b"{}")
    cloud.put("m/README.md", b"")
    options = {"source_options": cloud.options, "dest_options": cloud.options}

    def convert(**more):
        return ckptio.convert(source.rpartition("/")[0], cloud.url("out"), **options, **more).status

    assert [convert(max_shard_size="40KiB") for _ in range(2)] == ["converted", "skipped"]
    assert convert(overwrite=True) == "converted"
    assert [key for key in cloud.names() if key.startswith("out/") and "/.ckptio/" not in key] == [
        "out/README.md",
        "out/config.json",
        "out/model.safetensors",
    ]
    assert_same(load(cloud.get("out/model.safetensors")), ARRAYS)
    assert ckptio.verify(cloud.url("out"), deep=True, storage_options=cloud.options).ok


@HOW
def test_a_failed_update_leaves_the_old_model(cloud, tmp_path, how):
    def stored():
        return {name: cloud.get(name) for name in cloud.names()}

    options = {"update": True, "max_shard_size": 1, "dest_options": cloud.options}
    assert_update_fails_harmlessly(tmp_path, cloud.url("out"), stored, how, **options)


@KINDS
def test_an_update_that_is_cut_off_leaves_one_model_or_the_other(cloud, tmp_path, kind):
    def stored(prefix):
        return {
            name.removeprefix(prefix): cloud.get(name) for name in cloud.names() if name.startswith(prefix)
        }

    update = Update(tmp_path, kind, dest_options=cloud.options)
    update.stop_at_each_request(cloud.relay, cloud.url, stored, lambda call, forward: cloud.denial())
    assert set(update.states) == {"old", "switching", "new"}


def test_a_shard_of_real_parts(cloud):
    arrays = random_arrays(1, (4200, 1024))
    ckptio.convert(ckptio.Checkpoint(arrays), cloud.url("m.safetensors"), dest_options=cloud.options)
    assert_same(load(cloud.get("m.safetensors")), arrays)
    assert sum(call.sent >= 8 << 20 for call in cloud.relay.log) == 2


def test_a_bulk_run(cloud):
    jobs = [(cloud.put(f"{n}.safetensors", save(ARRAYS)), cloud.url(f"out/{n}.npz")) for n in range(3)]
    options = {"source_options": cloud.options, "dest_options": cloud.options}
    assert [report.status for report in ckptio.convert_many(jobs, workers=2, **options)] == ["converted"] * 3
    assert_same(ckptio.open(jobs[2][1], storage_options=cloud.options), ARRAYS)


@pytest.mark.parametrize("size", [0, 900, 3500, 65_000])
def test_a_commit_publishes_and_gives_the_version(cloud, small_parts, size):
    location, sink = started(cloud, data := os.urandom(size))
    assert "out" not in cloud.names()
    info = sink.commit()
    assert (cloud.names(), cloud.get("out")) == (["out"], data)
    assert info == location.stat() == location.parent.list().files["out"]
    assert info.version and info.size == size


@SIZES
def test_an_abort_leaves_the_old_object(cloud, small_parts, size):
    cloud.put("out", b"old")
    _, sink = started(cloud, os.urandom(size))
    with pytest.raises(Conflict):
        sink.commit(Expected(None))
    sink.abort()
    assert (cloud.names(), cloud.get("out")) == (["out"], b"old")


def test_what_a_killed_writer_left_is_cleared(cloud, small_parts):
    cloud.put("out", b"old")
    cloud.put(".other", b"")
    location, sink = started(cloud, os.urandom(3500))
    with pytest.raises(Conflict):
        sink.commit(Expected(None))
    cloud.put(location.store.partial_path("out"), b"as the first release left them")
    location.store.clear_partial([location.path])
    assert (cloud.names(), cloud.get("out")) == ([".other", "out"], b"old")


@pytest.mark.parametrize("size", [900, 3500, 40_000])
def test_a_commit_is_conditional_and_can_be_tried_again(cloud, small_parts, size):
    location = locate(cloud.url("out"), cloud.options)
    stale, current = location.put(b"one"), location.put(b"two")
    _, sink = started(cloud, data := os.urandom(size))
    for wrong in (None, stale):
        with pytest.raises(Conflict):
            sink.commit(Expected(wrong))
    assert cloud.get("out") == b"two"
    assert sink.commit(Expected(current)) == location.stat()
    assert (cloud.names(), cloud.get("out")) == (["out"], data)


@SIZES
def test_a_file_that_is_gone_fails_the_condition(cloud, small_parts, size):
    gone = locate(cloud.url("out"), cloud.options).put(b"one")
    cloud.remove("out")
    _, sink = started(cloud, data := os.urandom(size))
    with pytest.raises(Conflict):
        sink.commit(Expected(gone))
    sink.commit(Expected(None))
    assert cloud.get("out") == data


@SIZES
def test_two_writers_do_not_mix(cloud, small_parts, size):
    (_, one), (_, two) = (started(cloud, letter * size) for letter in (b"1", b"2"))
    one.commit(Expected(None))
    with pytest.raises(Conflict):
        two.commit(Expected(None))
    two.abort()
    assert (cloud.names(), cloud.get("out")) == (["out"], b"1" * size)


@pytest.mark.parametrize("expected", [None, Expected(None)])
@pytest.mark.parametrize("size", [900, 3500, 34_000])
def test_lost_replies_are_no_failure(cloud, small_parts, size, expected):
    tries = Counter()

    def lose_the_first(call, forward):
        answer = forward()
        tries[call.body] += 1
        return None if cloud.is_write(call) and tries[call.body] == 1 else answer

    cloud.relay.intercept = lose_the_first
    location, sink = started(cloud, data := os.urandom(size))
    assert sink.commit(expected) == location.stat()
    assert (cloud.names(), cloud.get("out")) == (["out"], data)


@SIZES
def test_a_flipped_bit_is_refused(cloud, small_parts, size):
    data, flips = b"B" * size, [True]

    def flip(call, forward):
        if flips and flips.pop():
            call.body = call.body.replace(b"B" * 100, b"B" * 99 + b"C", 1)
        return forward()

    cloud.relay.intercept = flip
    started(cloud, data)[1].commit()
    assert cloud.get("out") == data and not flips
    flips += [True] * 100
    _, sink = started(cloud, data + b"more")
    with pytest.raises(ckptio.StorageError, match="damaged on their way"):
        sink.commit()
    sink.abort()
    assert (cloud.names(), cloud.get("out")) == (["out"], data)


def test_a_denied_write_is_named(cloud):
    cloud.relay.intercept = lambda call, forward: cloud.denial() if cloud.is_write(call) else forward()
    with pytest.raises(ckptio.StorageError, match=r"cannot write .*access denied"):
        ckptio.convert(ckptio.Checkpoint(ARRAYS), cloud.url("out"), dest_options=cloud.options)
