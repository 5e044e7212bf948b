"""What ckptio cannot explain in a quantised repo stops the reading of its values, and nothing else."""

import json

import numpy as np
import pytest
import torch

import ckptio
from support.models import lay_out
from support.values import load_shards

pytestmark = pytest.mark.filterwarnings("ignore")

torch.manual_seed(0)
LAYER = "layers.0.mlp.down_proj."
FLOAT8 = (torch.randn(16, 64) * 50).to(torch.float8_e4m3fn)
EXPONENTS = torch.randint(112, 118, (16, 2), dtype=torch.uint8)
MX_VALUES = FLOAT8.float() * (2.0 ** (EXPONENTS.float() - 127)).repeat_interleave(32, 1)
ONE = torch.tensor(0.5)


def packed(codes, bits=4):
    fields = codes.reshape(*codes.shape[:-1], -1, 32 // bits).long()
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def gptq(codes, qzeros, bits=4):
    """A layer with scales of 1, from codes that have their inputs first."""
    scales = torch.ones(len(qzeros), codes.shape[1]).half()
    return {"qweight": packed(codes.T, bits).T.contiguous(), "qzeros": qzeros, "scales": scales}


CODES = torch.randint(16, (64, 16))
FOUR_BITS = {"bits": 4, "group_size": 32}
WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "tensor"}
SOUND = {
    "fp8": ({"weight": FLOAT8, "weight_scale": ONE}, {}),
    "mxfp8": ({"weight": FLOAT8, "weight_scale_inv": EXPONENTS}, {}),
    "modelopt": ({"weight": FLOAT8, "weight_scale": ONE}, {"quant_algo": "FP8"}),
    "compressed-tensors": (
        {"weight": FLOAT8, "weight_scale": ONE},
        {"config_groups": {"all": {"weights": WEIGHTS}}},
    ),
    "gptq": (gptq(CODES, packed(torch.full((2, 16), 7))), FOUR_BITS),
    "awq": (gptq(CODES, packed(torch.full((2, 16), 8))) | {"qweight": packed(CODES)}, FOUR_BITS),
    "bitsandbytes": ({"weight": CODES.char(), "SCB": torch.ones(64)}, {}),
    "mlx": (
        {
            "weight": packed(CODES.T).view(torch.uint32),
            "scales": torch.ones(16, 2),
            "biases": torch.ones(16, 2),
        },
        FOUR_BITS,
    ),
}


def repo(folder, method, settings=None, others=None, layer=None):
    own, usual = SOUND[method]
    tensors = {LAYER + name: each for name, each in (layer or own).items()} | (others or {})
    config = {"quantization_config": {"quant_method": method, **usual, **(settings or {})}}
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    return lay_out(folder / "in", {"model.safetensors": tensors, "config.json": config})


def values(source):
    return ckptio.open(source).dequantize()[LAYER + "weight"].to_torch()


def assert_only_values_are_refused(source, folder, cause):
    with pytest.raises(ckptio.PlanError, match=cause):
        ckptio.plan(source, folder / "dense", dequantize=True)
    with pytest.raises(ckptio.PlanError, match="--dequantize"):
        ckptio.plan(source, folder / "cast", cast="bfloat16")
    model = ckptio.open(source)
    codes = max(model.values(), key=lambda each: (each.ndim, each.nbytes))
    for read in (codes.to_numpy, codes[0].dequantize().to_torch, codes.max, model.to_numpy):
        with pytest.raises(ckptio.PlanError, match=f"{cause}.*ckpt.stored"):
            read()
    assert model._repr_html_() and model.quantization
    ckptio.convert(source, folder / "copy", fsync=False)
    copied = load_shards(folder / "copy")
    assert {n: t.nbytes for n, t in copied.items()} == {n: t.nbytes for n, t in model.stored.items()}


