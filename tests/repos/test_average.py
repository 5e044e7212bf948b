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


CONFIG = {"model_type": "own", "transformers_version": "4.50.0", "rope_theta": 1e4, "loss": float("nan")}
CONFIG |= {"id2label": {"0": "no", "1": "yes"}, "text_config": {"act": "relu"}, "limit": [float("nan")]}
NEWER = {"transformers_version": "5.0.0", "rope_theta": None, "new_default": 1}


def doubts_of_mean(folder, first, second):
    sources = [
        lay_out(folder / name, {"model.safetensors": step(0)} | files)
        for name, files in (("a", first), ("b", second))
    ]
    return [str(n) for n in ckptio.plan(sources, folder / "out").notes if n.code == "unlike-models"]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"rope_theta": 1e6}, "rope_theta"),
        ({"id2label": {"0": "yes", "1": "no"}}, "id2label"),
        ({"text_config": {"act": "gelu"}}, "text_config.act"),
        ({"sliding_window": 128}, "sliding_window"),
        (NEWER | {"rope_parameters": {"rope_theta": 1e4, "rope_type": "yarn"}}, "rope_type"),
        (NEWER | {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}, None),
        ({"_name_or_path": "b", "use_cache": False, "dtype": "float16", "loss": 1, "window": None}, None),
        ({"text_config": {"act": "relu", "attention_dropout": 0.1}, "pad_token_id": 0}, None),
    ],
)
def test_configs_are_compared_apart_from_harmless_keys(tmp_path, changes, key):
    doubts = doubts_of_mean(tmp_path, {"config.json": CONFIG}, {"config.json": CONFIG | changes})
    assert [f"settings '{key}':" in doubt for doubt in doubts] == ([True] if key else [])


def tokenizer(vocab, **rest):
    return {"tokenizer.json": {"model": {"vocab": vocab}, **rest}}


AB, BA = {"a": 0, "b": 1}, {"b": 0, "a": 1}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (tokenizer(AB), tokenizer(BA), "token 0 is 'b' and not 'a'"),
        (tokenizer([["a", 0], ["b", 0]]), tokenizer([["a", 0], ["c", 0]]), "token 1 is 'c' and not 'b'"),
        (tokenizer(AB), tokenizer(AB, added_tokens=[{"id": 2, "content": "c"}]), "2 is 'c' and not none"),
        (tokenizer(AB), {"vocab.json": BA}, "token 0"),
        ({"vocab.txt": "a\nb"}, {"vocab.txt": "b\na"}, "token 0"),
        ({"tokenizer.model": "one"}, {"tokenizer.model": "two"}, "vocabulary in 'tokenizer.model'"),
        (tokenizer(AB), tokenizer(AB, truncation={"max_length": 8}), None),
        (tokenizer(AB, added_tokens=[{"id": 2, "content": "c"}]), {"vocab.txt": "a\nb\n"}, None),
        (tokenizer(AB), {}, None),
    ],
)
def test_vocabularies_are_compared_by_their_rows(tmp_path, first, second, message):
    doubts = doubts_of_mean(tmp_path, first, second)
    assert [str(message) in doubt for doubt in doubts] == ([True] if message else [])


def test_a_pipelines_components_and_tokenizers_are_compared(tmp_path):
    index = {"unet": ["diffusers", "UNet"], "tokenizer_2": ["transformers", "CLIPTokenizer"]}
    sources = []
    for name, vocabulary in ("a", AB), ("b", BA):
        files = {"model_index.json": index, "unet/diffusion_pytorch_model.safetensors": step(0)}
        files |= {
            "unet/config.json": {"_class_name": "UNet", "act": name},
            "tokenizer_2/vocab.json": vocabulary,
        }
        sources.append(lay_out(tmp_path / name, files))
    (doubt,) = ckptio.plan(sources, tmp_path / "out").doubts
    assert "'unet.act'" in doubt and "token 0" in doubt


def test_a_gguf_files_own_settings_are_compared():
    about = [{"general.architecture": "llama", "llama.rope.freq_base": base} for base in (1e4, 1e6)]
    with pytest.warns(UserWarning, match=r"'llama\.rope\.freq_base'"):
        ckptio.average([ckptio.Checkpoint(step(0), metadata=each) for each in about])


@pytest.mark.parametrize(
    ("name", "config"),
    [("q.lora_A.weight", None), ("lora_unet_q.lora_down.weight", None), ("q.ia3_l", {"peft_type": "IA3"})],
)
def test_adapters_are_refused(tmp_path, name, config):
    adapter = ckptio.Checkpoint({name: torch.ones(2, 8), "q.alpha": torch.tensor(1.0)}, config=config)
    with pytest.raises(ckptio.PlanError, match=r"is an adapter.*--adapter"):
        ckptio.convert([adapter, adapter], tmp_path / "out", strict=False)


def test_factors_inside_a_model_are_a_doubt(tmp_path):
    model = ckptio.Checkpoint(step(0) | {"q.lora_B.default.weight": torch.ones(2), "flora_b": torch.ones(2)})
    (note,) = ckptio.plan([model, model], tmp_path / "out").notes
    assert (note.code, note.subjects) == ("factors-averaged", ("q.lora_B.default.weight",))


@pytest.mark.heavy
def test_values_are_averaged_and_codes_are_not():
    model = ckptio.Checkpoint(tiny(width=128).state_dict()).quantize("fp8")
    mean = ckptio.average([model, model])
    assert mean.quantization is None and set(ckptio.diff(mean, model)["status"].to_pylist()) == {"equal"}
    with pytest.raises(ckptio.PlanError, match="--dequantize"):
        ckptio.average([model.stored, model.stored])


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
