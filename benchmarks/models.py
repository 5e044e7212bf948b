"""The generated models. Each is made once, as safetensors and as a torch file."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
import xxhash
from safetensors.torch import save_file

Tensors = Mapping[str, torch.Tensor]
Shapes = Iterator[tuple[str, tuple[int, ...]]]


def _llama(layers: int, width: int, inner: int, vocabulary: int) -> Shapes:
    yield "model.embed_tokens.weight", (vocabulary, width)
    for layer in (f"model.layers.{number}" for number in range(layers)):
        for name in "qkvo":
            yield f"{layer}.self_attn.{name}_proj.weight", (width, width)
        for name, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
            yield f"{layer}.mlp.{name}_proj.weight", shape
        for name in ("input", "post_attention"):
            yield f"{layer}.{name}_layernorm.weight", (width,)
    yield "model.norm.weight", (width,)
    yield "lm_head.weight", (vocabulary, width)


def _experts(count: int) -> Shapes:
    return ((f"layers.{n // 100}.experts.{n % 100}.weight", (32, 64)) for n in range(count))


# The dtype, the shapes, and the shapes of a tiny run.
_MODELS: dict[str, tuple[torch.dtype, Callable[[], Shapes], Callable[[], Shapes]]] = {
    "bf16-2GB": (torch.bfloat16, lambda: _llama(17, 2048, 5632, 32000), lambda: _llama(2, 128, 256, 999)),
    "bf16-200MB": (torch.bfloat16, lambda: _llama(1, 2048, 5632, 12000), lambda: _llama(1, 128, 256, 99)),
    "bf16-wide": (torch.bfloat16, lambda: _llama(4, 4096, 11008, 24000), lambda: _llama(1, 128, 256, 999)),
    "bf16-8GB": (torch.bfloat16, lambda: _llama(18, 4096, 11008, 44000), lambda: _llama(2, 128, 256, 999)),
    "f32-1GB": (torch.float32, lambda: _llama(16, 1024, 2816, 22000), lambda: _llama(2, 128, 256, 999)),
    "f32-2GB": (torch.float32, lambda: _llama(7, 2048, 5632, 34000), lambda: _llama(2, 128, 256, 999)),
    "1GB-tensor": (torch.float32, lambda: _llama(0, 2048, 0, 122_100), lambda: _llama(0, 128, 0, 999)),
    "20000-small": (torch.float32, lambda: _experts(20_000), lambda: _experts(200)),
}


def _filled(dtype: torch.dtype, shapes: Shapes) -> Tensors:
    """Each tensor is a different window on one pool of noise, which is far quicker than drawing it all."""
    pool = (torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)) / 50).to(dtype)
    tensors = {}
    for number, (name, shape) in enumerate(shapes):
        count, start = torch.Size(shape).numel(), number * 37 % 900_000
        window = pool if start + count <= len(pool) else pool.repeat((start + count) // len(pool) + 1)
        tensors[name] = window[start : start + count].clone().view(shape)
    return tensors


def model(data: Path, name: str, extension: str, tiny: bool) -> Path:
    """`extension` is ".safetensors" or ".bin"."""
    path = data / "models" / f"{name}{extension}"
    if not path.exists():
        dtype, full, small = _MODELS[name]
        tensors, partial = dict(_filled(dtype, small() if tiny else full())), path.with_suffix(".partial")
        path.parent.mkdir(exist_ok=True)
        (torch.save if extension == ".bin" else save_file)(tensors, partial)
        partial.rename(path)
        os.sync()
    return path


def digest(tensors: Tensors) -> dict[str, tuple[object, ...]]:
    return {
        name: (t.dtype, t.shape, xxhash.xxh3_64_intdigest(t.contiguous().view(-1).view(torch.uint8).numpy()))
        for name, t in tensors.items()
    }
