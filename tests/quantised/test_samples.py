"""Repos from the real quantisers give the values that those give, however they are read."""

import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckptio
from support.models import loaded
from support.values import assert_same, files_in, load_shards

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning")]

ROOT = Path(os.environ.get("CKPTIO_MODELS", "absent"))
KINDS = ("awq", "bnb", "ct", "fp8", "gptq", "mlx", "modelopt", "mxfp4")
SAMPLES = sorted(path.name for kind in KINDS for path in ROOT.glob(f"{kind}-*"))
each_sample = pytest.mark.parametrize("sample", SAMPLES)


def assert_equal(actual, sample):
    expected = ckptio.open(ROOT / sample / "expected.safetensors")
    assert set(ckptio.diff(expected, actual)["status"].to_pylist()) == {"equal"}


@each_sample
def test_from_disk_and_with_scales_in_other_shards_over_http(sample, tmp_path, web):
    ckptio.convert(ROOT / sample / "repo", tmp_path / "dense", dequantize=True, strict=True, fsync=False)
    assert_equal(tmp_path / "dense", sample)
    assert ckptio.open(tmp_path / "dense").quantization is None
    assert not [path for path in (tmp_path / "dense").glob("*.json") if "quant" in path.read_text()]
    ckptio.convert(ROOT / sample / "repo", tmp_path / "apart", max_shard_size=1, strict=True, fsync=False)
    plan = ckptio.plan(web.url("apart"), tmp_path / "again", dequantize=True, memory="64KiB", fsync=False)
    ckptio.Plan.from_json(plan.to_json()).run()
    assert_equal(tmp_path / "again", sample)


@each_sample
def test_every_path_gives_the_expected_values(sample, tmp_path, monkeypatch):
    monkeypatch.delattr(ckptio.Checkpoint, "dequantize")
    monkeypatch.delattr(ckptio.Tensor, "dequantize")
    model, expected = ckptio.open(ROOT / sample / "repo"), load_file(ROOT / sample / "expected.safetensors")
    listed = {row["name"]: (row["dtype"], row["shape"], row["nbytes"]) for row in model.table().to_pylist()}
    assert listed == {name: (each.dtype, list(each.shape), each.nbytes) for name, each in model.items()}
    assert model.nbytes == sum(each.nbytes for each in expected.values())
    whole, stats = model.to_torch(), {row["name"]: row for row in model.stats().to_pylist()}
    assert whole.keys() == stats.keys() == expected.keys()
    for name, wanted in expected.items():
        assert whole[name].dtype == wanted.dtype and torch.equal(whole[name], wanted)
        assert np.array_equal(np.asarray(model[name][..., 1::3]), wanted[..., 1::3].float())
        assert stats[name]["max"] == np.max(model[name]) == wanted.max()
    assert_equal(model, sample)
    ckptio.write(model.batches(), tmp_path / "dense", catalog=model, fsync=False)
    assert_equal(tmp_path / "dense", sample)
    assert not [path for path in (tmp_path / "dense").glob("*.json") if "quant" in path.read_text()]


@each_sample
def test_what_leaves_the_weights_alone_copies_their_codes(sample, tmp_path):
    model = ckptio.open(repo := ROOT / sample / "repo")
    ckptio.convert(repo, tmp_path / "copy", fsync=False)
    for same in model, model.stored, model.replace(dict(model)), model.select("*"), model.map(lambda t: t):
        assert ckptio.convert(same, tmp_path / "copy").status == "skipped"
    rebuilt = ckptio.convert(repo, tmp_path / "copy", recipe=lambda ckpt: ckptio.Checkpoint(dict(ckpt)))
    assert rebuilt.status == "skipped"
    back = model.rename(lambda name: f"a.b.{name}").subtree("a.b")
    assert back.stored == model.stored
    layer = next(name for name in model if "down_proj" in name).rpartition(".")[0]
    assert model.subtree(layer).select("*").stored == model.stored.subtree(layer)
    ckptio.write(model.stored.batches(), tmp_path / "streamed", catalog=model.stored, fsync=False)
    assert files_in(tmp_path / "streamed").keys() == files_in(tmp_path / "copy").keys()
    assert_same(load_shards(tmp_path / "streamed"), load_shards(tmp_path / "copy"))