@pytest.mark.parametrize("method", SOUND)
def test_an_unknown_setting_matters_only_if_it_is_set(tmp_path, method):
    unset = {"a": None, "b": False, "c": {}, "d": [], "e": ""}
    assert torch.equal(values(repo(tmp_path, method, unset)), values(repo(tmp_path / "plain", method)))
    assert_only_values_are_refused(repo(tmp_path, method, {"turned": True}), tmp_path, "turned = 'True'")


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"adapter": {"name": "lora", "rank": 32}}, "adapter"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 4, "rotation": "random"}}}, "rotation"),
        ("gptq", {"checkpoint_format": "gptq", "format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"data_type": "nf4"}, "data_type"),
        ("awq", {"backend": "llm-awq"}, "backend"),
        ("fp8", {"weight_scale_semantics": "inverse"}, "semantics"),  # GPTQModel's FP8 divides by its scales
        ("fp8", {"scale_fmt": "swizzled"}, "scale_fmt"),
        ("mxfp8", {"weight_block_size": [32, 1]}, "weight_block_size"),
        ("modelopt", {"quantized_layers": {"l": {"pre_quant_scale": True}}}, "pre_quant_scale"),
        ("mlx", {"layers.0.mlp.down_proj": {"bits": 4, "hadamard": 64}}, "hadamard"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("compressed-tensors", {"config_groups": {"a": {"weights": WEIGHTS | {"lut": [1]}}}}, "weights.lut"),
        ("compressed-tensors", {"config_groups": {"a": {"weights": WEIGHTS, "rank": 8}}}, r"a\.rank"),
    ],
)
def test_a_variant_is_refused_by_its_setting(tmp_path, method, settings, cause):
    assert_only_values_are_refused(repo(tmp_path, method, settings), tmp_path, cause)


def test_a_transform_of_dense_weights_is_not_dropped(tmp_path):
    settings = {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}
    source = repo(tmp_path, "compressed-tensors", settings, layer={"weight": torch.ones(4, 4)})
    with pytest.raises(ckptio.PlanError, match="transform_config"):
        ckptio.plan(source, tmp_path / "out", dequantize=True)


def test_a_setting_counts_in_the_quantisers_own_file_unless_a_config_is_given(tmp_path):
    source = lay_out(repo(tmp_path, "gptq"), {"quantize_config.json": FOUR_BITS | {"rotation": "hadamard"}})
    assert_only_values_are_refused(source, tmp_path, r"rotation.*quantize_config\.json")
    model = ckptio.open(source)
    dense = model.replace(config=model.config).dequantize()
    assert np.array_equal(dense[LAYER + "weight"], CODES.T - 8)


RECORDED = {
    "AutoGPTQ": (
        "gptq",
        "damp_percent static_groups sym true_sequential model_name_or_path model_file_base_name",
    ),
    "transformers 4": (
        "gptq",
        "use_cuda_fp16 use_exllama disable_exllama exllama_config model_seqlen dataset",
    ),
    "GPTQModel": ("gptq", "lm_head meta activation"),
    "auto-round": ("gptq", "autoround_version iters lr minmax_lr nsamples enable_quanted_input provider amp"),
    "AutoAWQ": ("awq", "zero_point modules_to_not_convert do_fuse fuse_max_seq_len modules_to_fuse"),
    "auto-round, as FP8": ("fp8", "autoround_version act_bits act_data_type act_dynamic group_size sym"),
    "Mistral": ("fp8", "qscheme_act qdynamic_act"),
    "Model Optimizer": ("modelopt", "producer exclude_modules kv_cache_quant_algo kv_cache_scheme"),
    "mlx-lm": ("mlx", "lm_head model.embed_tokens"),
}


@pytest.mark.parametrize("writer", RECORDED)
def test_what_writers_record_of_their_work_is_allowed(tmp_path, writer):
    method, keys = RECORDED[writer]
    recorded = repo(tmp_path, method, dict.fromkeys(keys.split(), True))
    assert torch.equal(values(recorded), values(repo(tmp_path / "plain", method)))


@pytest.mark.heavy
def test_every_key_of_the_libraries_config_classes_is_known(tmp_path):
    import transformers
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

    configs = [
        transformers.GPTQConfig(4, group_size=32),
        transformers.AwqConfig(group_size=32),
        transformers.BitsAndBytesConfig(load_in_8bit=True),
        transformers.FineGrainedFP8Config(weight_block_size=None),
        transformers.FbgemmFp8Config(),
    ]
    for config in configs:
        settings = json.loads(config.to_json_string(use_diff=False))
        settings = {key: "set" if value is None else value for key, value in settings.items()}
        settings.pop("weight_block_size", None)
        method = settings["quant_method"].removeprefix("fbgemm_")
        assert torch.equal(values(repo(tmp_path, method, settings)), values(repo(tmp_path, method)))
    for preset in (name for name in PRESET_SCHEMES if "LUT" not in name):
        groups = {"other": preset_name_to_scheme(preset, ["elsewhere.proj"])}
        settings = QuantizationConfig(config_groups=groups, ignore=["re:.*gate"]).model_dump(mode="json")
        settings["config_groups"]["all"] = {
            "weights": WEIGHTS,
            "targets": ["Linear"],
            "format": "float-quantized",
        }
        assert torch.equal(values(repo(tmp_path, "compressed-tensors", settings)), FLOAT8.float() / 2)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("awq", "layers.0.mlp.act.scales"),
        ("awq", "layers.0.mlp.gelu_impl.scales"),
        ("awq", "layers.0.mlp.wrapped.scales"),
        ("gptq", "layers.0.mlp.act_fn.inner.shift"),
        ("gptq", LAYER + "had_K"),
        ("gptq", LAYER + "lora_A.weight"),
        ("modelopt", LAYER + "pre_quant_scale"),
        ("compressed-tensors", LAYER + "R4_input.weight"),
        ("bitsandbytes", LAYER + "outliers"),
        ("fp8", LAYER + "input_scale"),
        ("fp8", LAYER + "scale"),
        ("fp8", LAYER + "weight_zero_point"),
        ("fp8", "layers.0.mlp.down_proj_scale"),
    ],
)
def test_an_unexplained_tensor_is_named(tmp_path, method, name):
    source = repo(tmp_path, method, others={name: torch.ones(64)})
    assert_only_values_are_refused(source, tmp_path, name)


