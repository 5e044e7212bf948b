"""Each operation equals numpy's, over dtypes, NaN, empty and scalar tensors, slices and small budgets."""

import operator
import pickle
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import basic_indices
from safetensors.numpy import save_file

import ckptio
from ckptio._explore import ranking, reductions

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = ["int8", "uint8", "int32", "int64", "uint64"]
REALS = [*FLOATS, *INTEGERS, "bool"]
SHAPES = [(), (1,), (7,), (0,), (0, 7), (5, 0), (1, 7), (5, 1), (5, 7), (3, 5, 7), (230, 190)]
seeds = st.integers(0, 999)


def lazy(array):
    return ckptio.Checkpoint({"w": np.asarray(array)})["w"]


def wide(array):
    is_narrow = "float" in array.dtype.name and array.itemsize < 4
    return array.astype(np.float32) if is_narrow else array


def random_array(dtype, shape, seed):
    """Few distinct values, so that there are ties and zeros; and in some float arrays, NaN and infinities."""
    random = np.random.default_rng(seed)
    values = np.asarray(random.integers(0 if dtype[0] in "ub" and dtype != "bfloat16" else -6, 7, shape))
    if dtype == "bool":
        return np.asarray(values > seed % 8 - 1)
    if "float" in dtype:
        values = np.asarray(values / 2)
        for odd in [np.nan, np.inf, -np.inf][: seed % 4]:
            values[random.random(shape) < 0.1] = odd
    return values.astype(getattr(ml_dtypes, dtype, dtype))


@st.composite
def tensors(draw, dtypes=REALS, shapes=SHAPES, *, moved=True):
    """A tensor, perhaps sliced and transposed, and the array that it computes as."""
    array = random_array(draw(st.sampled_from(dtypes)), draw(st.sampled_from(shapes)), draw(seeds))
    tensor = lazy(array)
    if moved and draw(st.booleans()):
        key = draw(basic_indices(array.shape))
        tensor, array = tensor[key], np.asarray(array[key])
    if moved and draw(st.booleans()):
        tensor, array = tensor.T, array.T
    return tensor, wide(array)


def assert_equal(found, wanted):
    np.testing.assert_array_equal(found, wanted, strict=True)


def check(data, tensor, wanted, rtol=0):
    """The tensor has these values: whole, sliced and streamed in little memory."""
    wanted, key = np.asarray(wanted), data.draw(basic_indices(tensor.shape))
    size = data.draw(st.sampled_from([64, 3000])) + tensor.nbytes // 20
    chunks = ckptio.Checkpoint({"t": tensor}).chunks(chunk_size=size, memory=4 * size)
    streamed = np.concatenate([chunk.to_numpy().reshape(-1) for chunk in chunks]).reshape(tensor.shape)
    for found, expected in [
        (tensor.to_numpy(), wanted),
        (tensor[key].to_numpy(), wanted[key]),
        (pickle.loads(pickle.dumps(tensor)).T.to_numpy(), wanted.T),
        (streamed, wanted),
    ]:
        if rtol and wanted.dtype.kind == "f":
            np.testing.assert_allclose(wide(found), wide(np.asarray(expected)), rtol, strict=True)
        else:
            assert_equal(wide(found), wide(np.asarray(expected)))


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@given(st.data(), tensors(), st.sampled_from(["sqrt", "sign", "isnan"]))
def test_functions_of_one_tensor(data, pair, name):
    tensor, array = pair
    if (name, array.dtype) == ("sign", bool):
        with pytest.raises(ckptio.PlanError, match="cannot sign with bool"):
            tensor.sign()
    else:
        check(data, getattr(tensor, name)(), getattr(np, name)(array))


@given(st.data(), tensors([*FLOATS, *INTEGERS]), st.sampled_from([0, 2, 3, 0.5, -1.5]))
def test_powers(data, pair, number):
    tensor, array = pair
    check(data, tensor**number, np.power(array, number), 1e-6)
    check(data, 1.5**tensor, np.power(1.5, array), 1e-6)
    check(data, tensor ** abs(tensor), np.power(array, abs(array)), 1e-6)


@given(st.data(), tensors([*FLOATS, *INTEGERS]), *[st.sampled_from([None, 0, 2, 1.5, np.nan])] * 2)
def test_clip(data, pair, low, high):
    tensor, array = pair
    check(data, tensor.clip(low, high), np.clip(array, low, high))
    check(data, tensor.clip(-1000, 2**70), np.clip(array, -1000, 2**70))
    check(data, tensor.clip(high=abs(tensor)), np.clip(array, None, abs(array)))


