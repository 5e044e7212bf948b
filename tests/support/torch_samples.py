"""Random PyTorch tensors, and a bit-for-bit comparison of a checkpoint with them."""

from math import prod

import torch

import ckptio

DTYPES = [
    getattr(torch, name)
    for names in [
        "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128",
        "float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2",
    ]
    for name in names.split()
]


def random_tensor(dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    """Any bit patterns, NaNs included."""
    count = prod(shape) * dtype.itemsize
    if not count:
        return torch.empty(shape, dtype=dtype)
    return (
        torch.randint(2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8)
        .view(dtype)
        .reshape(shape)
    )


def flattened(value: object, path: tuple = ()) -> dict[str, torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return {".".join(map(str, path)): value}
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list | tuple)
        else ()
    )
    return {name: tensor for key, item in items for name, tensor in flattened(item, (*path, key)).items()}


def described(tensor: torch.Tensor) -> tuple[str, tuple[int, ...], bytes]:
    plain = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    data = torch.empty(0, dtype=torch.uint8).set_(plain.untyped_storage()).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data


def assert_holds(source: object, expected: dict, *, skipped: dict[str, str] | None = None) -> None:
    """These tensors in this order, and only these names skipped, each for a reason with these words."""
    with ckptio.open(source) as checkpoint:
        assert checkpoint.table()["name"].to_pylist() == list(expected)
        data = dict.fromkeys(checkpoint, b"")
        for chunk in checkpoint.chunks():
            data[chunk.name] += bytes(chunk.data)
        for name, tensor in checkpoint.items():
            assert (tensor.dtype, tensor.shape, data[name]) == described(expected[name]), name
        assert list(checkpoint.skipped) == list(skipped or {})
        for name, words in (skipped or {}).items():
            assert words in checkpoint.skipped[name]