def test_a_models_own_tensors_stay_and_those_of_activations_go(tmp_path):
    own = ["layers.0.mlp.act_fn.alpha_p", "layers.0.mlp.norm.scale", "layers.0.mlp.per_expert_scale"]
    own += [LAYER + "bias", LAYER + "e_score_correction_bias", "e.up_proj_bias", "attention.v_bias"]
    others = dict.fromkeys([*own, "e.up_proj_activation_scale"], torch.ones(2))
    others |= {LAYER + "input_scale": ONE, "e.up_proj": FLOAT8.reshape(2, 8, 64), "e.up_proj_scale": ONE}
    dense = ckptio.open(repo(tmp_path, "fp8", others=others)).dequantize()
    assert set(dense) == {*own, LAYER + "weight", "e.up_proj"}


def test_reordered_groups_need_their_order(tmp_path):
    weights = WEIGHTS | {"strategy": "group", "group_size": 32, "actorder": "group"}
    layer = {"weight": FLOAT8, "weight_scale": torch.ones(16, 2)}
    source = repo(tmp_path, "compressed-tensors", {"config_groups": {"a": {"weights": weights}}}, layer=layer)
    assert_only_values_are_refused(source, tmp_path, "weight_g_idx' is missing")


@pytest.mark.parametrize(
    ("codes", "scale"),
    [
        ("proj.weight", "proj.weight_quantizer._scale"),
        ("proj.weight", "proj.observer.amax"),
        ("mlp.proj.weight", "mlp.proj_weight_scale"),
        ("mlp.proj.weight", "scales.mlp.proj"),
        ("experts.w13", "experts.w13_weight_scales"),
        ("experts.w13", "experts.fc1_scaling"),
        ("dense.kernel", "dense.kernel_scales"),
    ],
)
def test_float8_with_a_scale_near_it_is_codes(tmp_path, codes, scale):
    source = lay_out(tmp_path, {"m.safetensors": {codes: FLOAT8, scale: ONE}}) / "m.safetensors"
    assert_only_values_are_refused(source, tmp_path, scale)


