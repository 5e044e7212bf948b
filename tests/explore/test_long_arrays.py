"""Long vectors multiply in bounded memory, and a slice of a large array pickles alone."""

import pickle
import tracemalloc

import numpy as np
import pytest

import ckptio


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool", "complex64"])
def test_long_vectors_multiply_as_short_ones_do(monkeypatch, dtype):
    a, b = np.random.default_rng(0).integers(0, 100, (2, 1000)).astype(dtype)
    tensors = ckptio.Checkpoint({"a": a, "b": b})
    wanted = (tensors["a"] @ tensors["b"]).to_numpy()
    monkeypatch.setattr("ckptio._api.tensor._LONGEST_LAZY_DOT", 10)
    for product in tensors["a"] @ tensors["b"], tensors["a"] @ b, a @ tensors["b"]:
        assert product.dtype == wanted.dtype and product.item() == wanted.item()


def test_long_vectors_are_not_held_whole():
    ones = ckptio.Checkpoint({"v": np.zeros(40_000_000, "int8")})["v"].cast("float32") + 1
    tracemalloc.start()
    try:
        assert (ones @ ones).item() == ones.size
        assert tracemalloc.get_traced_memory()[1] < ones.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "cut", [lambda t: t[3], lambda t: t[:, 5], lambda t: t.T[:2] * 2, lambda t: t[[1, 4]]]
)
def test_a_slice_of_an_array_pickles_only_its_own_values(cut):
    array = np.random.default_rng(0).random((500, 500), "float32")
    pickled = pickle.dumps(cut(ckptio.Checkpoint({"a": array})["a"]))
    assert len(pickled) < array.nbytes // 50 and np.array_equal(pickle.loads(pickled), cut(array))
