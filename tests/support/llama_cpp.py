"""Tiny repos that llama.cpp can run, made with numpy alone, and running its programs."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

# As published tokenizers spell them.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN2 = LLAMA3.replace("{1,3}", "")
BYTES = [chr(at) for at in (*range(33, 127), *range(161, 173), *range(174, 324))]
BOS, EOS = 258, 259
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
}


def byte_level(use_regex=True):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def split_by(pattern, behavior="Isolated", invert=False):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(False)]}


def added(number, text, special=True, **flags):
    usual = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": text, "special": special} | usual | flags


def template(*pieces):
    """A post-processor that puts the (text, id) pairs around the None among them."""
    single = [
        {"SpecialToken" if each else "Sequence": {"id": each[0] if each else "A", "type_id": 0}}
        for each in pieces
    ]
    special = {text: {"id": text, "ids": [at], "tokens": [text]} for text, at in filter(None, pieces)}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}


def tokenizer(model=(), **stages):
    """The contents of a tokenizer.json with 260 tokens."""
    vocab = {token: at for at, token in enumerate([*BYTES, "Ġt", "Ġth"])}
    return {
        "version": "1.0",
        "added_tokens": [added(BOS, "<s>"), added(EOS, "<e>")],
        "pre_tokenizer": split_by(QWEN2),
        "decoder": byte_level(),
        "model": {"type": "BPE", "vocab": vocab, "merges": [["Ġ", "t"], ["Ġt", "h"]], **dict(model)},
    } | stages


def weights():
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (272, 64), "model.norm": (64,), "lm_head": (272, 64)}
    layer = {f"self_attn.{x}_proj": (rows, 64) for x, rows in zip("qkvo", (64, 32, 32, 64))}
    layer |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}
    layer |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes |= {f"model.layers.{at}.{name}": shape for at in range(2) for name, shape in layer.items()}
    return {f"{name}.weight": random.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}


def write(folder, files):
    """None leaves a file out."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors") and content:
            save_file(content, path, {"format": "pt"})
        elif content is not None:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


def repo(folder, files=(), **settings):
    """A Llama of two layers, with other `files` and `settings` of its config."""
    own = {"config.json": CONFIG | settings, "model.safetensors": weights(), "tokenizer.json": tokenizer()}
    own["tokenizer_config.json"] = {"bos_token": "<s>", "eos_token": "<e>"}
    return write(folder, own | dict(files))


def run(program, *args):
    if not shutil.which(program):
        pytest.skip("needs llama.cpp on PATH")
    command = [program, *map(str, args)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")
