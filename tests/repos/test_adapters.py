"""Adapters that PEFT makes, merged as PEFT merges them."""

import json
import os
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptio
from support.models import lay_out, loaded, logits, saved, tiny
from support.values import assert_same, files_in

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

SAMPLES = sorted(Path(os.environ.get("CKPTIO_MODELS", "absent")).glob("lora*"))
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CASES = {
    "plain": ({}, {"target_modules": "all-linear"}),
    "rank 40": ({}, {"r": 40, "use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {"0.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}}),
    "dora": ({}, {"use_dora": True, "target_modules": ["q_proj", "up_proj"]}),
    "dora on an embedding": ({}, {"use_dora": True, "target_modules": ["embed_tokens"]}),
    "biases": ({"attention_bias": True}, {"lora_bias": True, "bias": "all"}),
    "saved": ({}, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", "norm"]}),
    "tokens": ({}, {"trainable_token_indices": [9, 5, 63]}),
    "gpt2": ({"model_type": "gpt2"}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "gpt2 dora": (
        {"model_type": "gpt2"},
        {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True},
    ),
    "experts": ({"model_type": "qwen3_moe", **EXPERTS}, {"target_modules": [], "target_parameters": STACKS}),
    "mixtral": (
        {"model_type": "mixtral", **EXPERTS},
        {"target_modules": [], "target_parameters": STACKS[:1]},
    ),
    "gpt-oss": (
        {"model_type": "gpt_oss", **EXPERTS, "intermediate_size": 32},
        {"target_modules": [], "target_parameters": [*STACKS, "mlp.router.weight"]},
    ),
}
PARTING = {
    "the head": ({"target_modules": ["lm_head"]}, False),
    "the embedding": ({"target_modules": ["embed_tokens"]}, False),
    "a saved embedding": ({"modules_to_save": ["embed_tokens"]}, False),
    "tokens": ({"trainable_token_indices": [5, 8]}, True),
    "kept tied": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "neither": ({}, True),
}


def trained(model, folder, **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    return model.eval(), saved(model, folder)


def steps_apart(a, b):
    return (a.view(torch.int16).int() - b.view(torch.int16).int()).abs().max().item()


@pytest.mark.parametrize("case", CASES)
def test_it_equals_pefts_merge(tmp_path, case):
    base = saved(model := tiny(dtype=torch.bfloat16, **CASES[case][0]), tmp_path / "base")
    model, adapter = trained(model, tmp_path / "adapter", **CASES[case][1])
    plan = ckptio.plan(base, tmp_path / "out", adapter=adapter, strict=True)
    ckptio.Plan.from_json(plan.to_json()).run()
    expected, actual = model.merge_and_unload().state_dict(), loaded(tmp_path / "out").state_dict()
    assert max(steps_apart(actual[name], expected[name]) for name in actual) <= 1
    assert "changed" in ckptio.diff(base, tmp_path / "out")["status"].to_pylist()


@pytest.mark.parametrize("case", PARTING)
def test_a_tied_model_computes_what_was_trained(tmp_path, case):
    base = saved(model := tiny(**TIED), tmp_path / "base")
    model, adapter = trained(model, tmp_path / "adapter", **PARTING[case][0])
    ckptio.convert(base, tmp_path / "out", adapter=adapter, strict=True)
    merged = loaded(tmp_path / "out")
    assert merged.config.tie_word_embeddings == PARTING[case][1]
    assert torch.allclose(logits(merged), logits(model), atol=1e-5)


@pytest.mark.parametrize("settings", [{}, TIED])
def test_a_grown_vocabulary_takes_the_adapters_tokenizer(tmp_path, settings):
    base = saved(model := tiny(**settings), tmp_path / "base")
    lay_out(base, {"tokenizer.json": "old", "vocab.txt": "old", "LICENSE": "kept"})
    model.resize_token_embeddings(70)
    model, adapter = trained(model, tmp_path / "adapter")
    model.save_pretrained(adapter, save_embedding_layers=True)
    assert "no tokenizer" in ckptio.plan(base, tmp_path / "out", adapter=adapter).doubts[0]
    ckptio.convert(base, tmp_path / "out", adapter=lay_out(adapter, {"tokenizer.json": "new"}), strict=True)
    files = files_in(tmp_path / "out")
    assert (files["tokenizer.json"], files["LICENSE"], files.get("vocab.txt")) == (b"new", b"kept", None)
    assert torch.allclose(logits(loaded(tmp_path / "out")), logits(model), atol=1e-5)


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_samples(sample):
    merged, expected = (
        ckptio.open(sample / "base").merge_adapter(sample / "adapter"),
        load_file(sample / "expected.safetensors"),
    )
    if sample.name == "lora-tied":  # PEFT puts the head's update on the shared tensor
        embedding = "model.embed_tokens.weight"
        expected |= {
            "lm_head.weight": expected[embedding],
            embedding: load_file(sample / "base/model.safetensors")[embedding],
        }
    # PEFT's float32 sums round in the order of its own BLAS, which shows in the last bit of a float32 weight.
    for name in [name for name, value in expected.items() if value.dtype == torch.float32]:
        actual = merged[name].to_torch()
        assert (actual - expected[name]).abs().max() <= expected[name].abs().max() * 2**-23
        expected[name] = actual
    assert_same(merged, expected)


@pytest.fixture
def pair(tmp_path):
    base = saved(model := tiny(width=128), tmp_path / "base")
    return base, trained(model, tmp_path / "adapter", r=16)[1]


def test_the_result_does_not_depend_on_the_cut(pair):
    model, adapter = map(ckptio.open, pair)
    assert adapter.config["r"] == 16 and "rank 16" in str(adapter)
    tensor = model.merge_adapter(adapter)["model.layers.0.self_attn.q_proj.weight"]
    whole = tensor.to_torch()
    for key in [(5,), (slice(3, 70), slice(9, 12)), (slice(None), 7), (1, 1)]:
        assert torch.equal(tensor[key].to_torch(), whole[key])


KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "alters the base"),
        ({"layer_replication": [[0, 1]]}, {}, "'layer_replication'"),
        ({"new_method": True}, {}, "'new_method'"),
        ({"r": 8}, {}, "rank 8"),
        ({"r": "8"}, {}, "damaged"),
        ({"use_dora": True}, {}, "no lora_magnitude_vector"),
        ({"alpha_pattern": {"(a+)+b": 1}}, {}, "repeats too much"),
        ({}, {f"{KEY}B.weight": torch.ones(5, 16)}, "q_proj.*do not make"),
        ({}, {f"{KEY}B.weight": None}, "not one of a pair"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 2)}, "no tensor 'score.weight'"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(70, 128)}, "grows the vocabulary"),
    ],
)
def test_what_does_not_fit_is_refused(pair, tmp_path, config, tensors, message):
    base, adapter = pair
    lay_out(
        adapter, {"adapter_config.json": json.loads((adapter / "adapter_config.json").read_text()) | config}
    )
    tensors = load_file(file := adapter / "adapter_model.safetensors") | tensors
    save_file({name: value.clone() for name, value in tensors.items() if value is not None}, file)
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.plan(base, tmp_path / "out", adapter=adapter)


