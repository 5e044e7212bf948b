"""A merge's bytes follow from its inputs alone, whatever the cut, the budget or the BLAS."""

from fractions import Fraction

import numpy as np
import pytest

import ckptio


def merged(weight, a, b, alpha):
    factors = {"base_model.model.q.lora_A.weight": a, "base_model.model.q.lora_B.weight": b}
    adapter = ckptio.Checkpoint(factors, config={"peft_type": "LORA", "r": len(a), "lora_alpha": alpha})
    return ckptio.Checkpoint({"q.weight": weight}).merge_adapter(adapter)


@pytest.mark.parametrize("rank", [1, 7, 16, 64, 300])
def test_no_cut_and_no_order_of_the_factors_changes_a_bit(rank):
    random = np.random.default_rng(rank)
    shapes = (450, 610), (rank, 610), (450, rank)
    weight, a, b = (random.standard_normal(shape, np.float32) for shape in shapes)
    model, order = merged(weight, a, b, 3 * rank), random.permutation(rank)
    whole = model["q.weight"].to_numpy()
    assert abs(whole - (weight + 3 * b.astype(float) @ a)).max() < 2**-20 * abs(whole).max()
    assert np.array_equal(merged(weight, a[order], b[:, order], 3 * rank)["q.weight"].to_numpy(), whole)
    assert b"".join(chunk.data for chunk in model.chunks(memory="1MiB")) == whole.tobytes()
    for key in [(5,), (slice(3, 70), slice(9, 12)), (slice(None), 7), (1, 1)]:
        assert np.array_equal(model["q.weight"][key].to_numpy(), whole[key])


def test_the_update_of_16_bit_factors_is_the_true_sum_rounded_once():
    random = np.random.default_rng(0)
    a, b = (random.uniform(0.01, 1, shape).astype("float16") for shape in [(16, 9), (5, 16)])
    exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])
    actual = merged(np.zeros((5, 9), "float32"), a, b, 16)["q.weight"].to_numpy()
    assert np.array_equal(actual, (exact(b) @ exact(a)).astype(float).astype("float32"))
