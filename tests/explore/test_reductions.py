"""`sum`, `mean`, `std`, `min`, `max` and `norm`, as methods and through numpy."""

import itertools
from fractions import Fraction
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st
from safetensors.numpy import save_file

import ckptio
from ckptio._explore import reductions

NAMES = ("sum", "mean", "std", "var", "min", "max", "norm")
FLOATS = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
DTYPES = (*FLOATS, np.int8, np.uint16, np.int64, np.uint64, np.bool_, np.complex64)


def lazy(array):
    return ckptio.Checkpoint({"w": np.asarray(array)})["w"]


def widened(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def expected(name, array, axis):
    if name == "norm":
        return np.sqrt((abs(widened(array)) ** 2).sum(axis))
    return getattr(widened(array), name)(axis)


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(1, 13), max_size=4))
    rng, dtype = np.random.default_rng(draw(st.integers(0, 99))), draw(st.sampled_from(DTYPES))
    values = np.asarray(rng.normal(0, 9, shape) + draw(st.sampled_from([0, 60])))
    values = {"u": abs(values), "b": values > 0, "c": values + 1j * values**2}.get(
        np.dtype(dtype).kind, values
    )
    array = np.array(values, dtype)
    if dtype in FLOATS and (odd := draw(st.sampled_from([0, 0, np.nan, np.inf]))):
        array.flat[rng.integers(array.size)] = odd
    axes = st.integers(-len(shape), len(shape) - 1) if shape else st.nothing()
    axis = draw(st.none() | axes | st.lists(axes, unique_by=lambda a: a % len(shape)).map(tuple))
    order = draw(st.permutations(range(len(shape))))
    return lazy(array).transpose(order), array.transpose(order), axis


@given(cases(), st.sampled_from([4096, 1 << 29]))
def test_reductions_match_numpy_in_float64(case, memory):
    tensor, array, axis = case
    with mock.patch.object(reductions, "_MEMORY", memory), np.errstate(all="ignore"):
        for name in NAMES:
            found, wanted = getattr(tensor, name)(axis), expected(name, array, axis)
            assert isinstance(found, np.ndarray if wanted.ndim else np.generic)
            assert found.shape == wanted.shape
            np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-10, err_msg=name)


@given(cases(), st.booleans())
def test_numpys_reductions_equal_the_methods(case, keepdims):
    tensor, _, axis = case
    for name in ("sum", "mean", "std", "var", "min", "max", "any", "all"):
        found = getattr(np, name)(tensor, axis, keepdims=keepdims)
        np.testing.assert_array_equal(found, getattr(tensor, name)(axis, keepdims=keepdims), strict=True)


BF16 = np.random.default_rng(0).normal(0.1, 0.222, (600, 500)).astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (np.std, {}),
        (np.std, {"ddof": 1, "axis": 0}),
        (np.std, {"correction": 1}),
        (np.std, {"mean": np.float64(0)}),
        (np.std, {"where": BF16 > 0, "axis": 1, "keepdims": True}),
        (np.var, {}),
        (np.var, {"ddof": 1, "where": BF16 > 0}),
        (np.sum, {"initial": 1000}),
        (np.sum, {"dtype": np.float32, "axis": (0, 1)}),
        (np.sum, {"dtype": np.int64}),
        (np.mean, {"where": BF16 > 0, "dtype": np.float64}),
        (np.max, {"where": BF16 < 0, "initial": -9}),
        (np.amin, {"axis": -1}),
        (np.linalg.norm, {}),
        (np.linalg.norm, {"ord": 1, "axis": 0}),
    ],
)
def test_the_keywords_of_numpy_on_bfloat16(function, keywords):
    found, wanted = function(lazy(BF16), **keywords), function(widened(BF16), **keywords)
    np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True)


def test_out_is_filled_without_rounding_to_the_stored_type():
    out = np.zeros(500)
    assert np.mean(lazy(BF16), 0, out=out) is out
    np.testing.assert_allclose(out, widened(BF16).mean(0), rtol=1e-12)
    with pytest.raises(ValueError, match="shape"):
        np.mean(lazy(BF16), out=out)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integers_are_exact(dtype):
    tensor = lazy(np.array([2**60 + 1, 2**60 + 3, 2**60 + 5], dtype))
    assert (int(tensor.sum()), int(tensor.min()), int(tensor.max())) == (3 * 2**60 + 9, 2**60 + 1, 2**60 + 5)
    assert tensor.sum().dtype == tensor.max().dtype == dtype
    assert tensor.std() == pytest.approx(np.std([1, 3, 5]))
    large = np.full(9, 2**62 + 1, dtype)
    assert lazy(large).mean() == float(Fraction(2**62 + 1))
    with pytest.warns(UserWarning, match="does not fit"):
        assert lazy(large).sum() == large.sum()


