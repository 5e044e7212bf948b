"""Adapters that PEFT makes, merged as PEFT merges them."""

import itertools
import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ckptio
from seeds.fsdp import dtensor, save_ranks
from support.adapters import trained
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
    "gpt2 with its head": (
        {"model_type": "gpt2", "tie_word_embeddings": False},
        {"target_modules": ["c_proj", "lm_head"]},
    ),
    "experts": ({"model_type": "qwen3_moe", **EXPERTS}, {"target_modules": [], "target_parameters": STACKS}),
    "mixtral": (
        {"model_type": "mixtral", **EXPERTS},
        {"target_modules": [], "target_parameters": STACKS[:1]},
    ),
    "saved experts": ({"model_type": "mixtral", **EXPERTS}, {"modules_to_save": ["experts", "gate"]}),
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


@pytest.mark.parametrize("case", CASES)
def test_it_equals_pefts_merge_in_float32_rounded_once(tmp_path, case):
    base = saved(model := tiny(dtype=torch.bfloat16, **CASES[case][0]), tmp_path / "base")
    model, adapter = trained(model.float(), tmp_path / "adapter", **CASES[case][1])
    plan = ckptio.plan(base, tmp_path / "out", adapter=adapter, strict=True)
    ckptio.Plan.from_json(plan.to_json()).run()
    ckptio.convert(base, tmp_path / "wide", adapter=adapter, cast="float32")
    ckptio.convert(base, tmp_path / "same", adapter=adapter, cast="bfloat16")
    expected, wide = model.merge_and_unload().state_dict(), loaded(tmp_path / "wide").state_dict()
    assert all(torch.allclose(wide[name], expected[name], atol=1e-6) for name in wide)
    rounded = {name: each.bfloat16() for name, each in load_file(tmp_path / "wide/model.safetensors").items()}
    assert_same(ckptio.open(tmp_path / "out"), rounded)
    assert_same(ckptio.open(tmp_path / "same"), rounded)
    assert_same(ckptio.open(base).merge_adapter(adapter).cast("float32"), ckptio.open(tmp_path / "wide"))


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
    # PEFT rounds the update of an embedding or of experts before it adds that.
    twice = {"lora-embed-saved": "embed_tokens", "lora-moe": "experts"}.get(sample.name, "none")
    for name in [name for name in expected if twice in name]:
        actual = merged[name].to_torch()
        assert (actual.float() - expected[name]).abs().max() <= expected[name].abs().max() * 2**-7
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
        ({"lora_alpha": 0}, {}, "lora_alpha is 0"),
        ({}, {f"{KEY}A.one.weight": torch.ones(1), f"{KEY}A.two.weight": torch.ones(1)}, "'one' and 'two'"),
        ({"modules_to_save": ["norm"]}, {"model.norm.weight": torch.ones(5)}, "save its config.json"),
        ({"modules_to_save": ["mlp"]}, {"model.layers.0.mlp.w": torch.ones(5)}, "no tensor 'model.layers"),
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


def test_dequantising_and_merging_round_once(tmp_path):
    base = saved(model := tiny(width=128, dtype=torch.bfloat16), tmp_path / "base")
    options = {"adapter": trained(model, tmp_path / "adapter")[1], "dequantize": True}
    ckptio.convert(base, tmp_path / "fp8", quantize="fp8")
    ckptio.convert(tmp_path / "fp8", tmp_path / "out", **options)
    ckptio.convert(tmp_path / "fp8", tmp_path / "wide", cast="float32", **options)
    wide = load_file(tmp_path / "wide/model.safetensors")
    assert_same(ckptio.open(tmp_path / "out"), {name: each.bfloat16() for name, each in wide.items()})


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


def assert_computes(out, model, kind=None):
    assert torch.allclose(logits(loaded(out, kind)), logits(model), atol=1e-5)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("is_equal", [True, False])
@pytest.mark.parametrize("settings", [{"target_modules": ["lm_head"]}, {"trainable_token_indices": [5, 17]}])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path, settings, is_equal):
    model = tiny()
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    model.lm_head.weight.data[-1] += not is_equal
    edit_json(saved(model, tmp_path / "base") / "config.json", **TIED)
    model = loaded(tmp_path / "base")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_equal
    if not is_equal:  # PEFT would believe the config
        model.config.tie_word_embeddings = False
    model, adapter = trained(model, tmp_path / "adapter", **settings)
    ckptio.convert(tmp_path / "base", tmp_path / "out", adapter=adapter)
    assert_computes(tmp_path / "out", model)


