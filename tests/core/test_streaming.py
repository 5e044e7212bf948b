"""The chunk view, read-ahead and the caller's buffers."""

import asyncio
import gc
import threading
import time
import tracemalloc
import weakref

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.numpy import save_file

import ckptio
from ckptio._stream.pipeline import stream
from support.values import assert_same

MIB = 1 << 20


@pytest.fixture
def arrays():
    random = np.random.default_rng(0)
    small = {f"small.{index}": random.standard_normal(5, np.float32) for index in range(300)}
    large = {"large": random.standard_normal((2048, 1024), np.float32), "wide": np.arange(600_000.0)[None]}
    return small | large | {"empty": np.zeros((0, 4), np.int8), "scalar": np.array(7)}


@pytest.fixture
def path(tmp_path, arrays):
    save_file(arrays, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ckptio_")]


def test_batches_follow_the_chunk_schema(path, arrays):
    reader = ckptio.open(path).batches(batch_size="1MiB")
    assert reader.schema == pa.schema(
        {
            "name": pa.string(),
            "dtype": pa.string(),
            "shape": pa.list_(pa.int64()),
            "offset": pa.int64(),
            "count": pa.int64(),
            "data": pa.large_binary(),
        }
    )
    batches, found = list(reader), {}
    for batch in batches:
        batch.validate(full=True)
        assert sum(len(data) for data in batch["data"].to_pylist()) <= MIB
        for row in batch.to_pylist():
            array, before = arrays[row["name"]], found.get(row["name"], b"")
            assert (row["dtype"], tuple(row["shape"])) == (array.dtype.name, array.shape)
            assert (row["offset"] * array.itemsize, row["count"] * array.itemsize) == (
                len(before),
                len(row["data"]),
            )
            found[row["name"]] = before + row["data"]
    assert found == {name: array.tobytes() for name, array in arrays.items()}
    assert max(map(len, batches)) >= 300


def test_chunks_are_whole_rows_where_a_row_fits(path, arrays):
    chunks = list(ckptio.open(path).select("large", "wide", "empty").chunks(chunk_size="1MiB"))
    by_name = {name: [chunk for chunk in chunks if chunk.name == name] for name in ("large", "wide", "empty")}
    assert {chunk.to_arrow().shape for chunk in by_name["large"]} == {(256, 1024)}
    assert {chunk.to_numpy().ndim for chunk in by_name["wide"]} == {1}
    assert [chunk.to_numpy().shape for chunk in by_name["empty"]] == [(0, 4)]
    assert np.array_equal(np.concatenate([chunk.to_numpy() for chunk in by_name["large"]]), arrays["large"])


def test_chunks_are_zero_copy_and_outlive_the_checkpoint(path, arrays):
    with ckptio.open(path) as checkpoint:
        chunks = list(checkpoint.select("large").chunks(chunk_size="1MiB", memory="4MiB"))
        loaded = checkpoint.to_numpy()
    assert checkpoint.closed
    assert chunks[0].to_numpy().ctypes.data == chunks[0].data.address
    assert b"".join(chunk.data for chunk in chunks) == arrays["large"].tobytes()
    assert_same(loaded, arrays)
    assert all(array.flags.writeable and array.flags.aligned for array in loaded.values())


@pytest.mark.parametrize("change", [lambda t: t, lambda t: t.T, lambda t: t.cast("float16")])
def test_a_tensor_many_times_the_budget_is_held_within_it(path, change):
    held, most = weakref.WeakValueDictionary(), 0

    def allocator(nbytes):
        nonlocal most
        array = np.empty(nbytes, np.uint8)
        held[id(array)] = array
        most = max(most, sum(each.nbytes for each in list(held.values())))
        return array.data

    tensor = change(ckptio.open(path)["large"])
    filled = stream({"t": tensor._node}, MIB, 16 * MIB, allocator=allocator)
    assert sum(part.end - part.at for parts, _ in filled for part in parts) == tensor.nbytes
    assert most <= 1.25 * MIB  # a thread may let go of its last window a moment late


def test_read_ahead_waits_for_the_consumer(web, path):
    checkpoint = ckptio.open(web.url(path.name))
    listing = checkpoint.traffic.bytes
    chunks = checkpoint.chunks(memory="1MiB")
    assert checkpoint.traffic.bytes == listing
    next(chunks)
    chunks.close()
    assert checkpoint.traffic.bytes - listing <= MIB


def test_closing_or_dropping_a_stream_frees_its_threads(path):
    gc.collect()
    before = set(reader_threads())
    checkpoint = ckptio.open(path)
    dropped, closed = (checkpoint.batches(memory="1MiB") for _ in range(2))
    next(dropped), next(closed)
    assert set(reader_threads()) - before
    del dropped
    checkpoint.close()
    with pytest.raises(ckptio.Error, match="closed"):
        closed.read_all()
    for _ in range(3000):  # A dropped stream does not wait for its threads.
        if set(reader_threads()) - before:
            time.sleep(0.01)
    assert not set(reader_threads()) - before


def test_neighbours_are_merged_into_one_request(web, path):
    checkpoint = ckptio.open(web.url(path.name)).select("small.*")
    assert len(checkpoint.to_numpy()) == 300
    assert len(web.log) == 2


def test_a_slice_fetches_only_its_bytes(web, path, arrays):
    checkpoint = ckptio.open(web.url(path.name))
    before = checkpoint.traffic
    assert np.array_equal(checkpoint["large"][1000:1010].to_numpy(), arrays["large"][1000:1010])
    assert checkpoint.traffic == (before.requests + 1, before.bytes + 10 * 4096)


def test_read_into_fills_each_kind_of_buffer_without_a_copy(path, arrays):
    tensor, expected = ckptio.open(path)["large"], arrays["large"]
    for buffer in (np.empty_like(expected), bytearray(expected.nbytes), torch.empty(expected.shape)):
        pool = pa.default_memory_pool().total_bytes_allocated()
        tracemalloc.start()
        tensor.read_into(buffer)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.asarray(buffer).tobytes() == expected.tobytes()
        assert peak + pa.default_memory_pool().total_bytes_allocated() - pool < expected.nbytes / 4


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [(bytes(20), "writable"), (bytearray(19), "20 bytes"), (np.empty(10, np.float32)[::2], "contiguous")],
)
def test_read_into_refuses_unusable_buffers(path, buffer, cause):
    with pytest.raises(ckptio.Error, match=cause):
        ckptio.open(path)["small.0"].read_into(buffer)


