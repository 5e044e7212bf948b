"""A loop of separate reads costs about what one read of it all does, and a lone read stays small."""

import gc
import os
import threading
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._core import threads
from ckptio._core.workers import Workers
from ckptio._stream import loops
from ckptio._stream.decoding import Decoder
from support.faults import misbehaving
from support.values import assert_same

MIB = 1 << 20


def layers(count, size=1024, seed=0):
    values = np.random.default_rng(seed).integers(0, 1000, (count, size)).astype(np.float32)
    return {f"layers.{number}.weight": each for number, each in enumerate(values)}


def served(tmp_path, web, arrays, **options):
    save_file(arrays, tmp_path / "m.safetensors")
    return ckptio.open(web.url("m.safetensors"), **options)


def one_by_one(checkpoint, names=None, read=lambda tensor: tensor.to_numpy()):
    return {name: read(checkpoint[name]) for name in names or checkpoint}


@pytest.fixture
def settle():
    """Waits for the reads that nobody waits for. An earlier test's may be retrying a stopped server."""
    earlier = set(threads._lent().copy())
    return lambda: threads.wait_for_loans(threads._lent().copy().keys() - earlier)


def test_small_reads_start_no_thread(tmp_path, monkeypatch):
    save_file(arrays := layers(50), tmp_path / "m.safetensors")
    checkpoint = ckptio.open(tmp_path / "m.safetensors")
    monkeypatch.delattr(Workers, "submit")
    assert_same(one_by_one(checkpoint), arrays)
    assert_same(one_by_one(checkpoint, read=lambda t: t.to_torch()), arrays)
    assert_same(
        one_by_one(checkpoint, read=lambda t: (t[::-1] * 1)[::-1].cast("int32").to_numpy("float32")), arrays
    )
    assert_same(checkpoint.to_numpy(), arrays)


@pytest.mark.parametrize(
    "order", [list, sorted, lambda names: sorted(names)[::-1], lambda names: sorted(names)[::7]]
)
@pytest.mark.parametrize("read", [lambda t: t.to_numpy(), lambda t: t.cast("float64").to_torch().float()])
def test_a_remote_loop_over_tensors_takes_few_requests(tmp_path, web, order, read, settle):
    checkpoint, names = served(tmp_path, web, arrays := layers(1500)), order(arrays)
    assert_same(one_by_one(checkpoint, names, read), {name: arrays[name] for name in names})
    settle()
    assert len(web.log) < 60 and checkpoint.traffic.bytes < 1.1 * checkpoint.nbytes


def test_a_long_local_loop_reads_blocks_and_still_notices_a_new_file(tmp_path):
    save_file(arrays := layers(1000), path := tmp_path / "m.safetensors")
    checkpoint, names = ckptio.open(path), sorted(arrays)[:-10]
    assert_same(one_by_one(checkpoint, names), {name: arrays[name] for name in names})
    assert checkpoint.traffic.requests < 50 and checkpoint.traffic.bytes < 1.1 * checkpoint.nbytes
    save_file(layers(1000, seed=1), tmp_path / "new")
    os.replace(tmp_path / "new", path)
    with pytest.raises(ckptio.SourceChangedError):
        checkpoint[names[-1]].to_numpy()


def test_a_remote_loop_over_rows_reads_a_little_ahead_and_a_lone_slice_none(tmp_path, web, settle):
    checkpoint = served(tmp_path, web, {"w": (array := np.arange(8e6, dtype=np.float32).reshape(-1, 1000))})
    assert np.array_equal([row.to_numpy() for row in checkpoint["w"][1000:1100]], array[1000:1100])
    settle()
    assert len(web.log) < 20 and checkpoint.traffic.bytes < 4 * MIB
    for row in (7000, 5000, 5010, 3000):
        before = checkpoint.traffic
        assert np.array_equal(checkpoint["w"][row].to_numpy(), array[row])
        settle()
        assert checkpoint.traffic == (before.requests + 1, before.bytes + 4000)


def test_what_is_read_ahead_is_bounded_and_freed_on_close(tmp_path, web, monkeypatch, settle):
    monkeypatch.setattr(loops, "MOST_BYTES", 4 * MIB)
    checkpoint = served(tmp_path, web, arrays := layers(16, 400_000))
    tracemalloc.start()
    try:
        for name in sorted(arrays):
            assert np.array_equal(checkpoint[name].to_numpy(), arrays[name])
        settle()
        held = tracemalloc.get_traced_memory()[0]
        checkpoint.close()
        assert tracemalloc.get_traced_memory()[0] < MIB < held < 5 * MIB
    finally:
        tracemalloc.stop()
    with pytest.raises(ckptio.StorageError, match="closed"):
        checkpoint[name].to_numpy()


def test_a_loop_never_gives_bytes_of_another_version(tmp_path, web):
    checkpoint = served(tmp_path, web, arrays := layers(3000))
    with pytest.raises(ckptio.SourceChangedError):
        for number, name in enumerate(sorted(arrays)):
            assert np.array_equal(checkpoint[name].to_numpy(), arrays[name])
            if number == 5:
                save_file(layers(3000, seed=1), tmp_path / "new")
                os.replace(tmp_path / "new", tmp_path / "m.safetensors")


