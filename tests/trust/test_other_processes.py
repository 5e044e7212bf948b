"""Checkpoints in forked and spawned workers."""

import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import save, save_file

import ckptio
from support.values import assert_same, describe, load_shards, random_arrays
from support.web import serving

ARRAYS = {f"t{number}": np.arange(300_000, dtype="u4") + (number << 24) for number in range(3)}

# In a process of its own, since forking one that runs servers in threads is a hazard for the servers.
FORKING = """
import os, pickle, sys, threading, numpy as np, ckptio, ckptio._storage.s3.client as s3
s3._SIGNATURE_SECONDS = 0
url, options = pickle.load(sys.stdin.buffer)
checkpoint = ckptio.open(url, storage_options=options, limits=ckptio.Limits(retry_seconds=0))

def is_right(checkpoint, number):
    return np.array_equal(checkpoint[f"t{number}"], np.arange(300_000, dtype="u4") + (number << 24))

for _ in range(3):
    assert is_right(checkpoint, 0)
    children = []
    with checkpoint._model.stores[0]._lock():  # as a thread of the parent's might hold it
        for number in range(3):
            if not (child := os.fork()):
                fresh = ckptio.open(url, storage_options=options)
                sys.exit(not all(is_right(each, number) for each in [checkpoint] * 4 + [fresh]))
            children.append(child)
    assert not any(os.waitpid(child, 0)[1] for child in children)
assert is_right(checkpoint, 0)
"""


def fork_and_read(url, options):
    done = subprocess.run([sys.executable, "-c", FORKING], input=pickle.dumps((url, options)), timeout=120)
    return done.returncode


def test_forked_workers_read_from_s3(bucket):
    assert fork_and_read(bucket.put("m.safetensors", save(ARRAYS)), bucket.s3.options) == 0


def test_forked_workers_neither_use_nor_close_their_parents_connection(tmp_path, tls):
    save_file(ARRAYS, tmp_path / "m.safetensors")
    with serving(tmp_path, tls=tls) as server:
        accepted, accept = [], server.get_request
        server.get_request = lambda: accepted.append(1) or accept()
        assert fork_and_read(server.url("m.safetensors"), {"verify": tls.bundle}) == 0
    assert len(accepted) == 1 + 9


@pytest.fixture(scope="module")
def spawned():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize("where", ["disk", "http", "s3"])
def test_a_spawned_worker_gets_the_pinned_version(spawned, tmp_path, web, bucket, where):
    def store(arrays):
        save_file(arrays, path := tmp_path / "m.safetensors")
        return {"disk": path, "http": web.url(path.name), "s3": bucket.upload(path, path.name)}[where]

    options = bucket.s3.options if where == "s3" else None
    checkpoint = ckptio.open(store(ARRAYS), storage_options=options)
    plan = ckptio.plan(checkpoint, bucket.url("out"), dest_options=bucket.s3.options)
    assert_same(spawned(ckptio.Checkpoint.to_numpy, checkpoint), ARRAYS)
    assert describe(spawned(ckptio.Tensor.to_numpy, checkpoint["t1"][5:9])) == describe(ARRAYS["t1"][5:9])
    assert spawned(ckptio.Plan.run, plan).status == "converted"
    assert_same(load_shards(bucket.download("out", tmp_path / "out")), ARRAYS)
    store({name: array + 1 for name, array in ARRAYS.items()})
    with pytest.raises(ckptio.SourceChangedError):
        spawned(ckptio.Checkpoint.to_numpy, checkpoint)


@pytest.mark.parametrize("to", ["safetensors", "torch", "mila", "gguf", "npz", "parquet", "arrow"])
def test_every_format_pickles_with_its_repo(tmp_path, to):
    arrays = random_arrays(3)
    ckptio.convert(ckptio.Checkpoint(arrays), tmp_path / "repo", to=to)
    (tmp_path / "repo/config.json").write_text('{"a": 1}')
    original = ckptio.open(tmp_path / "repo")
    str(original)
    copy = pickle.loads(pickle.dumps(original))
    original.close()
    assert_same(copy, arrays)
    assert (copy.url, copy.format, copy.metadata, copy.config) == (
        original.url,
        to,
        original.metadata,
        {"a": 1},
    )
    assert "config.json" in ckptio.convert(copy, tmp_path / "out").copied


def test_ties_and_arrays_in_memory_survive(tmp_path):
    weight = torch.randn(4, 4)
    torch.save({"a": weight, "b": weight}, tmp_path / "m.pt")
    mixed = ckptio.Checkpoint({**ckptio.open(tmp_path / "m.pt"), "c": np.arange(3.0)}).cast("float16")
    copy = pickle.loads(pickle.dumps(mixed))
    assert_same(copy, mixed)
    assert copy.table()["alias_of"].to_pylist() == [None, "a", None]


def test_other_peoples_checkpoints_pickle(corpus):
    checked = 0
    for path in sorted(corpus.rglob("*.*")):
        try:
            checkpoint = ckptio.open(path)
        except ckptio.Error:
            continue
        assert pickle.loads(pickle.dumps(checkpoint)).table() == checkpoint.table()
        checked += 1
    assert checked > 20