@given(st.data(), tensors(["bool", "int8", "int32"], [(), (5, 7)], moved=False), tensors(["bool", "uint8"]))
def test_logic(data, first, second):
    (a, left), (b, right) = first, second
    check(data, ~b, ~right)
    for function in (operator.and_, operator.or_, operator.xor):
        check(data, function(True, b), function(True, right))
        if right.shape in [(), (7,), (5, 1), (3, 5, 7)]:
            check(data, function(a, b), function(left, right))


BROADCAST = [(), (7,), (5, 1), (5, 7), (3, 5, 7)]
broadcastable = tensors(shapes=BROADCAST, moved=False)


@given(st.data(), broadcastable, broadcastable, st.sampled_from([operator.eq, operator.ne, operator.le]))
def test_comparisons(data, first, second, function):
    (a, left), (b, right) = first, second
    for operands in [(a, b), (a, right), (left, b), (a, right.tolist())]:
        check(data, function(*operands), function(left, right))


@settings(max_examples=300)
@given(st.data(), broadcastable, broadcastable, broadcastable, st.sampled_from([0, 1, 0.1, np.nan, True]))
def test_where(data, condition, first, second, number):
    (c, holds), (a, left), (b, right) = condition, first, second
    for x, y, wanted in [
        (a, b, np.where(holds, left, right)),
        (a, number, np.where(holds, left, number)),
        (number, b, np.where(holds, number, right)),
        (number, 2, np.where(holds, number, 2)),
    ]:
        found = ckptio.where(data.draw(st.sampled_from([c, holds])), x, y)
        # As in all arithmetic, integers do not widen a float32, and neither do two numbers.
        is_single = wanted.dtype == np.float64 and found.dtype == "float32"
        assert not is_single or "float64" not in [getattr(each, "dtype", None) for each in (x, y)]
        check(data, found, wanted.astype(np.float32) if is_single else wanted)


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "complex128"])
def test_where_keeps_a_type_that_holds_both_choices(dtype):
    array = random_array(dtype, (5, 7), 0)
    pruned = ckptio.where(abs(lazy(array)) < 2, 0, lazy(array))
    assert_equal(pruned.to_numpy(dtype), np.where(abs(wide(array)) < 2, np.zeros_like(array), array))
    assert pruned.dtype == dtype


@given(st.data(), tensors([*FLOATS, "int32"]), seeds)
def test_products_with_a_vector(data, pair, seed):
    tensor, array = pair
    if not array.ndim or not np.isfinite(array).all():
        return
    right, left = (random_array(array.dtype.name, (array.shape[axis],), 4 * seed) for axis in (-1, 0))
    check(data, tensor @ lazy(right), array @ right)
    check(data, tensor @ right, array @ right)
    if array.ndim <= 2:
        check(data, left @ tensor, left @ array)


@given(tensors([*REALS, "complex64"]), st.data(), st.booleans(), st.sampled_from([4096, 1 << 29]))
def test_any_all_argmax_and_argmin(pair, data, keepdims, memory):
    tensor, array = pair
    axis = data.draw(st.sampled_from([None, *range(-array.ndim, array.ndim)]))
    with mock.patch.object(reductions, "_MEMORY", memory):
        for name in ("any", "all", "argmax", "argmin"):
            try:
                wanted = getattr(array, name)(axis, keepdims=keepdims)
            except ValueError:
                with pytest.raises(ValueError, match=r"'w'.*empty"):
                    getattr(tensor, name)(axis)
                continue
            for found in (
                getattr(tensor, name)(axis, keepdims=keepdims),
                getattr(np, name)(tensor, axis, keepdims=keepdims),
            ):
                assert type(found) is type(wanted)
                assert_equal(found, wanted)


@settings(max_examples=200)
@given(tensors(), st.data(), st.sampled_from([4096, 1 << 29]))
def test_topk(pair, data, memory):
    tensor, flat = pair[0], pair[1].reshape(-1)
    k = data.draw(st.integers(0, flat.size))
    with mock.patch.object(ranking, "_MEMORY", memory):
        values, positions = tensor.topk(k)
    numbers = flat.astype(np.float64)
    wanted = np.lexsort((-np.nan_to_num(numbers), ~np.isnan(numbers)))[:k]
    assert_equal(positions, wanted)
    assert_equal(values, flat[wanted])


ROW_FUNCTIONS = [
    np.negative,
    lambda x: np.sort(x, -1) if x.ndim else x,
    lambda x: x[..., ::-1] if x.ndim else x,
]


@given(st.data(), tensors([*FLOATS, *INTEGERS]), st.sampled_from(ROW_FUNCTIONS))
def test_map_rows(data, pair, function):
    tensor, array = pair
    check(data, tensor.map_rows(function), function(array))
    check(data, (tensor.map_rows(function, "float64") + 1).T, (function(array).astype(np.float64) + 1).T)


