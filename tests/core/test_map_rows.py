"""`Tensor.map_rows`: what the user's function gets, what it may give, and what is stored of it."""

import threading

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckptio


def lazy(array):
    return ckptio.Checkpoint({"w": array})["w"]


@pytest.fixture
def stored(tmp_path):
    array = np.random.default_rng(0).normal(size=(2000, 6, 100)).astype(ml_dtypes.bfloat16)
    save_file({"w": array}, tmp_path / "m.safetensors")
    return ckptio.open(tmp_path / "m.safetensors")["w"], array.astype(np.float32)


def test_it_gets_each_row_once_in_small_strips_on_other_threads(stored, tmp_path):
    (tensor, array), calls = stored, []

    def centred(rows):
        calls.append((rows.shape, rows.dtype, threading.current_thread()))
        rows -= rows.max((1, 2), keepdims=True)
        return rows

    result = tensor.map_rows(centred, dtype="bfloat16")
    assert (result.dtype, result.shape, calls) == ("bfloat16", array.shape, [])
    ckptio.convert(ckptio.Checkpoint({"w": result}), tmp_path / "out.safetensors", memory="1MiB")
    shapes, dtypes, threads = zip(*calls)
    assert ({shape[1:] for shape in shapes}, set(dtypes)) == ({(6, 100)}, {np.dtype("f4")})
    assert sum(shape[0] for shape in shapes) == 2000 and max(shapes)[0] * 2400 <= 1 << 20
    assert set(threads) - {threading.current_thread()}
    wanted = (array - array.max((1, 2), keepdims=True)).astype(ml_dtypes.bfloat16)
    assert load_file(tmp_path / "out.safetensors")["w"].tobytes() == wanted.tobytes()


def test_a_slice_computes_only_its_rows(stored):
    (tensor, array), shapes = stored, []
    result = tensor.map_rows(lambda rows: shapes.append(rows.shape) or rows.cumsum(2))
    np.testing.assert_array_equal(result[5:7, 1, -1], array.cumsum(2)[5:7, 1, -1])
    assert shapes == [(2, 6, 100)]


def test_it_cannot_change_its_input():
    tensor = lazy(array := np.ones((2, 3), np.float32))
    assert (tensor.map_rows(lambda rows: np.negative(rows, out=rows)) + tensor).sum() == 0
    assert array.sum() == 6


def test_two_functions_are_never_tied():
    tensor = lazy(np.ones((2, 3)))
    both = {str(n): tensor.map_rows(lambda rows, n=n: rows * n, revision=1) for n in (2, 3)}
    assert [each.max() for each in ckptio.Checkpoint(both).to_numpy().values()] == [2, 3]


def test_whole_floats_may_become_integers():
    assert lazy(np.array([[1.4, 2.6]])).map_rows(np.round, dtype="int8").to_numpy().tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("function", "dtype", "text"),
    [
        (lambda rows: rows.sum(1), None, r"gave the shape \(2,\) for rows of the shape \(2, 3\)"),
        (lambda rows: rows[:1], None, r"gave the shape \(1, 3\)"),
        (lambda rows: None, None, "gave a NoneType"),
        (lambda rows: rows.astype(str), None, "must give an array of numbers"),
        (lambda rows: rows / 2, None, "gave float64 values that int64 cannot hold"),
        (lambda rows: rows * 1000, "int8", "that int8 cannot hold"),
        (lambda rows: rows * 1j, "float32", "complex128 values that float32 cannot hold"),
    ],
)
def test_a_wrong_result_is_named(function, dtype, text):
    with pytest.raises(ckptio.PlanError, match=rf"tensor 'w'.*lambda.*{text}"):
        lazy(np.ones((2, 3), np.int64)).map_rows(function, dtype).to_numpy()


def test_an_error_in_the_function_stops_the_conversion_with_its_cause(stored, tmp_path):
    def broken(rows):
        raise KeyError("no such thing")

    with pytest.raises(ckptio.PlanError, match=r"tensor 'w'.*broken.*KeyError: 'no such thing'") as caught:
        ckptio.convert(ckptio.Checkpoint({"w": stored[0].map_rows(broken)}), tmp_path / "out.safetensors")
    assert type(caught.value.__cause__) is KeyError
    assert not (tmp_path / "out.safetensors").exists()


def test_only_the_result_can_raise_a_doubt(tmp_path):
    inverse = lazy(np.array([[0.0, 2.0]])).map_rows(lambda rows: np.where(rows != 0, 1 / rows, 0))
    assert not ckptio.convert(ckptio.Checkpoint({"w": inverse}), tmp_path / "out").doubts


def test_a_stored_plan_has_no_function(stored, tmp_path):
    tensor = stored[0]
    plan = ckptio.plan(ckptio.Checkpoint({"w": tensor.map_rows(np.negative, revision=1)}), tmp_path / "out")
    with pytest.raises(ckptio.PlanError, match=r"'negative'.*never imports"):
        plan.to_json()
    text = ckptio.plan(ckptio.Checkpoint({"w": -tensor}), tmp_path / "out").to_json()
    with pytest.raises(ckptio.PlanError, match="damaged"):
        ckptio.Plan.from_json(text.replace('"negative"', '"map_rows","args":["os.system"]'))


def converter(tensor, dest, calls):
    def convert(factor, revision, **modes):
        result = tensor.map_rows(lambda rows: calls.append(1) or rows * factor, revision=revision)
        return ckptio.convert(ckptio.Checkpoint({"w": result}), dest, **modes).status

    return convert


def test_a_revision_vouches_for_an_output(stored, tmp_path):
    convert = converter(stored[0], tmp_path / "out", calls := [])
    assert convert(2, "v1") == "converted"
    calls.clear()
    assert (convert(2, "v1"), calls) == ("skipped", [])
    assert convert(3, "v2", update=True) == "converted"
    np.testing.assert_array_equal(ckptio.open(tmp_path / "out")["w"], stored[1] * 3)


def test_without_a_revision_an_output_is_never_taken_on_trust(stored, tmp_path):
    convert = converter(stored[0], tmp_path / "out", [])
    assert convert(2, None) == convert(3, None, update=True) == "converted"
    np.testing.assert_array_equal(ckptio.open(tmp_path / "out")["w"], stored[1] * 3)
