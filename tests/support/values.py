"""Comparing tensors and folders bit for bit."""

import numpy as np


def describe(value):
    """The dtype, shape and row-major bytes of a numpy array, a torch tensor or one of ours."""
    if hasattr(value, "to_numpy"):
        return str(value.dtype), value.shape, value.to_numpy(raw=True).tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tobytes()
    import torch

    flat = value.detach().resolve_conj().resolve_neg().reshape(-1)
    data = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy().tobytes()
    return str(value.dtype).removeprefix("torch."), tuple(value.shape), data


def assert_same(actual, expected):
    """Two mappings have the same names and, bit for bit, the same tensors."""
    assert sorted(actual) == sorted(expected)
    different = [name for name in expected if describe(actual[name]) != describe(expected[name])]
    assert not different


def random_arrays(count=4, shape=(16, 8), seed=0):
    random = np.random.default_rng(seed)
    return {f"layers.{index}.weight": random.standard_normal(shape, np.float32) for index in range(count)}


def files_in(folder):
    """Each file's bytes by relative path, without our own records."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and ".ckptio" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def load_shards(folder):
    """Every safetensors file in a folder, as the reference library reads it."""
    from safetensors.torch import load_file

    return {
        name: tensor
        for path in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(path).items()
    }
