"""Casts beside torch's."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckptio
from support.values import describe

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
FLOATS += ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def patterns(dtype):
    """Every value of a narrow type; of a wide one, random bits and the neighbours of every rounding tie."""
    if dtype.itemsize <= 2:
        bits = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    else:
        bits = np.frombuffer(np.random.default_rng(0).bytes(1 << 21), f"u{dtype.itemsize}")
        ties = np.arange(1 << 20, dtype=bits.dtype) << (8 * dtype.itemsize - 20)
        bits = np.concatenate([bits, ties, ties + 1, ties - 1])
    return torch.from_numpy(bits.view(np.uint8)).view(dtype)


def opened(tmp_path, tensors):
    save_file(tensors, tmp_path / "in.safetensors")
    return ckptio.open(tmp_path / "in.safetensors")


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_casts_are_bit_equal_to_torch_and_nan_stays_nan(tmp_path, source, target):
    values = patterns(getattr(torch, source))
    expected = values.to(getattr(torch, target))
    actual = opened(tmp_path, {"x": values})["x"].cast(target).to_torch()
    nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), nan)
    bits = getattr(torch, f"int{8 * expected.itemsize}")
    assert describe(actual.view(bits)[~nan]) == describe(expected.view(bits)[~nan])


@pytest.mark.parametrize("target", FLOATS[4:8])
@pytest.mark.parametrize("share", [1, 0.5])
def test_float8_casts_of_numbers_in_range_are_bit_equal_too(tmp_path, target, share):
    """With no NaN or overflow among them, they take another kernel."""
    values, dtype = patterns(torch.float32), getattr(torch, target)
    values = values[values.abs() <= share * torch.finfo(dtype).max]
    assert describe(opened(tmp_path, {"x": values})["x"].cast(target)) == describe(values.to(dtype))


def test_a_checkpoint_casts_only_floats_and_honours_keep(tmp_path):
    tensors = {
        "w": torch.ones(2),
        "norm": torch.ones(2),
        "ids": torch.tensor([257]),
        "on": torch.tensor([True]),
    }
    cast = opened(tmp_path, tensors).cast("bfloat16", keep="norm")
    dtypes = {name: str(tensor.dtype) for name, tensor in cast.items()}
    assert dtypes == {"w": "bfloat16", "norm": "float32", "ids": "int64", "on": "bool"}


@pytest.mark.parametrize(
    ("target", "large"), [("float16", 65520.0), ("bfloat16", 3.4e38), ("float8_e4m3fn", 500.0)]
)
def test_only_finite_values_that_overflow_are_reported(tmp_path, target, large):
    tensors = {
        "large": torch.tensor([1.0, -large]),
        "odd": torch.tensor([np.inf, np.nan]),
        "fine": torch.ones(3),
    }
    with pytest.warns(UserWarning, match="overflowed"):
        report = ckptio.convert(opened(tmp_path, tensors), tmp_path / "out", cast=target, strict=False)
    assert len(report.warnings) == 1
    assert "'large'" in report.warnings[0]