@pytest.mark.parametrize("file", ["m_fp8_map.pt", "m_fp8.scales.safetensors", "weight_scales.pt"])
def test_float8_with_a_file_of_scales_is_codes(tmp_path, file):
    lay_out(tmp_path / "in", {"m_fp8.pt": {"proj.weight": FLOAT8}, file: {"proj": ONE}})
    assert_only_values_are_refused(tmp_path / "in/m_fp8.pt", tmp_path, file)


def test_a_file_of_scales_is_found_where_nothing_lists(tmp_path, web):
    lay_out(tmp_path / "in", {"m.pt": {"proj.weight": FLOAT8}, "m_map.pt": {"proj": ONE}})
    with pytest.raises(ckptio.PlanError, match=r"m_map\.pt"):
        ckptio.plan(web.url("in/m.pt"), tmp_path / "out", cast="bfloat16")


def test_plain_float8_among_learnt_scales_is_cast(tmp_path):
    matrices = ["attn.qkv.weight", "text_projection", "block.modulation", "block.scale_shift_table"]
    matrices += ["proj.weight", "scale_proj.weight", "upscale.weight"]
    vectors = [
        "attn.norm.key_norm.scale",
        "attn.scale",
        "logit_scale",
        "block.layer_scale",
        "scale_proj.bias",
    ]
    tensors = {name: FLOAT8.clone() for name in matrices} | {name: torch.ones(4) for name in vectors}
    files = {name: {"w": ONE} for name in ("m_scaled.safetensors", "4x_upscale.pth", "other_map.pt")}
    lay_out(tmp_path, {"m.safetensors": tensors, "weight_map.json": {}, "kv_cache_scales.json": {}} | files)
    ckptio.convert(tmp_path / "m.safetensors", tmp_path / "out", cast="float32")
    written = load_shards(tmp_path / "out")
    assert all(torch.equal(written[name], each.float()) for name, each in tensors.items())


@pytest.mark.parametrize(
    ("method", "settings", "scale"),
    [
        ("mxfp8", {}, "weight_scale_inv"),
        ("mxfp8", {"weight_block_size": [1, 32], "activation_scheme": "dynamic"}, "weight_scale"),
        ("modelopt", {"quant_algo": "MXFP8", "group_size": 32}, "weight_scale"),
    ],
)
def test_mxfp8(tmp_path, method, settings, scale):
    stack = {
        "e.w2_weight": torch.stack([FLOAT8] * 2),
        "e.w2_weight_scale": torch.stack([EXPONENTS, EXPONENTS + 1]),
    }
    source = repo(tmp_path, method, settings, stack, {"weight": FLOAT8, scale: EXPONENTS})
    assert torch.equal(values(source), MX_VALUES)
    stacked = ckptio.open(source).dequantize()["e.w2_weight"].to_torch()
    assert torch.equal(stacked, torch.stack([MX_VALUES, MX_VALUES * 2]))


def comfy(folder, place, entry, scale, config=None):
    tensors, metadata = {LAYER + "weight": FLOAT8, LAYER + "weight_scale": scale}, {}
    if place == "tensor":
        tensors[LAYER + "comfy_quant"] = torch.tensor(list(json.dumps(entry).encode()), dtype=torch.uint8)
    else:
        metadata["_quantization_metadata"] = json.dumps(
            {"format_version": "1.0", "layers": {LAYER[:-1]: entry}}
        )
    ckptio.convert(ckptio.Checkpoint(tensors, metadata=metadata, config=config), folder / "in")
    return folder / "in"


@pytest.mark.parametrize("place", ["tensor", "header"])
def test_comfyui_is_read_only_where_it_is_plain(tmp_path, place):
    plain = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    assert torch.equal(values(comfy(tmp_path, place, plain, ONE)), FLOAT8.float() / 2)
    cases = {
        "convrot": (plain | {"convrot": True}, ONE),
        "params": (plain | {"params": {"convrot": True}}, ONE),
        "format = 'mxfp8'": (
            {"format": "mxfp8"},
            EXPONENTS,
            {"quantization_config": {"quant_method": "mxfp8"}},
        ),
        "layers": (["no", "object"], ONE),
    }
    for number, (cause, case) in enumerate(cases.items()):
        folder = tmp_path / str(number)
        assert_only_values_are_refused(comfy(folder, place, *case), folder, cause)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("by_gptqmodel", [False, True])