@given(tensors([*REALS, "complex64"]), st.data())
def test_numpys_words(pair, data):
    tensor, array = pair
    assert tensor.size == array.size
    check(data, tensor.flatten(), array.flatten())
    for dtype in [complex, "c8"] if array.dtype.kind == "c" else [float, "f4", np.float64, bool]:
        check(data, tensor.astype(dtype), array.astype(dtype))
    if array.size == 1:
        assert type(tensor.item()) is type(array.item())
        assert_equal([tensor.item(), complex(tensor)], [array.item(), complex(array.item())])


def test_the_new_operations_run_from_a_stored_plan(tmp_path):
    array = random_array("float32", (5, 7), 0)
    save_file({"w": array}, tmp_path / "m.safetensors")

    def build(t, where, sqrt, sign):
        chosen = where((t > 1) | ~(t == t[0]), sqrt(abs(t)) ** 2, 0.25)
        return (chosen.clip(0.5, 2) * sign(t) - t.max(1, keepdims=True)) @ t[0]

    tensor = build(
        ckptio.open(tmp_path / "m.safetensors")["w"], ckptio.where, ckptio.Tensor.sqrt, ckptio.Tensor.sign
    )
    text = ckptio.plan(ckptio.Checkpoint({"t": tensor}), tmp_path / "out").to_json()
    ckptio.Plan.from_json(text).run()
    np.testing.assert_allclose(
        ckptio.open(tmp_path / "out")["t"], build(array, np.where, np.sqrt, np.sign), 1e-5
    )
    for damage in ("0000803e00", "not hex!"):
        with pytest.raises(ckptio.PlanError, match="damaged"):
            ckptio.Plan.from_json(text.replace("0000803e", damage))


@pytest.mark.parametrize("spoil", [lambda t: t.sqrt(), lambda t: t**0.5, lambda t: t.map_rows(np.log)])
def test_a_new_nan_is_a_doubt(tmp_path, spoil):
    with pytest.raises(ckptio.DoubtError, match="NaN or infinite"):
        ckptio.convert(ckptio.Checkpoint({"t": spoil(lazy([[1.0, -1.0]]))}), tmp_path / "new")
    assert not ckptio.convert(ckptio.Checkpoint({"t": spoil(lazy([[1.0, np.nan]]))}), tmp_path / "old").doubts


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_that_is_not_chosen_is_no_doubt(tmp_path, dtype):
    t = lazy(np.array([[4, -1]], np.float32)).cast(dtype)
    roots = ckptio.where(t > 0, t.sqrt(), 0).cast(dtype)
    assert not ckptio.convert(ckptio.Checkpoint({"t": roots}), tmp_path).doubts
    assert ckptio.open(tmp_path)["t"].to_numpy().tolist() == [[2, 0]]


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda t: t & t, ckptio.PlanError, "cannot bitwise_and with float64 and float64"),
        (lambda t: (t.astype(int) ** -1).to_numpy(), ckptio.PlanError, r"'w'.*negative.*Cast to a float"),
        (lambda t: t @ t[0, :2], ckptio.PlanError, r"\(2, 3\) and \(2,\)"),
        (lambda t: t @ 2, ckptio.PlanError, "no number"),
        (lambda t: t == t.T, ckptio.PlanError, "do not broadcast"),
        (lambda t: t.clip("a"), TypeError, "clip takes tensors, arrays and numbers, not a str"),
        (lambda t: ckptio.where(t > 0, None, t), TypeError, "not a NoneType"),
        (lambda t: ckptio.where(t > 0, t.astype("i1"), 1000), ckptio.PlanError, "int8 and a number"),
        (lambda t: t.map_rows(abs, "Q4_0"), ckptio.UnsupportedError, "cannot be stored as Q4_0"),
        (lambda t: t.topk(1, dim=0), TypeError, "it has no axis"),
        (lambda t: t.topk(7), ValueError, "has 6 values"),
        (lambda t: (t * 1j).topk(1), ValueError, "no order"),
        (lambda t: t.argmax(2), ValueError, "no axis 2"),
        (lambda t: t.argmax((0, 1)), TypeError, "tuple"),
        (lambda t: t.item(), ValueError, r"shape \(2, 3\)"),
        (float, TypeError, "only one value"),
        (lambda t: t.astype("text"), ValueError, "not a dtype"),
    ],
)
def test_mistakes_are_named(mistake, error, text):
    with pytest.raises(error, match=text):
        mistake(lazy(np.ones((2, 3))))
