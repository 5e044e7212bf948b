"""Lazy arithmetic gives what numpy gives, however it is sliced, streamed or stored."""

import json
import operator
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as shapes
from safetensors.numpy import load_file, save_file

import ckptio
from support.values import describe

SHAPES = [(), (1,), (6,), (6, 1), (1, 6), (6, 6), (4, 6), (6, 4), (2, 6, 6), (0, 6), (150, 150), (150,)]
DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "int64"]
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.fixture(scope="module")
def operands(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("arithmetic"), np.random.default_rng(0)
    arrays = {
        f"{dtype}{shape}": np.asarray(random.integers(-9, 10, shape)).astype(getattr(ml_dtypes, dtype, dtype))
        for dtype in DTYPES
        for shape in SHAPES
    }
    save_file(arrays, folder / "m.safetensors")
    checkpoint = ckptio.open(folder / "m.safetensors")
    return [(checkpoint[name], array) for name, array in arrays.items()]


def promoted(*arrays):
    """Floats compute in float32, or in float64 if an operand is that."""
    names = [array.dtype.name for array in arrays]
    if not any("float" in name for name in names):
        return arrays
    return [array.astype("float64" if "float64" in names else "float32") for array in arrays]


def fits(function, *arrays):
    try:
        function(*(np.broadcast_to(np.int8(1), array.shape) for array in arrays))
    except ValueError:
        return False
    return True


def step(data, made, operands):
    """One more operation, on the last result and perhaps an earlier one."""
    tensor, array = made[-1]
    kind = data.draw(
        st.sampled_from(["binary", "binary", "number", "unary", "@", "index", "T", "flat", "stack"])
    )
    if kind == "binary":
        function = data.draw(st.sampled_from(BINARY))
        fitting = [pair for pair in made + operands if fits(np.add, array, pair[1])]
        pairs = data.draw(st.permutations([made[-1], data.draw(st.sampled_from(fitting))]))
        return function(*(each for each, _ in pairs)), function(*promoted(*(each for _, each in pairs)))
    if kind == "number":
        function, number = data.draw(st.sampled_from(BINARY)), data.draw(st.sampled_from([2, -3, 0.5, 0.1]))
        if data.draw(st.booleans()):
            return function(number, tensor), function(number, *promoted(array))
        return function(tensor, number), function(*promoted(array), number)
    if kind == "unary":
        function = data.draw(st.sampled_from([operator.neg, abs]))
        return function(tensor), function(*promoted(array))
    if kind == "@" and array.ndim == 2:
        fitting = [pair for pair in operands if pair[1].ndim == 2 and fits(np.matmul, array, pair[1])]
        other, other_array = data.draw(st.sampled_from(fitting or [(tensor.T, array.T)]))
        left, right = promoted(array, other_array)
        if left.dtype == "float32" and np.isfinite(left).all() and (left == np.round(left)).all():
            return tensor @ other, (left.astype("float64") @ right).astype("float32")
        return (tensor @ other, left @ right) if left.dtype.kind == "i" else made[-1]
    if kind == "index":
        index = data.draw(shapes.basic_indices(array.shape, allow_newaxis=True))
        return tensor[index], array[index]
    if kind == "stack" and array.ndim < 4:
        axis = data.draw(st.integers(-array.ndim - 1, array.ndim))
        return ckptio.stack([tensor, tensor], axis), np.stack([array, array], axis)
    return (tensor.T, array.T) if kind == "T" else (tensor.reshape(-1), array.reshape(-1))


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@settings(max_examples=400)
@given(st.data())
def test_random_expressions_equal_numpys(operands, tmp_path_factory, data):
    made = [data.draw(st.sampled_from(operands))]
    with np.errstate(all="ignore"):
        for _ in range(data.draw(st.integers(1, 7))):
            tensor, array = step(data, made, operands)
            made.append((tensor, np.asarray(array)))
    tensor, array = made[-1]
    assert (tensor.dtype, tensor.shape) == (array.dtype, array.shape)
    assert_equal(tensor.to_numpy(tensor.dtype), array)
    model = ckptio.Checkpoint({"t": tensor})
    size = data.draw(st.sampled_from([40, 1000, 30_000])) + array.nbytes // 50
    streamed = b"".join(chunk.data for chunk in model.chunks(chunk_size=size, memory=4 * size))
    assert_equal(np.frombuffer(streamed, array.dtype).reshape(array.shape), array)
    if data.draw(st.integers(0, 9)) == 0:
        dest = tmp_path_factory.mktemp("out") / "t.safetensors"
        plan = ckptio.plan(model, dest, fsync=False, allow=["non-finite", "all-zero"])
        ckptio.Plan.from_json(plan.to_json()).run()
        assert_equal(load_file(dest)["t"], array)


@pytest.mark.parametrize("function", COMPARISONS)
@pytest.mark.parametrize("number", [0, 0.1, 1000, float("nan"), True])
def test_comparisons_with_a_number(operands, function, number):
    for tensor, array in operands[5 :: len(SHAPES)]:
        assert_equal(function(tensor, number).to_numpy(), function(*promoted(array), number))
        assert_equal(function(number, tensor).to_numpy(), function(number, *promoted(array)))


def test_a_result_is_rounded_once():
    a, b = (ckptio.Checkpoint({"t": np.array([value], ml_dtypes.bfloat16)})["t"] for value in (256, 1))
    assert (a + b + b).cast("bfloat16").to_numpy().tolist() == [258]


def test_complex_numbers_compute():
    z = np.array([[1 + 2j, 3 - 1j]], np.complex64)
    tensor = ckptio.Checkpoint({"z": z})["z"]
    assert_equal(abs(tensor * 1j + tensor).to_numpy(), abs(z * 1j + z))
    assert_equal((tensor.T @ tensor).to_numpy(), z.T @ z)


@pytest.mark.parametrize("build", [operator.add, operator.matmul, lambda *both: ckptio.stack(both)])
def test_mismatched_shapes_name_both_tensors(build):
    model = ckptio.Checkpoint({"left": np.ones((2, 3)), "right": np.ones((4, 5))})
    with pytest.raises(ckptio.PlanError, match=r"'left'.*'right'") as caught:
        build(model["left"], model["right"])
    assert "2, 3" in str(caught.value) and "4, 5" in str(caught.value)


def test_what_numpy_refuses_is_refused_when_it_is_built():
    model = ckptio.Checkpoint({"flags": np.ones(2, bool), "codes": np.ones(2, np.int8)})
    for build in (lambda: -model["flags"], lambda: model["codes"] + 1000):
        with pytest.raises(ckptio.PlanError, match="cast first"):
            build()


def test_an_overflow_is_reported_from_any_depth(tmp_path):
    model = ckptio.Checkpoint({"a": np.full(4, 6e4, np.float32)})
    with pytest.raises(ckptio.DoubtError, match="overflowed"):
        ckptio.convert(ckptio.Checkpoint({"t": (model["a"] + model["a"]).cast("float16")}), tmp_path)


@pytest.fixture
def lora(tmp_path, web):
    random = np.random.default_rng(0)
    arrays = {"w": (4096, 1536), "b": (4096, 8), "a": (8, 1536)}
    arrays = {name: random.integers(-9, 9, shape).astype("f4") for name, shape in arrays.items()}
    save_file({"w": arrays["w"]}, tmp_path / "w.safetensors")
    save_file({name: arrays[name] for name in "ab"}, tmp_path / "ab.safetensors")
    return ckptio.open(web.url("w.safetensors")), ckptio.open(web.url("ab.safetensors")), arrays


def traffic_of(checkpoint, read):
    before = checkpoint.traffic
    read()
    return tuple(np.subtract(checkpoint.traffic, before))


@pytest.mark.parametrize(
    "read", [lambda t: t.to_numpy(), lambda t: list(ckptio.Checkpoint({"t": t}).chunks(chunk_size="4MiB"))]
)
def test_an_update_reads_each_input_once(lora, read):
    base, adapter, arrays = lora
    merged = base["w"] + (adapter["b"] @ adapter["a"]) * 0.5
    alone, listing = traffic_of(base, lambda: read(base["w"])), adapter.traffic
    assert traffic_of(base, lambda: read(merged)) == alone
    assert tuple(np.subtract(adapter.traffic, listing)) == (1, adapter.nbytes)
    assert traffic_of(base, lambda: read(base["w"] * base["w"] - abs(base["w"]))) == alone
    assert_equal(merged.to_numpy(), arrays["w"] + (arrays["b"] @ arrays["a"]) * 0.5)


def test_a_slice_of_an_update_reads_only_what_it_needs(lora):
    base, adapter, arrays = lora
    rows = (base["w"] + adapter["b"] @ adapter["a"])[100:102]
    assert traffic_of(base, rows.to_numpy) == (1, 2 * 1536 * 4)
    assert_equal(rows.to_numpy(), (arrays["w"] + arrays["b"] @ arrays["a"])[100:102])


def test_the_estimate_is_what_is_read(lora, tmp_path):
    base, adapter, _ = lora
    merged = ckptio.Checkpoint({"w": (base["w"] + adapter["b"] @ adapter["a"]).T})
    plan = ckptio.plan(merged, tmp_path / "out", memory="32MiB")
    assert traffic_of(merged, plan.run) == (plan.estimate.reads, plan.estimate.read_bytes)


def test_the_output_does_not_depend_on_the_memory(tmp_path):
    random = np.random.default_rng(0)
    model = ckptio.Checkpoint({name: random.standard_normal((301, 301), np.float32) for name in "ab"})
    product = ckptio.Checkpoint({"t": model["a"] @ model["b"]})
    assert (
        len({b"".join(c.data for c in product.chunks(memory=memory)) for memory in (4000, 10**5, 10**9)}) == 1
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("repeat", "count"),
    [
        (lambda t, row: t + 1, 3000),
        (lambda t, row: t - row, 3000),
        (lambda t, row: (t + t) / 2, 200),
        (lambda t, row: (ckptio if isinstance(t, ckptio.Tensor) else np).concat([t, row]), 1500),
        (lambda t, row: t.T.reshape(t.shape)[::-1] + row, 1500),
    ],
    ids=["numbers", "tensors", "shared", "concat", "views"],
)
def test_long_chains_cost_no_recursion(tmp_path, repeat, count):
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    save_file({"t": array}, tmp_path / "m.safetensors")
    source = ckptio.open(tmp_path / "m.safetensors")
    tensor, twin, expected = source["t"], source["t"], array
    for _ in range(count):
        tensor, twin = repeat(tensor, source["t"][:1]), repeat(twin, source["t"][:1])
        expected = repeat(expected, array[:1])
    assert describe(tensor.T[1:].reshape(-1)) == describe(expected.T[1:].reshape(-1))
    assert describe(pickle.loads(pickle.dumps(tensor))) == describe(expected)
    model = ckptio.Checkpoint({"t": tensor, "twin": twin})
    assert model.table()["alias_of"].to_pylist() == [None, "t"]
    text = ckptio.plan(model, tmp_path / "out").to_json()
    assert len(text) < 1000 * count
    ckptio.Plan.from_json(text).run()
    assert describe(load_file(tmp_path / "out/model.safetensors")["twin"]) == describe(expected)


def test_a_plan_with_arithmetic_is_checked(tmp_path):
    save_file({"t": np.ones((2, 3), "f4")}, tmp_path / "m.safetensors")
    tensor = ckptio.open(tmp_path / "m.safetensors")["t"]
    text = ckptio.plan(ckptio.Checkpoint({"t": (tensor @ tensor.T) * 2}), tmp_path / "out").to_json()
    assert json.loads(text)["ckptio_plan"] == 3
    damages = [("matmul", "add"), ('"int"', '"code"'), ('"index":0', '"index":99'), ("multiply", "less")]
    for old, new in damages:
        assert old in text
        with pytest.raises(ckptio.PlanError, match="damaged"):
            ckptio.Plan.from_json(text.replace(old, new))


_PEAK = """
import sys, ckptio
model = ckptio.open(sys.argv[1])
merged = model["w"] + (model["b"] @ model["a"]) * 0.5
ckptio.convert(ckptio.Checkpoint({"w": merged}), sys.argv[2], memory="64MiB", fsync=False)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_expression_many_times_the_budget_converts(tmp_path):
    shapes = {"w": (8192, 8192), "b": (8192, 4), "a": (4, 8192)}
    save_file(
        {name: np.ones(shape, np.float16) for name, shape in shapes.items()}, tmp_path / "m.safetensors"
    )
    command = [sys.executable, "-c", _PEAK, tmp_path / "m.safetensors", tmp_path / "out"]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 250_000
    assert (ckptio.open(tmp_path / "out")["w"][::97].to_numpy() == 3).all()
