"""Whole processes: quantising, dequantising, merging an adapter and averaging, on a 2 GB model."""

import compileall
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import ckptio
from benchmarks import models, torch_convert, torch_edit
from benchmarks.harness import Row, main, process, race, touch_free_memory
from tests.support.values import load_shards

_CKPTIO = (sys.executable, "-m", "ckptio")
_FLAGS = ("--max-shard-size", torch_convert.SHARD_BYTES, "--no-fsync")
_PLAIN, _RANK = "ckptio, with no edit (baseline)", 16


def _adapter(model: ckptio.Checkpoint, folder: Path) -> Path:
    """Its factors are small multiples of a power of two, so that every order of summing gives the same."""
    random, factors = torch.Generator().manual_seed(0), {}
    for name, weight in model.select("*_proj.weight").items():
        for side, shape in {"A": (_RANK, weight.shape[1]), "B": (weight.shape[0], _RANK)}.items():
            key = f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight"
            factors[key] = torch.randint(-8, 9, shape, generator=random) / 256
    folder.mkdir(exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": 32})
    )
    return folder


def run(data: Path, tiny: bool) -> list[Row]:
    compileall.compile_dir(Path(ckptio.__file__).parent, quiet=1)
    model = ckptio.open(models.model(data, "bf16-2GB", ".safetensors", tiny)).replace(
        config={"dtype": "bfloat16"}
    )
    dense, other, fp8, out = (data / "editing" / name for name in ("dense", "other", "fp8", "out"))
    options = {"max_shard_size": torch_convert.SHARD_BYTES, "overwrite": True}
    ckptio.convert(model, dense, **options)
    ckptio.convert(
        model.replace({name: (each * 1.5).cast("bfloat16") for name, each in model.items()}), other, **options
    )
    ckptio.convert(model, fp8, quantize="fp8-block", **options)
    adapter = _adapter(model, data / "editing/adapter")

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        touch_free_memory(1 if tiny else 3 << 30)

    def digest(contender: str, _: object) -> object:
        return None if contender == _PLAIN else models.digest(load_shards(out))

    jobs = {
        "Dequantise block FP8 to 2 GB": (("convert", fp8, out, "--dequantize"), ("dequantize", fp8, out)),
        "Quantise 2 GB to block FP8": (
            ("convert", dense, out, "--quantize", "fp8-block"),
            ("quantize", dense, out),
        ),
        "Merge a rank-16 adapter into 2 GB": (
            ("convert", dense, out, "--adapter", adapter),
            ("merge", dense, out, adapter),
        ),
        "Average two 2 GB models with --memory 64MiB": (
            ("average", dense, other, out, "--memory", "64MiB"),
            ("average", dense, out, other),
        ),
    }
    rows = []
    for job, (ours, theirs) in jobs.items():
        contenders = {
            "ckptio": partial(process, *_CKPTIO, *ours, *_FLAGS),
            _PLAIN: partial(process, *_CKPTIO, "convert", dense, out, *_FLAGS),
            "torch, a shard at a time": partial(process, sys.executable, "-P", torch_edit.__file__, *theirs),
        }
        rows += race(f"{job} (process)", contenders, digest, rounds=1 if tiny else 3, before=clear)
        rows[-1].target = 3.5 if ours[0] == "average" else 5
    shutil.rmtree(data / "editing")
    return rows


if __name__ == "__main__":
    main(run)
