"""Matrix products of every shape, which are cut into strips along their longest extent."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio


def stored(folder, **arrays):
    save_file(arrays, folder / "m.safetensors")
    return ckptio.open(folder / "m.safetensors")


@pytest.mark.parametrize(
    "extents", [(9000, 64, 1), (8, 64, 9000), (3, 90_000, 5), (700, 4, 600), (40, 4500, 50)]
)
@pytest.mark.parametrize("turned", ["", "a", "b", "ab"])
def test_a_product_is_its_float64_sum_rounded_once(tmp_path, extents, turned):
    (rows, inner, columns), random = extents, np.random.default_rng(0)
    # On this grid every order of adding gives the same float64 sum, which float32 could not hold.
    a, b = (
        random.integers(-9999, 9999, each).astype(np.float32) for each in [(rows, inner), (inner, columns)]
    )
    model = stored(tmp_path, **{n: x.T.copy() if n in turned else x for n, x in {"a": a, "b": b}.items()})
    left, right = (model[name].T if name in turned else model[name] for name in "ab")
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal((left @ right).to_numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "most"),
    [("int8", 127), ("uint8", 255), ("int32", 1 << 20), ("int32", 1 << 30), ("uint64", 1 << 40)],
)
def test_integers_multiply_exactly_and_wrap_as_numpys_do(tmp_path, dtype, most):
    a, b = np.random.default_rng(0).integers(-most, most, (2, 50, 50)).astype(dtype)
    model = stored(tmp_path, a=a, b=b)
    np.testing.assert_array_equal((model["a"] @ model["b"]).to_numpy(), a @ b, strict=True)


def test_a_matrix_is_read_once_for_a_product_with_its_own_transpose(tmp_path):
    model = stored(tmp_path, e=np.ones((40_000, 64), np.float32))
    before = model.traffic.bytes
    assert ((model["e"].T @ model["e"]).to_numpy() == 40_000).all()
    assert model.traffic.bytes - before == model.nbytes