def test_a_zero_point_of_zero_is_read_as_its_writer_meant(tmp_path, bits, by_gptqmodel):
    codes, zeros = torch.randint(1 << bits, (64, 16)), torch.randint(1 << bits, (2, 16))
    zeros[:, [0, 1, 5, 15]] = 0
    whole_words = packed(zeros, bits) - packed(torch.ones_like(zeros), bits)
    stored = whole_words if by_gptqmodel else packed((zeros - 1) % (1 << bits), bits)
    meta = {"quantizer": ["optimum:2.0.0", "gptqmodel:4.2.5"]} if by_gptqmodel else None
    source = repo(
        tmp_path, "gptq", {"bits": bits, "sym": False, "meta": meta}, layer=gptq(codes, stored, bits)
    )
    assert np.array_equal(values(source), (codes - zeros.repeat_interleave(32, 0)).T)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("named", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("stored", ["gptq", "gptq_v2"])
def test_zero_points_are_checked_against_the_config(tmp_path, symmetric, named, stored):
    weights = torch.randn(2, 32, 256, generator=torch.Generator().manual_seed(0))
    low, high = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    low, high = (-high.maximum(-low), high.maximum(-low)) if symmetric else (low, high)
    step = (high - low) / 15
    zeros = torch.full_like(step, 8) if symmetric else (-low / step).round()
    codes = ((weights / step).round() + zeros).clamp(0, 15)
    layer = gptq(codes.reshape(64, 256), packed(zeros[:, 0] - int(stored == "gptq")))
    source = repo(tmp_path, "gptq", {"sym": symmetric, "checkpoint_format": named}, layer=layer)
    if named == stored:
        assert torch.equal(values(source), (codes - zeros).reshape(64, 256).T)
    else:
        assert_only_values_are_refused(source, tmp_path, f"zero points are stored as in '{stored}'")


def test_symmetric_zero_points_that_fit_neither_version_are_refused(tmp_path):
    source = repo(tmp_path, "gptq", {"sym": True}, layer=gptq(CODES, packed(torch.zeros(2, 16))))
    assert_only_values_are_refused(source, tmp_path, "zero points are 1 and not 8")


@pytest.mark.parametrize("method", ["fp8", "mxfp8", "mxfp4", "mlx"])
def test_a_billion_empty_experts_cost_nothing(tmp_path, method):
    def empty(dtype, *shape):
        return torch.empty(10**9, *shape, dtype=dtype)

    stem = "model.layers.0.mlp.experts.down_proj"
    tensors = {
        "mxfp4": {"_blocks": empty(torch.uint8, 0, 4, 16), "_scales": empty(torch.uint8, 0, 4)},
        "mlx": {".weight": empty(torch.uint32, 0, 4), ".scales": empty(torch.half, 0, 1)},
    }.get(method, {"": empty(torch.float8_e4m3fn, 0, 128), "_scale_inv": empty(torch.float32, 0, 1)})
    config = {"model_type": "qwen3_moe", "hidden_size": 128, "num_hidden_layers": 1, "num_experts": 10**9}
    config["quantization_config"] = {"quant_method": method}
    files = {"model.safetensors": {stem + end: each for end, each in tensors.items()}, "config.json": config}
    source = lay_out(tmp_path / "in", files)
    assert ckptio.convert(source, tmp_path / "copy", strict=False).status == "converted"
    if "fp8" in method:
        with pytest.raises(ckptio.PlanError, match="down_proj_scale_inv"):
            ckptio.plan(source, tmp_path / "out", dequantize=True)
    else:
        assert [each.shape[:2] for each in ckptio.open(source).dequantize().values()] == [(10**9, 0)] * 2
