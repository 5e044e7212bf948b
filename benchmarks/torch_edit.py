"""The usual ways to edit a repo, a shard at a time: `torch_edit.py EDIT SOURCE DEST [OTHER]`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
Named = Iterator[tuple[str, torch.Tensor]]
BLOCK = 128


def _blocks(weight: torch.Tensor) -> torch.Tensor:
    return weight.float().view(len(weight) // BLOCK, BLOCK, -1, BLOCK)


def quantize(shard: Tensors) -> Named:
    for name, weight in shard.items():
        if name.endswith("_proj.weight"):
            blocks = _blocks(weight)
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            yield f"{name}_scale_inv", scale[:, 0, :, 0].contiguous()
            weight = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(weight.shape)
        yield name, weight


def dequantize(shard: Tensors) -> Named:
    for name, weight in shard.items():
        if (scale := shard.get(f"{name}_scale_inv")) is not None:
            weight = (_blocks(weight) * scale[:, None, :, None]).bfloat16().view(weight.shape)
        if not name.endswith("_scale_inv"):
            yield name, weight


def merge(shard: Tensors, folder: Path) -> Named:
    adapter = load_file(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    for name, weight in shard.items():
        key = f"base_model.model.{name.removesuffix('.weight')}.lora_"
        if f"{key}A.weight" in adapter:
            update = (
                adapter[f"{key}B.weight"] @ adapter[f"{key}A.weight"] * (config["lora_alpha"] / config["r"])
            )
            weight = (weight.float() + update).to(weight.dtype)
        yield name, weight


def average(shard: Tensors, other: Path) -> Named:
    second = load_file(other)
    return ((name, ((weight.float() + second[name]) / 2).to(weight.dtype)) for name, weight in shard.items())


def interpolate(shard: Tensors, other: Path) -> Named:
    second = load_file(other)
    for name, weight in shard.items():
        base = weight.float()
        yield name, (base + 0.5 * (second[name].float() - base)).bfloat16()


def prune(shard: Tensors) -> Named:
    for name, weight in shard.items():
        yield name, torch.where(weight.abs() < 0.01, 0, weight) if ".mlp." in name else weight


if __name__ == "__main__":
    edit, (source, dest, *other) = sys.argv[1], map(Path, sys.argv[2:])
    dest.mkdir()
    for path in sorted(source.glob("*.safetensors")):
        extra = [other[0] / path.name] if edit in ("average", "interpolate") else other
        save_file(dict(globals()[edit](load_file(path), *extra)), dest / path.name, {"format": "pt"})
