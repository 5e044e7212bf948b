"""Arrays of every element type, and their values in float64."""

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOAT8 = [f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
EVERY_DTYPE = [
    "bool",
    *INTEGERS,
    "float16",
    "bfloat16",
    "float32",
    "float64",
    *FLOAT8,
    "complex64",
    "complex128",
]


def random_array(dtype, shape, seed=0):
    """Any bit pattern of a small type. The wide floats get some zeros, NaNs and infinities."""
    random, count = np.random.default_rng(seed), int(np.prod(shape))
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    if dtype == "bool":
        return (random.random(count) < 0.3).reshape(shape)
    if dtype in INTEGERS or kind.itemsize <= 2:
        return np.frombuffer(random.bytes(count * kind.itemsize), kind).reshape(shape).copy()
    values = random.standard_normal(count * (2 if kind.kind == "c" else 1))
    odd = random.random(len(values)) < 0.01
    values[odd] = random.choice([0, -0.0, np.nan, np.inf, -np.inf], odd.sum())
    return (values.view(np.complex128) if kind.kind == "c" else values).astype(kind).reshape(shape)


def wide(array):
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()