@pytest.mark.parametrize(
    ("model_type", "version", "is_turned"),
    [
        *[("qwen3_moe", each, True) for each in (None, "0.18.1", "0.19.0")],
        *[("qwen3_moe", each, False) for each in ("0.19.1", "0.22.1.dev0@abc")],
        *[("gpt_oss", each, each != "0.19.0") for each in ("0.18.1", "0.19.0", "0.19.1")],
    ],
)
def test_square_experts_follow_the_version_of_peft(tmp_path, model_type, version, is_turned):
    model = tiny(model_type, **EXPERTS | {"moe_intermediate_size": 32, "intermediate_size": 32})
    a, b, path = torch.randn(3 * 2, 32), torch.randn(32, 2 * 3), "model.layers.0.mlp.experts"
    files = {
        "adapter_model.safetensors": {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b},
        "adapter_config.json": {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "peft_version": version}
        | {"target_parameters": ["down_proj"]},
    }
    ckptio.convert(
        saved(model, tmp_path / "base"), tmp_path / "out", adapter=lay_out(tmp_path / "run", files)
    )
    update = torch.einsum("ore,eri->eoi", b.reshape(32, 2, 3), a.reshape(3, 2, 32))
    wanted = model.get_parameter(f"{path}.down_proj") + (update.mT if is_turned else update)
    assert torch.allclose(loaded(tmp_path / "out").get_parameter(f"{path}.down_proj"), wanted, atol=1e-5)


@pytest.mark.parametrize("is_stacked", [True, False])
def test_factors_for_each_expert_fit_either_layout(tmp_path, is_stacked):
    base = saved(model := tiny("mixtral", **EXPERTS), tmp_path / "base", save_original_format=not is_stacked)
    factors = {}
    for layer, expert, word in itertools.product(range(2), range(3), ("w1", "w2", "w3")):
        path = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{word}"
        rows, columns = (32, 64) if word == "w2" else (64, 32)
        factors[f"{path}.lora_A.weight"] = torch.randn(2, columns) / 5
        factors[f"{path}.lora_B.weight"] = torch.randn(rows, 2) / 5
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path / "run")
    adapter = lay_out(tmp_path / "run", {"adapter_model.safetensors": factors})
    ckptio.convert(base, tmp_path / "out", adapter=adapter)
    assert_computes(tmp_path / "out", peft.PeftModel.from_pretrained(model, adapter))


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [5, 69]},
    ],
)
def test_each_way_to_train_new_tokens_of_a_tied_model(tmp_path, settings):
    base = saved(model := tiny(**TIED), tmp_path / "base")
    model.resize_token_embeddings(70)
    model, adapter = trained(model, tmp_path / "run", saves_embeddings=True, **settings)
    ckptio.convert(base, tmp_path / "out", adapter=adapter)
    assert_computes(tmp_path / "out", model)


def test_a_reward_head_needs_no_modules_to_save(tmp_path):
    kind, base = transformers.AutoModelForSequenceClassification, saved(tiny(**TIED), tmp_path / "base")
    model = kind.from_pretrained(base, num_labels=1)
    model.resize_token_embeddings(70)
    model, adapter = trained(model, tmp_path / "run", task_type="SEQ_CLS", saves_embeddings=True)
    edit_json(adapter / "adapter_config.json", modules_to_save=None)
    ckptio.convert(base, tmp_path / "out", adapter=adapter)
    assert_computes(tmp_path / "out", model, kind)


def test_a_layer_that_the_run_never_saved_is_a_doubt(tmp_path):
    base = saved(tiny("bert"), tmp_path / "base")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    adapter = trained(model, tmp_path / "run", task_type="SEQ_CLS", target_modules=["query"])[1]
    (note,) = (
        each for each in ckptio.plan(base, tmp_path / "out", adapter=adapter).notes if each.level == "doubt"
    )
    assert note.code == "head-incomplete" and "bert.pooler.dense.weight" in note.subjects