def test_an_expression_takes_one_pass(tmp_path, web):
    a, b = np.random.default_rng(0).normal(size=(2, 700, 300)).astype(np.float32)
    a[:, 7] *= 50
    save_file({"a": a, "b": b}, tmp_path / "m.safetensors")
    checkpoint = ckptio.open(web.url("m.safetensors"))
    before = checkpoint.traffic.bytes
    assert (checkpoint["a"] - checkpoint["b"]).norm() == pytest.approx(np.linalg.norm(widened(a - b)), 1e-12)
    assert checkpoint.traffic.bytes - before == checkpoint.nbytes
    assert abs(checkpoint["a"]).max(0).argmax() == 7
    assert (checkpoint["a"] > 0).sum() == np.sum(checkpoint["a"] > 0) == (a > 0).sum()


def test_a_transpose_larger_than_memory_takes_one_pass(tmp_path):
    array = np.arange(1100 * 300, dtype=np.float32).reshape(1100, 300)
    save_file({"w": array}, tmp_path / "m.safetensors")
    checkpoint = ckptio.open(tmp_path / "m.safetensors")
    before = checkpoint.traffic.bytes
    with mock.patch.object(reductions, "_MEMORY", 1 << 19):
        np.testing.assert_array_equal(abs(checkpoint["w"].T).max(1), array.max(0))
    assert checkpoint.traffic.bytes - before == array.nbytes


def test_empty_tensors_and_bad_arguments():
    empty = lazy(np.zeros((0, 3), np.float32))
    assert (empty.sum(), empty.norm(), empty.sum(0).tolist(), empty.max(1).shape) == (0, 0, [0, 0, 0], (0,))
    assert np.isnan(empty.mean())
    assert np.max(empty, initial=2) == 2
    with pytest.raises(ckptio.Error, match="'w' is empty"):
        empty.max()
    with pytest.raises(ckptio.Error, match=r"shape \(0, 3\): axis 2"):
        empty.sum(2)
    with pytest.raises(np.exceptions.AxisError):
        np.sum(empty, 2)
    with pytest.raises(TypeError, match="'dim'"):
        empty.sum(dim=0)


def test_statistics_give_the_first_nan(tmp_path, cli):
    array = np.ones((900, 400), np.float32)
    array[0, 1], array[700, 42], array[800, 3] = np.inf, np.nan, np.nan
    save_file({"bad": array, "good": array[1]}, tmp_path / "m.safetensors")
    checkpoint = ckptio.open(tmp_path / "m.safetensors")
    rows = checkpoint.stats(memory="1MiB").to_pylist()
    assert [row["first_nan"] for row in rows] == [700 * 400 + 42, None]
    assert checkpoint["bad"].stats() == rows[0]
    assert checkpoint.stats(sample="1MB")["first_nan"].null_count == 2
    assert "first NaN: bad[700, 42]" in cli("stats", tmp_path / "m.safetensors").stdout


def test_a_small_tensor_is_reduced_with_one_read_and_no_thread(tmp_path):
    array = np.random.default_rng(0).normal(size=(64, 128)).astype(np.float32)
    np.save(tmp_path / "w.npy", array)
    model = ckptio.open(tmp_path / "w.npy")
    (tensor,), wide = model.values(), array.astype(np.float64)
    before = model.traffic.requests
    with mock.patch("ckptio._core.workers.Workers.submit", side_effect=AssertionError):
        assert tensor.norm() == pytest.approx(np.linalg.norm(wide), rel=1e-13)
        assert abs(tensor - 1).max() == abs(array - 1).max()
        assert tensor.stats()["std"] == pytest.approx(wide.std(), rel=1e-12)
    assert model.traffic.requests - before == 3


@pytest.mark.parametrize("shape", [(3000, 4), (50, 40, 3, 3), (30, 200), (7, 1, 900, 1), (2, 3, 130)])
@pytest.mark.parametrize("memory", [1 << 19, 1 << 29])
def test_every_choice_of_long_and_short_axes_adds_up_in_float64(shape, memory):
    array = (np.random.default_rng(0).normal(size=shape) + 1000).astype(np.float32)
    tensor, wide = ckptio.Checkpoint({"w": array})["w"], array.astype(np.float64)
    choices = [axes for n in range(len(shape)) for axes in itertools.combinations(range(len(shape)), n + 1)]
    with mock.patch.object(reductions, "_MEMORY", memory):
        for axes in choices:
            for name in ("sum", "max", "var"):
                expected = getattr(wide, name)(axes)
                np.testing.assert_allclose(getattr(tensor, name)(axes), expected, rtol=1e-10, strict=True)
            np.testing.assert_allclose(tensor.norm(axes), np.sqrt((wide**2).sum(axes)), rtol=1e-13)