@each_sample
def test_transformers_loads_an_edited_model(sample, tmp_path):
    model, expected = ckptio.open(ROOT / sample / "repo"), load_file(ROOT / sample / "expected.safetensors")
    name = next(name for name in model if "down_proj" in name and model[name].ndim > 1 and "bias" not in name)
    report = ckptio.convert(model.map(lambda t: t * 2, name), tmp_path, fsync=False)
    assert "made-dense" in report.codes
    state = loaded(tmp_path).state_dict()
    assert torch.equal(state[name], expected[name] * 2)
    assert all(torch.equal(state[other], each) for other, each in expected.items() if other != name)


@each_sample
def test_slices_equal_numpys(sample):
    chance, model = random.Random(0), pickle.loads(pickle.dumps(ckptio.open(ROOT / sample / "repo")))
    tensor = next(
        each
        for name, each in model.dequantize().items()
        if "down_proj" in name and each.ndim > 1 and "bias" not in name
    )
    whole = tensor.to_numpy()
    for _ in range(12):
        key = tuple(
            slice(*sorted(chance.choices(range(extent + 1), k=2)), chance.choice([1, 1, 3]))
            if chance.random() < 0.8
            else slice(None, None, -1)
            for extent in tensor.shape
        )
        assert np.array_equal(tensor[key].to_numpy(), whole[key])
        assert np.array_equal(tensor[key].T.to_numpy(), whole[key].T)


@each_sample
def test_the_view_counts_the_dense_model_and_a_cast_is_refused(sample, tmp_path):
    model, expected = (ckptio.open(ROOT / sample / name) for name in ("repo", "expected.safetensors"))
    facts = [each._overview().facts for each in (model, expected)]
    assert facts[0]["parameters"] == facts[1]["parameters"] and facts[0]["quantization"] == model.quantization
    with pytest.raises(ckptio.PlanError, match="--dequantize"):
        ckptio.plan(model, tmp_path, cast="float32")


@each_sample
def test_a_missing_or_misshapen_companion_is_refused(sample):
    model = ckptio.open(ROOT / sample / "repo").stored
    scales = [
        name
        for name in model
        if "down_proj" in name and name.endswith(("scale", "scales", "_inv", "absmax", "SCB"))
    ]
    for name in (name for name in scales if "input" not in name):
        longer = ckptio.concat([model[name].reshape(-1)] * 2)
        for tensors in {key: model[key] for key in model if key != name}, {**model, name: longer}:
            with pytest.raises(ckptio.PlanError, match="down_proj"):
                ckptio.Checkpoint(
                    {key: each.to_numpy(dtype=each.dtype) for key, each in tensors.items()},
                    config=model.config,
                ).dequantize()


@pytest.mark.parametrize(
    ("sample", "change"),
    [
        ("gptq-int4", {"checkpoint_format": "marlin"}),
        ("gptq-int4", {"bits": 5}),
        ("gptq-int4", {"bits": 8}),
        ("gptq-int4", {"group_size": "x"}),
        ("awq-int4", {"version": "gemv"}),
        ("fp8-block", {"weight_block_size": [64, 64]}),
        ("fp8-block", {"quant_method": "hqq"}),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}),
    ]
    * bool(SAMPLES),
)
def test_an_unknown_variant_reshards_but_is_not_dequantised(sample, change, tmp_path):
    repo = shutil.copytree(ROOT / sample / "repo", tmp_path / "in", copy_function=shutil.copyfile)
    config = json.loads((repo / "config.json").read_text())
    config["quantization_config"] |= change
    (repo / "config.json").write_text(json.dumps(config))
    with pytest.raises(ckptio.PlanError, match=r"cannot dequantize tensor 'model\.layers"):
        ckptio.plan(repo, tmp_path / "out", dequantize=True)
    ckptio.convert(repo, tmp_path / "out", max_shard_size="20kB", strict=True)
    assert set(ckptio.diff(repo, tmp_path / "out")["status"].to_pylist()) == {"equal"}