def test_an_image_classifier_on_a_bare_trunk_takes_its_labels_from_the_run(tmp_path):
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=16)
    base, kind = (
        saved(transformers.ViTModel(config), tmp_path / "base"),
        transformers.ViTForImageClassification,
    )
    model = kind.from_pretrained(base, id2label=dict(enumerate(["cat", "dog", "eel"])))
    model, adapter = trained(model, tmp_path / "run", modules_to_save=["classifier"])
    model.config.save_pretrained(adapter)
    ckptio.convert(base, tmp_path / "out", adapter=adapter)
    merged, picture = loaded(tmp_path / "out", kind), torch.randn(1, 3, 16, 16)
    assert (merged.config.architectures, merged.config.id2label[2]) == ([kind.__name__], "eel")
    assert torch.allclose(merged(picture).logits, model(picture).logits, atol=1e-5)


@pytest.fixture
def actor(tmp_path):
    """A LoRA run as verl saves it, and the model that it trained."""
    base, actor = saved(model := tiny(**TIED), tmp_path / "base"), tmp_path / "actor"
    model.config.save_pretrained(actor / "huggingface")
    model = trained(model, actor / "lora_adapter", modules_to_save=["norm"])[0]
    save_ranks(actor, [{n: dtensor(t, rank) for n, t in model.state_dict().items()} for rank in range(2)])
    lay_out(actor, {"lora_train_meta.json": {"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"}})
    return base, actor, model


def test_ranks_that_hold_a_lora_become_the_trained_model(actor, tmp_path):
    base, actor, model = actor
    assert "adapter-merged" in ckptio.convert(actor, tmp_path / "plain").codes
    ckptio.convert(actor, tmp_path / "named", adapter=actor / "lora_adapter")
    ckptio.convert(base, tmp_path / "onto", adapter=actor)
    shutil.rmtree(actor / "lora_adapter")
    ckptio.convert(actor, tmp_path / "brief")
    for out in ("plain", "named", "onto", "brief"):
        assert_computes(tmp_path / out, model)
    other = trained(tiny(seed=1), tmp_path / "other")[1]
    assert "weights-left-out" in ckptio.plan(actor, tmp_path / "out", adapter=other).codes
    (actor / "lora_train_meta.json").unlink()
    with pytest.raises(ckptio.DoubtError, match=r"LoRA.*--adapter"):
        ckptio.convert(actor, tmp_path / "out")


@pytest.mark.parametrize("has_settings", [True, False])
def test_a_lora_of_diffusers_merges_into_its_pipeline_or_into_one_component(tmp_path, has_settings):
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    unet = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=32, **blocks)
    config = transformers.CLIPTextConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=9
    )
    parts = {"unet": unet, "text_encoder": transformers.CLIPTextModel(config)}
    index = {
        name: [type(each).__module__.partition(".")[0], type(each).__name__] for name, each in parts.items()
    }
    base, options = lay_out(tmp_path / "base", {"model_index.json": index | {"_class_name": "Pipeline"}}), {}
    for name, part in parts.items():
        saved(part, base / name)
        settings = peft.LoraConfig(
            r=2,
            lora_alpha=6 if has_settings else 2,
            target_modules=["to_q", "conv1", "q_proj"],
            init_lora_weights=False,
        )
        parts[name] = peft.get_peft_model(part, settings)
        layers = {
            n.removeprefix("base_model.model."): t
            for n, t in peft.get_peft_model_state_dict(parts[name]).items()
        }
        options[f"{name}_lora_layers"] = diffusers.utils.convert_state_dict_to_diffusers(layers)
        options |= {f"{name}_lora_adapter_metadata": settings.to_dict()} if has_settings else {}
    diffusers.StableDiffusionPipeline.save_lora_weights(tmp_path / "run", **options)
    ckptio.convert(base, tmp_path / "out", adapter=tmp_path / "run")
    for name, part in parts.items():
        wanted = part.merge_and_unload()
        actual = type(wanted).from_pretrained(tmp_path / "out" / name).state_dict()
        assert all(torch.allclose(actual[n], each, atol=1e-6) for n, each in wanted.state_dict().items())
    options = {"adapter": tmp_path / "run/pytorch_lora_weights.safetensors"}
    assert ckptio.plan(base / "unet", tmp_path / "unet", **options).codes == ["weights-left-out"]
    ckptio.convert(base / "unet", tmp_path / "unet", allow=["weights-left-out"], **options)
    assert_same(ckptio.open(tmp_path / "unet"), ckptio.open(tmp_path / "out/unet"))