def test_a_quantised_base_needs_dequantize(pair, tmp_path, cli):
    base, adapter = pair
    ckptio.convert(base, tmp_path / "int4", quantize="int4")
    command = "convert", tmp_path / "int4", tmp_path / "out", "--adapter", adapter
    assert "add --dequantize" in cli(*command).stderr
    assert cli(*command, "--dequantize", "--strict").returncode == 0
    ckptio.convert(tmp_path / "int4", tmp_path / "dense", dequantize=True)
    expected = peft.PeftModel.from_pretrained(loaded(tmp_path / "dense"), adapter)
    assert torch.allclose(logits(loaded(tmp_path / "out")), logits(expected), atol=1e-5)


def test_an_adapter_beside_its_base_is_not_carried_over(pair, tmp_path):
    base = lay_out(pair[0], {})
    for path in pair[1].glob("adapter_*"):
        path.rename(base / path.name)
    report = ckptio.convert(base, tmp_path / "out", adapter=base)
    assert set(report.left_out) == {"adapter_config.json", "adapter_model.safetensors"}


def test_the_store_copies_what_is_untouched(tmp_path, bucket):
    base = saved(model := tiny(vocab_size=150_000), tmp_path / "base")
    trained(model, tmp_path / "adapter")
    bucket.upload(tmp_path, "in")
    options = {"source_options": bucket.s3.options, "dest_options": bucket.s3.options}
    plan = ckptio.plan(bucket.url("in/base"), bucket.url("out"), adapter=bucket.url("in/adapter"), **options)
    assert plan.estimate.copy_bytes > 20_000_000
    plan.run()
    expected = ckptio.open(base).merge_adapter(tmp_path / "adapter")
    assert_same(ckptio.open(bucket.url("out"), storage_options=bucket.s3.options), expected)