def test_arrow_names_the_choices_for_types_that_it_lacks():
    tensor = ckptio.Checkpoint({"w": np.ones((2, 2), np.float32)})["w"].cast("bfloat16")
    with pytest.raises(ckptio.UnsupportedError, match=r'cast\("float32"\).*raw=True'):
        tensor.to_arrow()
    assert tensor.to_arrow(raw=True).to_numpy().tolist() == [[0x3F80] * 2] * 2


def test_it_works_inside_an_event_loop(bucket, path, arrays):
    async def cell():
        return ckptio.open(bucket.upload(path, path.name), storage_options=bucket.s3.options).to_numpy()

    assert_same(asyncio.run(cell()), arrays)


def test_small_tensors_of_a_zip_load_whichever_are_selected(tmp_path):
    tensors = {f"w{number}": torch.randn(number % 50) for number in range(200)}
    torch.save(tensors | {"turned": torch.randn(3, 4).T}, tmp_path / "model.pt")
    checkpoint, expected = ckptio.open(tmp_path / "model.pt"), torch.load(tmp_path / "model.pt")
    for part in (checkpoint, checkpoint.select("w*"), checkpoint.select("w*[137]")):
        assert_same(part.to_numpy(), {name: expected[name] for name in part})


def test_one_long_read_fills_many_tensors_that_each_own_their_memory(tmp_path):
    random = np.random.default_rng(0)
    arrays = {f"{n:02}": random.integers(0, 256, 4 * MIB + 4099 * n, np.uint8) for n in range(56)}
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, tmp_path / "model.bin")
    checkpoint = ckptio.open(tmp_path / "model.bin")
    before, held = checkpoint.traffic.requests, pa.total_allocated_bytes()
    loaded = checkpoint.to_numpy()
    assert checkpoint.traffic.requests - before < len(arrays) / 2
    assert all(np.array_equal(loaded[name], array) for name, array in arrays.items())
    last = loaded.pop("55")
    del loaded
    assert pa.total_allocated_bytes() - held < 2 * last.nbytes
