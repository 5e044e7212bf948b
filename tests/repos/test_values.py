"""Tensors, metadata, config and other files travel together."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckptio
from ckptio import Checkpoint

WEIGHTS = {"w": np.ones((2, 2), np.float32)}
CASTS = [
    lambda model: Checkpoint(dict(model)).cast("float16"),
    lambda model: Checkpoint({name: tensor.cast("float16") for name, tensor in model.items()}),
]


def repo(folder, **config):
    ckptio.convert(Checkpoint(WEIGHTS, metadata={"by": "me"}, config=config), folder)
    assert json.loads((folder / "config.json").read_text()) == config
    return folder


@pytest.mark.parametrize("recipe", CASTS)
def test_a_cast_in_a_recipe_counts(tmp_path, recipe):
    ckptio.convert(repo(tmp_path / "a", n=1), tmp_path / "b", recipe=recipe)
    result = ckptio.open(tmp_path / "b")
    assert result.config == {"n": 1, "dtype": "float16", "torch_dtype": "float16"}
    assert result.metadata["by"] == "me"
    with pytest.raises(ckptio.PlanError, match="quantised"):
        ckptio.plan(repo(tmp_path / "q", quantization_config={"bits": 4}), tmp_path / "c", recipe=recipe)


def test_a_recipe_sets_the_config(tmp_path):
    ckptio.convert(repo(tmp_path / "a", n=1), tmp_path / "b", recipe=lambda m: m.replace(config={"n": 2}))
    assert ckptio.open(tmp_path / "b").config == {"n": 2}


def test_a_recipe_keeps_gguf_types(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_uint16("small", 3)
    writer.add_tensor("w", WEIGHTS["w"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    ckptio.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", recipe=lambda model: Checkpoint(dict(model)))
    assert gguf.GGUFReader(tmp_path / "b.gguf").fields["small"].types == [gguf.GGUFValueType.UINT16]


def test_a_change_reaches_only_its_own_checkpoint(tmp_path):
    model = ckptio.open(repo(tmp_path / "a", n=[1]))
    other = model.cast("float16")
    model.metadata["by"] = "you"
    model.config["n"].append(2)
    assert (other.metadata["by"], other.config["n"], other.config["dtype"]) == ("me", [1], "float16")
    ckptio.convert(model, tmp_path / "b")
    assert ckptio.open(tmp_path / "b").metadata["by"] == "you"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64])
def test_torch_tensors(tmp_path, dtype):
    matrix = torch.arange(6).reshape(2, 3).to(dtype)
    given = {"turned": matrix.T, "scalar": matrix[1, 1], "empty": matrix[:0], "one": matrix[1:, 2]}
    ckptio.convert(Checkpoint(given), tmp_path / "m.safetensors")
    loaded = load_file(tmp_path / "m.safetensors")
    for name, tensor in given.items():
        assert loaded[name].dtype == dtype and torch.equal(loaded[name].float(), tensor.float())