def test_a_failure_while_reading_ahead_does_not_outlast_its_cause(tmp_path, settle):
    save_file(arrays := layers(2000), tmp_path / "m.safetensors")
    with misbehaving(tmp_path) as server:
        checkpoint, names = ckptio.open(server.url("m.safetensors")), sorted(arrays)[500:]
        checkpoint[names[0]].to_numpy()
        server.fail("denied")
        with pytest.raises(ckptio.AccessDeniedError):
            checkpoint[names[1]].to_numpy()
        settle()
        server.fail(None, 0)
        assert_same(one_by_one(checkpoint, names), {name: arrays[name] for name in names})
        assert len(server.log) < 80


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_goes_on_with_a_loop(tmp_path, web):
    checkpoint, names = served(tmp_path, web, arrays := layers(2000)), sorted(arrays)
    one_by_one(checkpoint, names[:100])
    if not (child := os.fork()):
        try:
            assert_same(one_by_one(checkpoint, names), arrays)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def rewritten(tmp_path, arrays, suffix):
    """The arrays as pyarrow writes them, in one compressed row group or batch."""
    table, path = ckptio.Checkpoint(arrays).batches().read_all().combine_chunks(), tmp_path / f"m.{suffix}"
    if suffix == "parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("order", [list, sorted, lambda names: list(names)[::-1]])
@pytest.mark.parametrize(
    "read", [lambda t: t.to_numpy(), lambda t: ckptio.Checkpoint({"t": t}).to_numpy()["t"]]
)
def test_a_loop_over_compressed_rows_decodes_them_about_once(tmp_path, suffix, order, read):
    path = rewritten(tmp_path, arrays := layers(200, 8192), suffix)
    checkpoint = ckptio.open(path)
    assert_same(one_by_one(checkpoint, order(arrays), read), arrays)
    assert checkpoint.traffic.bytes < 3.3 * path.stat().st_size


def test_blocks_of_rows_of_a_deflated_tensor_are_inflated_once(tmp_path):
    array = np.stack(list(layers(2048).values()))
    np.savez_compressed(tmp_path / "m.npz", w=array)
    checkpoint = ckptio.open(tmp_path / "m.npz")
    blocks = [checkpoint["w"][first : first + 64].to_numpy() for first in range(0, 2048, 64)]
    assert np.array_equal(np.concatenate(blocks), array)
    assert checkpoint.traffic.bytes < 1.2 * (tmp_path / "m.npz").stat().st_size
    checkpoint.close()
    with pytest.raises(ckptio.StorageError, match="closed"):
        checkpoint["w"][-1].to_numpy()


def test_only_a_few_decoders_are_kept(tmp_path):
    np.savez_compressed(tmp_path / "m.npz", **layers(30))
    checkpoint = ckptio.open(tmp_path / "m.npz")
    one_by_one(checkpoint, read=lambda tensor: tensor[:5].to_numpy())
    gc.collect()
    assert sum(type(each) is Decoder for each in gc.get_objects()) == loops.MOST_DECODERS


@pytest.mark.parametrize("read", [one_by_one, lambda checkpoint: checkpoint.to_numpy()])
def test_small_deflated_arrays_share_requests(tmp_path, web, read):
    np.savez_compressed(tmp_path / "m.npz", **(arrays := layers(1000)))
    assert_same(read(ckptio.open(web.url("m.npz"))), arrays)
    assert len(web.log) < 30


def test_one_compressed_range_is_fetched_several_parts_at_a_time(tmp_path):
    array = np.random.default_rng(0).integers(0, 256, 17 * MIB, np.uint8)
    path, together = rewritten(tmp_path, {"w": array}, "parquet"), threading.Barrier(3)

    def wait_for_others(handler):
        start = int(handler.headers["Range"].removeprefix("bytes=").partition("-")[0])
        if 4 * MIB <= start < 16 * MIB:
            together.wait(20)
        handler.reply(*handler.answer())

    with misbehaving(tmp_path) as server:
        checkpoint = ckptio.open(server.url(path.name))
        server.fail(wait_for_others)
        assert np.array_equal(checkpoint["w"].to_numpy(), array) and not together.broken
    assert checkpoint.traffic.bytes < 1.1 * path.stat().st_size


@pytest.mark.parametrize("view", ["chunks", "batches"])
def test_small_chunks_are_read_in_large_requests(tmp_path, web, view):
    checkpoint = served(tmp_path, web, arrays := layers(3, 1_000_000) | {"odd": np.arange(5, dtype=np.uint8)})
    if view == "chunks":
        pieces = [chunk.data.to_pybytes() for chunk in checkpoint.chunks(chunk_size="64KiB")]
    else:
        pieces = [b"".join(each["data"].to_pylist()) for each in checkpoint.batches(batch_size="64KiB")]
    assert b"".join(pieces) == b"".join(arrays[name].tobytes() for name in checkpoint)
    assert max(map(len, pieces)) <= 64 << 10 and len(web.log) < 6


def test_a_loop_on_a_warm_cache_lists_its_folder_once(tmp_path, web, monkeypatch, settle):
    arrays = layers(60, 100_000)
    names, listings, listdir = np.random.default_rng(0).permutation(list(arrays)).tolist(), [], os.listdir
    one_by_one(served(tmp_path, web, arrays, cache=tmp_path / "cache"), names)
    settle()
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    checkpoint = ckptio.open(web.url("m.safetensors"), cache=tmp_path / "cache")
    assert_same(one_by_one(checkpoint, names), arrays)
    assert len(listings) < 10 and checkpoint.traffic.bytes < MIB
