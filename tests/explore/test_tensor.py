"""Indexing a lazy tensor, and what it costs."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from safetensors.numpy import save_file

import ckptio


def lazy(array):
    return ckptio.Checkpoint({"w": array})["w"]


@st.composite
def indices(draw, shape):
    key = draw(basic_indices(shape, allow_newaxis=True))
    if not shape or not all(shape) or draw(st.booleans()):
        return key
    items = [draw(st.integers(-n, n - 1) | st.slices(n)) for n in shape]
    axis = draw(st.integers(0, len(shape) - 1))
    items[axis] = draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), max_size=5))
    for extra in draw(st.lists(st.sampled_from([None, ...]), unique=True)):
        items.insert(draw(st.integers(0, len(items))), extra)
    return tuple(items)


@settings(max_examples=300)
@given(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5), st.data())
def test_chains_of_indices_match_numpy(shape, data):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    tensor = lazy(array)
    for _ in range(3):
        key = data.draw(indices(array.shape))
        array, tensor = np.asarray(array[key]), tensor[key]
        if data.draw(st.booleans()):
            array, tensor = array.T, tensor.T
        np.testing.assert_array_equal(tensor.to_numpy(), array, strict=True)


@pytest.mark.parametrize(
    "key",
    [
        3,
        -4,
        (0, 0, 0),
        (..., ...),
        [0, 3],
        ([0], [1]),
        True,
        [True, False, True],
        np.ones(3, bool),
        1.0,
        "a",
        [[0]],
    ],
    ids=repr,
)
def test_indices_that_are_refused(key):
    with pytest.raises(IndexError):
        lazy(np.zeros((3, 2)))[key]


def test_it_behaves_as_a_sequence_of_rows():
    array = np.arange(6).reshape(3, 2)
    tensor = lazy(array)
    assert len(tensor) == 3
    assert [row.to_numpy().tolist() for row in tensor] == array.tolist()
    assert np.asarray(tensor[np.array([2, 0]), np.int64(1)]).tolist() == [5, 1]
    for mistake in (lambda: bool(tensor[0, 0]), lambda: list(tensor[0, 0])):
        with pytest.raises(TypeError):
            mistake()


@pytest.fixture
def table(tmp_path):
    array = np.random.default_rng(0).standard_normal((12_000, 1024), np.float32)
    save_file({"embed": array}, tmp_path / "m.safetensors")
    return array


def test_a_remote_row_costs_one_small_request_once(table, web):
    checkpoint = ckptio.open(web.url("m.safetensors"))
    before = checkpoint.traffic
    assert before.requests == len(web.log)
    row = checkpoint["embed"][9000].to_numpy()
    assert checkpoint.traffic == (before.requests + 1, before.bytes + 4096)
    row[:] = 0
    buffer = np.empty(1024, np.float32)
    checkpoint["embed"][9000].read_into(buffer)
    again = checkpoint.select("e*")["embed"][9000]
    for values in (buffer, again.to_numpy(), np.from_dlpack(again), again.to_torch().numpy()):
        np.testing.assert_array_equal(values, table[9000])
    assert len(web.log) == before.requests + 1
    np.testing.assert_array_equal(checkpoint["embed"][[7000, 7001, 90]], table[[7000, 7001, 90]])
    assert checkpoint.traffic == (before.requests + 3, before.bytes + 4 * 4096)


def test_the_cache_is_bounded_and_ends_with_the_checkpoint(table, web):
    checkpoint = ckptio.open(web.url("m.safetensors"))

    def requests_for(start):
        before = len(web.log)
        checkpoint["embed"][start : start + 256].to_numpy()
        return len(web.log) - before

    for start in (256, *range(10_752, 256, -256)):  # Forwards, it would be read ahead.
        assert (requests_for(start), requests_for(256)) == (1, 0)
    assert requests_for(10_752) == 1
    checkpoint.close()
    with pytest.raises(ckptio.StorageError, match="closed"):
        requests_for(256)


def test_the_cache_keeps_no_abandoned_file_alive(table, web):
    tensor = ckptio.open(web.url("m.safetensors"))["embed"][5]
    tensor.to_numpy()
    file = weakref.ref(tensor._node.blob)
    del tensor
    gc.collect()
    assert file() is None


def test_a_row_of_a_real_embedding(hub):
    with ckptio.open("hf://sentence-transformers/all-MiniLM-L6-v2", cache=False) as checkpoint:
        before = checkpoint.traffic
        assert checkpoint["embeddings.word_embeddings.weight"][7592].to_numpy().shape == (384,)
        assert checkpoint.traffic == (before.requests + 1, before.bytes + 384 * 4)
