"""What `--quantize` writes, as transformers loads it and beside compressed-tensors' own rounding."""

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

import ckptio
from support.models import loaded, logits, saved, tiny
from support.values import assert_same, files_in

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

PRESETS = {"fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK", "int8": "W8A16", "int4": "W4A16"}
NAME = "layers.0.mlp.up_proj.weight"
each_scheme = pytest.mark.parametrize("scheme", PRESETS)
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64}


def llava():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 16, "patch_size": 8}
    config = transformers.LlavaConfig(text_config=sizes | {"vocab_size": 64}, vision_config=vision)
    return transformers.LlavaForConditionalGeneration(config).bfloat16()


MODELS = {
    "llama": lambda: tiny(width=128, dtype=torch.bfloat16),
    "tied, with narrow keys": lambda: tiny(width=128, num_key_value_heads=1, tie_word_embeddings=True),
    "neox": lambda: tiny("gpt_neox", width=128, dtype=torch.float16),
    "experts": lambda: tiny("qwen3_moe", width=128, dtype=torch.bfloat16, **EXPERTS),
    "stacked experts": lambda: tiny("qwen3_moe", width=128, dtype=torch.bfloat16, **EXPERTS),
    "mixtral": lambda: tiny("mixtral", width=128, dtype=torch.bfloat16, num_local_experts=2),
    "llava": llava,
}


