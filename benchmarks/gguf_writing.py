"""Whole processes: a 2 GB Llama to a GGUF that llama.cpp runs, beside torch with the gguf package."""

import compileall
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import gguf
import xxhash

import ckptio
from benchmarks import models, torch_gguf
from benchmarks.harness import Row, main, process, race, touch_free_memory


def _repo(folder: Path, weights: Path) -> Path:
    """The weights, with a config and a made-up tokenizer that fit them."""
    model = ckptio.open(weights)
    size, width = model["lm_head.weight"].shape
    tokens = [f"Ġtoken{number}" for number in range(size)]
    config = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": model["model.layers.0.mlp.up_proj.weight"].shape[0],
        "num_hidden_layers": len(model.select("*.up_proj.weight")),
        "num_attention_heads": width // 64,
        "eos_token_id": 0,
    }
    vocabulary = {
        "vocab": dict(zip(tokens, range(size))),
        "merges": [[each[:3], each[3:]] for each in tokens],
    }
    tokenizer = {"model": vocabulary, "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False}}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "model.safetensors").hardlink_to(weights)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def run(data: Path, tiny: bool) -> list[Row]:
    compileall.compile_dir(Path(ckptio.__file__).parent, quiet=1)
    source = _repo(data / "gguf-writing/in", models.model(data, "bf16-2GB", ".safetensors", tiny))
    out = data / "gguf-writing/out/model.gguf"

    def clear() -> None:
        shutil.rmtree(out.parent, ignore_errors=True)
        out.parent.mkdir()
        os.sync()
        touch_free_memory(1 if tiny else 3 << 30)

    def digest(*_: object) -> object:
        tensors = gguf.GGUFReader(out).tensors
        return {each.name: (each.tensor_type, xxhash.xxh3_64_intdigest(each.data)) for each in tensors}

    rows = []
    for kind, flags in {"q8_0": ("--quantize", "q8_0"), "bf16": ()}.items():
        ours = "-m", "ckptio", "convert", source, out, *flags, "--no-fsync"
        theirs = "-P", torch_gguf.__file__, source, out, kind
        contenders = {
            "ckptio": partial(process, sys.executable, *ours),
            "torch and the gguf package": partial(process, sys.executable, *theirs),
        }
        job = f"2 GB of bfloat16 to {kind.upper()} (process)"
        rows += race(job, contenders, digest, rounds=1 if tiny else 3, before=clear)
        rows[-1].target = 2
    shutil.rmtree(data / "gguf-writing")
    return rows


if __name__ == "__main__":
    main(run)
