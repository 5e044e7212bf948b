"""Averaging checkpoints, and making a repo of one with another's files."""

import pytest
import torch

import ckptio
from support.models import lay_out, loaded, logits, saved, tiny
from support.values import assert_same, files_in, load_shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def step(seed, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return {"w": torch.randn(40, 30).to(dtype), "count": torch.tensor(seed), "ids": torch.arange(3)}


@pytest.mark.parametrize("weights", [None, [1, 2, 1], [0.25, 0.5, 0.25], [4, 0, -2]])
def test_it_sums_in_float32_and_rounds_once(weights):
    steps = [step(0), step(1, torch.float32), step(2, torch.float16)]
    result, weights = ckptio.average(map(ckptio.Checkpoint, steps), weights), weights or [1, 1, 1]
    mean = sum(each["w"].float() * weight for each, weight in zip(steps, weights)) / sum(weights)
    assert_same(result, steps[0] | {"w": mean.bfloat16()})


def test_the_command_edits_each_source_and_carries_the_firsts_files(tmp_path, cli):
    steps = [step(seed) for seed in range(2)]
    for number, each in enumerate(steps):
        lay_out(tmp_path / str(number), {"last.pt": {"model": each}, "config.json": {"n": number}})
    command = (
        "average",
        tmp_path / "0",
        tmp_path / "1",
        tmp_path / "out",
        "--weights",
        "3,1",
        "--subtree",
        "auto",
    )
    assert cli(*command, "--dry-run").returncode == 0 and not (tmp_path / "out").exists()
    done = cli(*command, "--strict")
    assert done.returncode == 0 and "'count' differ" in done.stderr
    mean = (steps[0]["w"].double() * 3 + steps[1]["w"].double()) / 4
    assert torch.allclose(load_shards(tmp_path / "out")["w"].double(), mean, rtol=2**-8)
    assert ckptio.open(tmp_path / "out").config == {"n": 0} and "nothing to do" in cli(*command).stdout
    assert "--weights: there are 2" in cli(*command, "--weights", "1").stderr
    assert "one of the source's files" in cli(*command[:3], tmp_path / "1/last.pt", "--overwrite").stderr


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        ({"w": torch.ones(40, 30)}, None, "lacks 'count', 'ids'"),
        (step(1) | {"x": torch.ones(1)}, None, "adds 'x'"),
        (step(1) | {"w": torch.ones(1, 30)}, None, r"'w' is float32 \[1, 30\]"),
        (step(1), [1, -1], "add up to zero"),
        (step(1), [1, float("nan")], "finite"),
    ],
)
def test_what_does_not_agree_is_refused(other, weights, message):
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.average([ckptio.Checkpoint(step(0)), ckptio.Checkpoint(other)], weights)


@pytest.mark.heavy
def test_codes_are_not_averaged():
    model = ckptio.Checkpoint(tiny(width=128).state_dict()).quantize("fp8")
    with pytest.raises(ckptio.PlanError, match="--dequantize"):
        ckptio.average([model, model])


@pytest.mark.heavy
@pytest.mark.parametrize("lender", ["dense", "quantised", "no weights", "http"])
def test_files_from_makes_a_repo(tmp_path, web, lender):
    other = lay_out(saved(tiny(width=128, tie_word_embeddings=True), tmp_path / "other"), {"vocab.txt": "a"})
    if lender == "quantised":
        other = ckptio.convert(other, tmp_path / "int4", quantize="int4").dest
    if lender == "no weights":
        (other / "model.safetensors").unlink()
    model = tiny(width=128, tie_word_embeddings=True, seed=1)
    lay_out(tmp_path, {"run/last.pt": {"model": model.state_dict()}, "run/config.json": {"lr": 1}})
    options = {
        "subtree": "auto",
        "strict": True,
        "files_from": web.url("other") if lender == "http" else other,
    }
    ckptio.convert(tmp_path / "run/last.pt", tmp_path / "out", **options)
    assert torch.equal(logits(loaded(tmp_path / "out")), logits(model))
    assert files_in(tmp_path / "out")["vocab.txt"] == b"a"
    ckptio.convert(tmp_path / "run", tmp_path / "half", cast="bfloat16", **options)
    assert loaded(tmp_path / "half").dtype == torch.bfloat16


@pytest.mark.heavy
def test_files_from_another_model_are_a_doubt(tmp_path):
    other = saved(tiny(vocab_size=80, num_hidden_layers=3), tmp_path / "other")
    (doubt,) = ckptio.plan(ckptio.Checkpoint(tiny().state_dict()), tmp_path / "out", files_from=other).doubts
    assert "lacks 'model.layers.2" in doubt and "another shape for 'model.embed_tokens.weight'" in doubt
    with pytest.raises(ckptio.PlanError, match="found no config"):
        ckptio.plan(other, tmp_path / "out", files_from=tmp_path / "absent")
