"""Codes are never passed off as values. The inputs come from transformers and compressed-tensors."""

import json

import numpy as np
import pytest
import torch

import ckptio
from support.models import lay_out, loaded, tiny
from support.values import assert_same, files_in, load_shards

pytestmark = pytest.mark.filterwarnings("ignore")

torch.manual_seed(0)
CODES, SCALES = (torch.randn(300, 200) * 100).to(torch.float8_e4m3fn), torch.rand(3, 2) / 1000
VALUES = CODES.float() * SCALES.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :200]
TENSORS = {"l.weight": CODES, "l.weight_scale_inv": SCALES, "norm.weight": torch.ones(3).bfloat16()}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def fp8(tmp_path):
    config = {"dtype": "bfloat16", "quantization_config": FP8}
    return lay_out(tmp_path / "in", {"model.safetensors": TENSORS, "config.json": config})


@pytest.mark.heavy
@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W8A16", "W4A16", "W4A16_ASYM", "W8A8"])
def test_what_compressed_tensors_writes_equals_what_transformers_loads(tmp_path, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import CompressedTensorsConfig

    model, scheme = tiny(width=128, dtype=torch.bfloat16), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.data.reshape(*module.weight_scale.shape, -1)
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            module.weight_scale.data.copy_(scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "in")
    compressor.update_config(tmp_path / "in")
    ckptio.convert(tmp_path / "in", tmp_path / "out", dequantize=True, strict=True)
    expected = loaded(
        tmp_path / "in", quantization_config=CompressedTensorsConfig(dequantize=True)
    ).state_dict()
    actual = loaded(tmp_path / "out").state_dict()
    assert_same(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize("cast", [None, "float16", "float32"])
def test_it_is_rounded_once(fp8, tmp_path, cast):
    ckptio.convert(fp8, tmp_path / "out", dequantize=True, cast=cast, strict=True)
    dtype = getattr(torch, cast or "bfloat16")
    assert_same(
        load_shards(tmp_path / "out"), {"l.weight": VALUES.to(dtype), "norm.weight": torch.ones(3).to(dtype)}
    )
    assert set(ckptio.open(tmp_path / "out").config.values()) == {cast or "bfloat16"}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_code_has_torchs_value(dtype):
    codes = torch.arange(256).to(torch.uint8).view(dtype).reshape(16, 16)
    actual = (
        ckptio.Checkpoint({"weight": codes, "weight_scale": torch.tensor(1.0)})
        .dequantize()["weight"]
        .to_torch()
    )
    numbers = ~codes.float().isnan()
    assert torch.equal(actual.isnan(), ~numbers)
    assert_same({"w": actual[numbers]}, {"w": codes.float()[numbers]})


def test_a_dense_repo_passes_through(tmp_path):
    weights = {"w": torch.ones(2), "mask": torch.ones(2, 2, dtype=torch.uint8), "q_scale": torch.ones(1)}
    source = lay_out(tmp_path / "in", {"model.safetensors": weights, "config.json": '{ "a":1}'})
    ckptio.convert(source, tmp_path / "plain")
    assert ckptio.convert(source, tmp_path / "plain", dequantize=True).status == "skipped"


def test_a_weight_knows_its_scales(fp8):
    model = ckptio.open(fp8)
    assert model.quantization == "fp8" and model["l.weight"].dtype == "bfloat16"
    alone = model.select("l.weight").rename({"l.weight": "w.weight"})
    assert_same(alone.dequantize(), {"w.weight": VALUES})
    assert torch.equal(alone["w.weight"].T[130:, 5].dequantize().to_torch(), VALUES.T[130:, 5])
    (row,) = alone.stats().to_pylist()
    assert row["max"] == VALUES.bfloat16().max() and row["dtype"] == "bfloat16"
    assert row["hash"] == ckptio.Checkpoint({"w": CODES}).stats()["hash"][0].as_py()
    assert alone["w.weight"].stats() == row
    assert ckptio.diff({"w.weight": VALUES.bfloat16()}, alone)["status"][0].as_py() == "equal"
    assert ckptio.plot.histogram(alone["w.weight"]).get_xlim()[1] < 1


def test_the_command_line_shows_values(fp8, cli):
    shown = json.loads(cli("show", fp8, "l.weight[200,:3]", "--json").stdout)
    assert shown["values"] == VALUES[200, :3].bfloat16().tolist()
    listed = json.loads(cli("ls", fp8, "--dequantize", "--json").stdout)["tensors"]
    assert {row["name"]: row["dtype"] for row in listed} == {
        "l.weight": "bfloat16",
        "norm.weight": "bfloat16",
    }


def test_a_slice_reads_only_its_blocks(tmp_path, web):
    codes = torch.zeros(4096, 1024).to(torch.float8_e4m3fn)
    tensors = {"l.weight": codes, "l.weight_scale_inv": torch.ones(32, 8)}
    lay_out(tmp_path / "in", {"model.safetensors": tensors, "config.json": {"quantization_config": FP8}})
    model = ckptio.open(web.url("in")).dequantize()
    before = model.traffic.bytes
    model["l.weight"][3000:3002].to_numpy()
    assert model.traffic.bytes - before <= 2 * 1024 + 8 * 4


BYTES = torch.ones(4, 4, dtype=torch.uint8)
SAYING_SO = {
    "nested": {"config.json": {"text_config": {"quantization_config": {"quant_method": "new"}}}},
    "compression_config": {"config.json": {"compression_config": {"config_groups": {}}}},
    "mlx": {"config.json": {"quantization": {"bits": 4, "group_size": 64}}},
    "a file of its own": {"hf_quant_config.json": {"quantization": {"quant_algo": "INT4_AWQ"}}},
    "gptq's file": {"quantize_config.json": {"bits": 4}},
}
COMPANIONS = [
    {"l.weight": BYTES.view(torch.float8_e4m3fn), "l.scale_weight": torch.ones(3)},
    {"l.weight": BYTES, "l.weight.absmax": torch.ones(1)},
    {"l.qweight": BYTES.int(), "l.scales": torch.ones(1, 4)},
    {"l.W_q": BYTES, "l.scale": torch.ones(4), "l.zero": torch.ones(4)},
    {"l.weight._data": BYTES.char(), "l.weight._scale": torch.ones(4)},
]


@pytest.mark.parametrize(
    "files",
    [{"m.safetensors": {"l.weight": BYTES}} | each for each in SAYING_SO.values()]
    + [{"m.safetensors": each} for each in COMPANIONS],
)
def test_what_cannot_be_read_reshards_and_is_not_cast(tmp_path, files):
    source = lay_out(tmp_path / "in", files) / "m.safetensors"
    with pytest.raises(ckptio.PlanError, match=r"quantised.*--dequantize"):
        ckptio.plan(source, tmp_path / "out", cast="bfloat16")
    with pytest.raises(ckptio.PlanError, match=r"cannot dequantize tensor 'l\."):
        ckptio.plan(source, tmp_path / "out", dequantize=True)
    assert "codes, not values" in "".join(filter(None, ckptio.open(source).stats()["note"].to_pylist()))
    has_scales = len(ckptio.open(source).stored) > 1
    allowed = () if has_scales else "codes-without-scales"
    assert ckptio.convert(source, tmp_path / "out", allow=allowed).status == "converted"


def test_a_weight_without_its_scales_is_a_doubt(fp8, tmp_path):
    assert "'l.weight' would be" in ckptio.plan(fp8, tmp_path / "out", exclude="*scale*").doubts[0]
    assert not ckptio.plan(fp8, tmp_path / "out", rename=[("^l", "k")]).doubts


def test_a_pipelines_component_is_dequantised(fp8, tmp_path):
    root = lay_out(tmp_path, {"model_index.json": {"in": ["diffusers", "T"]}})
    ckptio.convert(root, root / "out", dequantize=True, strict=True)
    assert json.loads(files_in(root / "out")["in/config.json"]) == {"dtype": "bfloat16"}
    assert torch.equal(load_shards(root / "out/in")["l.weight"], VALUES.bfloat16())


def test_fused_experts_and_deepseeks_packed_ones():
    stack, pairs = torch.stack([CODES, CODES]), torch.tensor([[0x21] * 32], dtype=torch.int8)
    tensors = {"e.up_proj": stack, "e.up_proj_scale_inv": torch.stack([SCALES, SCALES * 2])}
    tensors |= {"f.weight": pairs, "f.scale": torch.tensor([[127, 128]], dtype=torch.uint8)}
    dense = ckptio.Checkpoint(
        tensors, config={"quantization_config": FP8, "expert_dtype": "fp4"}
    ).dequantize()
    assert torch.equal(dense["e.up_proj"].to_torch(), torch.stack([VALUES, VALUES * 2]))
    assert np.array_equal(dense["f.weight"], [[0.5, 1] * 16 + [1, 2] * 16]) and dense.config == {}


def test_a_damaged_config_is_named(fp8, tmp_path):
    lay_out(fp8, {"config.json": '{"quantization_config": {},}'})
    assert ckptio.convert(fp8, tmp_path / "copy").copied == ["config.json"]
    with pytest.raises(ckptio.FormatError, match=r"config\.json.*not valid JSON"):
        ckptio.plan(fp8, tmp_path / "out", dequantize=True)
