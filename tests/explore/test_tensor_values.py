"""A tensor has one meaning: what numpy, torch and Python make of it, and what stays lazy."""

import operator
import pickle
from collections import deque

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import ckptio
from support.values import describe

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def lazy(array):
    return ckptio.Checkpoint({"w": array})["w"]


def assert_equal(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("name", NARROW)
def test_every_narrow_value_is_widened_exactly(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    tensor = lazy(array := bits.view(dtype))
    with np.errstate(invalid="ignore"):
        wanted = array.astype(np.float32)
    for found in (tensor.to_numpy(), np.asarray(tensor), tensor.to_torch(dtype=torch.float32).numpy()):
        assert_equal(found, wanted)
        assert found.flags.writeable
    assert_equal(tensor.to_numpy(raw=True), bits)
    checkpoint = ckptio.Checkpoint({"w": tensor})
    for kept in (
        tensor.to_numpy(dtype=tensor.dtype),
        np.asarray(tensor, dtype),
        tensor.to_torch(),
        checkpoint.to_numpy()["w"],
        next(checkpoint.chunks()).to_numpy(),
    ):
        assert describe(kept) == describe(array)


def test_a_dtype_is_chosen_in_any_spelling():
    tensor = lazy(np.array([1.5, 1 / 3], np.float16))
    assert tensor.to_numpy().dtype == np.asarray(tensor).dtype == np.float16
    for dtype in ("float64", float, "f8", np.float64, torch.float64):
        assert (tensor.to_numpy(dtype=dtype).dtype, tensor.to_torch(dtype=dtype).dtype) == (
            "f8",
            torch.float64,
        )
    assert tensor.to_numpy("bf16", raw=True).tolist() == [0x3FC0, 0x3EAB]


def test_the_methods_of_the_array_add_up_rightly():
    stored = np.random.default_rng(0).normal(1, 0.2, (576, 1536)).astype(ml_dtypes.bfloat16)
    array, exact = lazy(stored).to_numpy(), stored.astype(np.float64)
    found, wanted = ([each.mean(), each.std(), (each * each).sum()] for each in (array, exact))
    np.testing.assert_allclose(found, wanted, 1e-5)


ADDING = {
    **{each.__name__: each for each in (np.nanmean, np.nansum, np.nanstd, np.average, np.linalg.norm)},
    "cumsum": lambda t: np.cumsum(t)[-1],
    "of abs": lambda t: np.sum(np.abs(t)),
    "of squares": lambda t: np.square(t).mean(),
    "reduce": lambda t: np.add.reduce(t, None),
    "einsum": lambda t: np.einsum("ij,ij", t, t),
    "by keyword": lambda t: np.nansum(a=t),
    "in a list": lambda t: np.linalg.multi_dot([t, t.T, t])[0, 0],
    "where": lambda t: np.sum(t, where=True),
}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("name", ADDING)
def test_numpy_never_adds_up_in_a_narrow_float(dtype, name):
    stored = np.random.default_rng(0).uniform(0, 4, (128, 384)).astype(dtype)
    assert float(ADDING[name](lazy(stored))) == pytest.approx(ADDING[name](stored.astype(np.float64)), 1e-4)


def test_numpy_reads_nothing_for_shapes_and_keeps_float16_that_it_only_moves(tmp_path):
    save_file({"w": (array := np.ones((300, 600), np.float16))}, tmp_path / "m.safetensors")
    checkpoint = ckptio.open(tmp_path / "m.safetensors")
    tensor, before = checkpoint["w"], checkpoint.traffic
    assert (np.shape(tensor), np.ndim(tensor), np.size(tensor)) == ((300, 600), 2, 180_000)
    for moved in (np.transpose(tensor, (1, 0)), np.moveaxis(tensor, 0, 1)):
        assert (type(moved), moved.shape) == (ckptio.Tensor, (600, 300))
    assert checkpoint.traffic == before
    np.save(tmp_path / "w.npy", tensor)
    assert_equal(np.load(tmp_path / "w.npy"), array)
    assert_equal(np.concatenate(deque([tensor, array])), np.concatenate([array, array]))


def test_numpys_other_functions_give_arrays_and_write_to_no_tensor():
    tensor = lazy(array := np.arange(6.0).reshape(2, 3))
    for call in (np.sort, np.exp, lambda t: np.subtract(t, t), lambda t: np.clip(t, 1, 2), np.count_nonzero):
        assert_equal(call(tensor), call(array))
        assert type(call(tensor)) is type(call(array))
    total = np.ones((2, 3))
    total += tensor
    assert_equal(total, array + 1)
    assert (np.ma.masked_less(array, 1) + tensor).sum() == (tensor + np.ma.masked_less(array, 1)).sum() == 30
    for write in (
        lambda: np.exp(array, out=tensor),
        lambda: np.copyto(tensor, 0),
        lambda: np.add.at(tensor, 0, 1),
    ):
        with pytest.raises(TypeError, match="cannot be written to"):
            write()


def test_equality_compares_elements_and_keys_stay_identities():
    array = np.arange(4, dtype=np.float32)
    a, b = lazy(array), lazy(array.copy())
    assert (a == b).all() and not (a != b).any() and (a == torch.arange(4)).all()
    assert_equal((a == [0, 1, 0, 0]).to_numpy(), [True, True, False, False])
    assert {a: 1, b: 2}[b] == 2 and a in {a} and b not in {a}
    assert (a == None, a != "text", 3 in a, 4 in a, None in a) == (False, True, True, False, False)  # noqa: E711
    with pytest.raises(TypeError, match=r"\.all\(\).*`is`"):
        assert a in [b]


EDITS = [
    lambda t: t / abs(t).max(1, keepdims=True),
    lambda t: t - t.mean(1, keepdims=True),
    lambda t: t.mean(0) - t,
    lambda t: t - t.mean(),
    lambda t: t.mean() - t,
    lambda t: np.float32(2) * t / np.linalg.norm(t),
]


@pytest.mark.parametrize("edit", EDITS)
def test_a_tensor_and_its_own_reduction_stay_lazy(tmp_path, edit):
    array = np.random.default_rng(0).normal(1, 1, (512, 1024)).astype(np.float32)
    save_file({"w": array}, tmp_path / "m.safetensors")
    checkpoint = ckptio.open(tmp_path / "m.safetensors")
    before, result = checkpoint.traffic.bytes, edit(checkpoint["w"])
    assert (type(result), result.dtype) == (ckptio.Tensor, "float32")
    np.testing.assert_allclose(result[:2], edit(array)[:2], atol=1e-5)
    assert checkpoint.traffic.bytes - before < 1.2 * array.nbytes
    plan = ckptio.plan(ckptio.Checkpoint({"w": result}), tmp_path / "out.safetensors")
    ckptio.Plan.from_json(plan.to_json()).run()
    np.testing.assert_allclose(load_file(tmp_path / "out.safetensors")["w"], edit(array), atol=1e-5)


@pytest.mark.parametrize("function", [operator.add, operator.truediv, operator.pow, operator.lt, operator.eq])
@pytest.mark.parametrize("other", [np.float64(0.1), np.int64(2), np.bool_(True), np.array(0.5), np.ones(3)])
def test_numpys_operands_are_lazy_on_either_side(function, other):
    for array in (np.array([0.1, 2, 3], np.float32), np.array([1, 2, 3], np.int8)):
        for found, wanted in [
            (function(lazy(array), other), function(array, other)),
            (function(other, lazy(array)), function(other, array)),
        ]:
            is_single = array.dtype == np.float32 and wanted.dtype.kind == "f"
            assert (type(found), found.dtype) == (ckptio.Tensor, "float32" if is_single else wanted.dtype)
            np.testing.assert_allclose(found.to_numpy(float), wanted, 1e-6)


def test_an_operand_is_taken_as_it_was():
    offsets = np.ones(3, np.float32)
    result = lazy(np.zeros(3, np.float32)) + offsets
    offsets[:] = 7
    assert result.to_numpy().tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("mistake", "error", "ours"),
    [
        (lambda t: t.float(), AttributeError, 't.cast("float32")'),
        (lambda t: t.numpy(), AttributeError, "t.to_numpy()"),
        (lambda t: t.abs(), AttributeError, "abs(t)"),
        (lambda t: t.sum(dim=0), TypeError, "axis="),
        (lambda t: t.argmax(dim=0), TypeError, "axis="),
        (lambda t: t.mean(0, keepdim=True), TypeError, "keepdims="),
        (lambda t: t.clip(min=0), TypeError, "low="),
        (lambda t: ckptio.concat([t, t], dim=0), TypeError, "axis="),
    ],
)
def test_torchs_words_give_ours(mistake, error, ours):
    with pytest.raises(error) as caught:
        mistake(lazy(np.ones(2)))
    assert str(caught.value).endswith(f"write {ours}")


@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("to", ["safetensors", "torch"])
def test_one_tensor_pickles_alone(tmp_path, quantize, to):
    sizes, name = [], "layers.0.up_proj.weight"
    for count in (2, 200):
        weights = {f"layers.{i}.up_proj.weight": np.full((16, 16), i + 1, np.float32) for i in range(count)}
        source = ckptio.Checkpoint(weights, config={"hidden_size": 16})
        ckptio.convert(source, tmp_path / str(count), quantize=quantize, to=to, fsync=False)
        tensor = ckptio.open(tmp_path / str(count))[name]
        wanted = tensor.to_numpy()
        sizes.append(len(pickled := pickle.dumps(tensor)))
        assert_equal(pickle.loads(pickled).to_numpy(), wanted)
    assert sizes[1] < sizes[0] + 100 < 4000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_every_way_to_a_quantised_weight_gives_the_same_values(scheme):
    name, dense = "layers.0.q_proj.weight", np.random.default_rng(0).normal(0, 0.02, (128, 128))
    source = ckptio.Checkpoint({name: dense.astype(ml_dtypes.bfloat16)}, config={"dtype": "bfloat16"})
    weight = source.quantize(scheme)[name]
    values = weight.to_numpy()
    assert np.linalg.norm(values - dense) < 0.15 * np.linalg.norm(dense)
    assert np.max(weight) == weight.max() == weight.stats()["max"] == weight.topk(1).values[0] == values.max()
    assert_equal(weight.argmax(0), values.argmax(0))
    assert_equal(weight.map_rows(np.sort)[3:5, 7].to_numpy(), np.sort(values)[3:5, 7])
    assert_equal(ckptio.where(weight < 0, 0, weight).T.to_numpy(), np.maximum(values, 0).T)
    exact = weight.dequantize().to_numpy()
    assert_equal(weight.T[5].dequantize().to_numpy(), exact.T[5])
    assert_equal(exact.astype(ml_dtypes.bfloat16).astype(np.float32), values)