def distance(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@each_scheme
@pytest.mark.parametrize("name", MODELS)
def test_transformers_loads_it(tmp_path, scheme, name):
    model = MODELS[name]().eval()
    source = saved(model, tmp_path / "in", save_original_format=name != "stacked experts")
    ckptio.convert(
        source, tmp_path / "out", quantize=scheme, max_shard_size="100kB", strict=True, fsync=False
    )
    output = ckptio.open(tmp_path / "out").stored
    scaled = [key for key in output if "scale" in key]
    assert any("experts" in key for key in scaled) == any("experts" in key for key in output)
    assert scaled and not [
        key for key in scaled if any(w in key for w in ("vision", "head", "embed", "gate."))
    ]
    ckptio.convert(output, tmp_path / "dense", dequantize=True, strict=True, fsync=False)
    theirs, ours = (logits(loaded(tmp_path / each, type(model))) for each in ("out", "dense"))
    # FP8_DYNAMIC also rounds the activations.
    assert distance(theirs, ours) < (0.08 if scheme == "fp8" else 0.01)
    assert 0 < distance(ours, logits(model)) < (0.3 if scheme == "int4" else 0.08)


@each_scheme
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_error_is_no_larger_than_compressed_tensors(scheme, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(256, 384) * torch.rand(256, 1) / 20).to(dtype)
    weight[:128, :128] = weight[200] = 0
    args = preset_name_to_scheme(PRESETS[scheme], ["Linear"]).weights
    rows, columns = {"fp8-block": (128, 128), "int4": (1, 128)}.get(scheme, (1, 384))
    blocks = weight.reshape(256 // rows, rows, -1, columns)
    theirs = fake_quantize(weight, *calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args), args)
    ours = ckptio.Checkpoint({NAME: weight}).quantize(scheme).dequantize(dtype)[NAME].to_torch()
    assert distance(ours, weight) <= distance(theirs, weight) * 1.0001
    assert not ours[:128, :128].any() and not ours[200].any()


@each_scheme
def test_one_pass_and_the_same_bytes_at_any_budget(tmp_path, web, scheme):
    torch.manual_seed(0)
    weights = {NAME: torch.randn(1280, 1024).bfloat16(), NAME.replace("up", "down"): torch.randn(128, 128)}
    ckptio.convert(ckptio.Checkpoint(weights), tmp_path / "in")
    model = ckptio.open(web.url("in"))
    for memory in ("512MiB", "2MiB", "200KiB"):
        plan = ckptio.plan(model, tmp_path / memory, quantize=scheme, memory=memory, fsync=False)
        before = model.traffic.bytes
        plan.run()
        assert (
            memory == "200KiB"
            or model.traffic.bytes - before
            == plan.estimate.read_bytes
            - sum(len(data) for name, data in files_in(tmp_path / memory).items() if name == "config.json")
            == model.nbytes
        )
        assert files_in(tmp_path / memory) == files_in(tmp_path / "512MiB")
    assert ckptio.Plan.from_json(plan.to_json()).run().status == "skipped"
    lazy, written = model.quantize(scheme).stored, ckptio.open(tmp_path / memory).stored
    assert_same(lazy, written)
    for name in (name for name in lazy if lazy[name].ndim == 2):
        assert_same({name: lazy[name][1::3, 1:]}, {name: written[name][1::3, 1:]})


@each_scheme
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_nan_or_an_infinity_is_named(tmp_path, scheme, value):
    weight = np.ones((128, 128), "f2")
    weight[77, 5] = value
    with pytest.raises(ckptio.Error, match=r"up_proj\.weight.*NaN or an infinity"):
        ckptio.convert(ckptio.Checkpoint({NAME: weight}), tmp_path, quantize=scheme)
    assert "model.safetensors" not in files_in(tmp_path)


def test_what_is_spared_is_reported_and_listed_for_loaders(tmp_path):
    source = saved(tiny(width=128, num_key_value_heads=1), tmp_path / "in")
    report = ckptio.convert(
        source, tmp_path / "out", quantize="fp8-block", keep="*.1.mlp.down*", cast="bfloat16"
    )
    assert all(why in report.warnings[0] for why in ("(embedding)", "(head)", "--keep", "does not fit"))
    output = ckptio.open(tmp_path / "out").stored
    settings = output.config["quantization_config"]
    dense = {name[:-7] for name, tensor in output.items() if tensor.ndim == 2 and tensor.dtype == "bfloat16"}
    joined = {f"model.layers.{layer}.self_attn.qkv_proj" for layer in (0, 1)}
    assert set(settings["ignored_layers"]) == set(settings["modules_to_not_convert"]) == dense | joined
    assert {"model.layers.1.mlp.down_proj", "model.layers.0.self_attn.q_proj"} < dense


def test_from_one_scheme_to_another_in_bulk(tmp_path):
    ckptio.convert(saved(tiny(width=128), tmp_path / "in"), tmp_path / "fp8", quantize="fp8-block")
    with pytest.raises(ckptio.PlanError, match=r"already quantised.*--dequantize"):
        ckptio.plan(tmp_path / "fp8", tmp_path / "out", quantize="int8")
    jobs = [(tmp_path / "fp8", tmp_path / "out")]
    assert [
        each.status for each in ckptio.convert_many(jobs, workers=1, dequantize=True, quantize="int8")
    ] == ["converted"]
    assert distance(logits(loaded(tmp_path / "out")), logits(tiny(width=128))) < 0.08


def test_packing_is_a_doubt_where_transformers_fails_on_it(tmp_path):
    source = saved(tiny("falcon", width=128), tmp_path / "in")
    with pytest.raises(ckptio.DoubtError, match=r"choose fp8.*--allow scheme-not-loadable"):
        ckptio.convert(source, tmp_path / "out", quantize="int8")
    ckptio.convert(source, tmp_path / "out", quantize="int8", allow="scheme-not-loadable")
    with pytest.raises(AttributeError, match="weight"):
        loaded(tmp_path / "out")
    ckptio.convert(source, tmp_path / "fp8", quantize="fp8")
    assert distance(logits(loaded(tmp_path / "fp8")), logits(loaded(source))) < 0.1


def test_unknown_names_are_refused(tmp_path):
    source = saved(tiny("gpt2", width=128), tmp_path / "in")
    with pytest.raises(ckptio.PlanError, match=r"cannot tell from the names, such as .*c_attn"):
        ckptio.plan(source, tmp_path / "out", quantize="int8")
    with pytest.raises(ckptio.PlanError, match="choose from fp8, "):
        ckptio.plan(source, tmp_path / "out", quantize="nf4")


@each_scheme
def test_a_real_model_from_s3_to_s3(hub, tmp_path, bucket, scheme, smollm):
    source, expected = smollm
    options = {"source_options": bucket.s3.options, "dest_options": bucket.s3.options}
    allowed = "nothing-quantized" if scheme == "fp8-block" else ()  # Its width is no multiple of 128.
    report = ckptio.convert(source, bucket.url("out"), quantize=scheme, allow=allowed, **options)
    assert report.quantized_share == (None if allowed else pytest.approx(0.789, abs=0.001))
    actual = logits(loaded(bucket.download("out", tmp_path / "out")))
    assert distance(actual, expected) < (0.5 if scheme == "int4" else 0.25)


@pytest.fixture(scope="module")
def smollm(hub, s3, tmp_path_factory):
    folder, bucket = tmp_path_factory.mktemp("smollm"), s3.new_bucket()
    ckptio.convert("hf://HuggingFaceTB/SmolLM2-135M-Instruct", folder, fsync=False)
    bucket.upload(folder, "in")
    return bucket.url("in"), logits(loaded(folder))
