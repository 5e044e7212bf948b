"""Every scheme of `--quantize` on many families of models, for transformers and by vLLM's rules."""

import re
from functools import cache

import pytest
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import ckptio
from support.families import FAMILIES, save_family
from support.models import loaded, outputs
from support.vllm_rules import assert_vllm_agrees

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

ERRORS = {"fp8": 0.1, "fp8-block": 0.08, "int8": 0.03, "int4": 0.3}
each_scheme = pytest.mark.parametrize("scheme", ERRORS)
ONLY_STACKED = {"gpt-oss": ERRORS, "granite-moe": ERRORS, "llama4": ["fp8-block"]}
KEPT = [
    ("llama", "*.0.self_attn.k_proj.*"),
    ("qwen3-base", "*.1.mlp.up_proj.*"),
    ("bert", "*.0.attention.self.key.*"),
    ("bert-masked", "*.0.attention.self.key.*"),
    ("qwen3.5", "*.in_proj_z.*"),
    ("llava", "*language_model*.1.mlp.down_proj.*"),
    ("qwen3-moe", "*.experts.*"),
    ("qwen3-moe", "*.0.mlp.experts.1.up_proj.*"),
    ("qwen3-moe-stacked", "*.0.mlp.experts.down_proj"),
    ("mixtral", "*.0.block_sparse_moe.experts.*"),
    ("deepseek-v3-stacked", "*.1.mlp.experts.*"),
    ("llama4", "*.0.feed_forward.experts.*"),
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    @cache
    def source(name):
        model = save_family(name, folder := tmp_path_factory.mktemp("source"))
        return folder, type(model), outputs(model)

    return source


@pytest.fixture
def quantized(sources, tmp_path, tmp_path_factory, monkeypatch):
    """Quantise with no doubt allowed, check the output for both loaders, and give its report too."""

    def convert(name, scheme, **options):
        source, kind, expected = sources(name)
        report = ckptio.convert(source, tmp_path, quantize=scheme, fsync=False, progress=False, **options)
        assert_vllm_agrees(output := ckptio.open(tmp_path).stored)
        actual = outputs(loaded(tmp_path, kind))
        assert 0 < (actual - expected).norm() / expected.norm() < ERRORS[scheme]
        if scheme == "fp8-block":  # Only where it finds a GPU does transformers follow the config's list.
            monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
            loaded(tmp_path, kind)
        assert ckptio.verify(tmp_path).ok and "extra-tensors" not in report.codes
        ckptio.convert(tmp_path, dense := tmp_path_factory.mktemp("dense"), dequantize=True, fsync=False)
        assert (outputs(loaded(dense, kind)) - expected).norm() / expected.norm() < ERRORS[scheme]
        return output, report

    return convert


def with_codes(output):
    return {name.rpartition(".")[0] for name in output if "weight_scale" in name}


@each_scheme
@pytest.mark.parametrize("name", FAMILIES)
def test_both_loaders_take_it(quantized, name, scheme):
    output, report = quantized(name, scheme)
    layers, is_dense = with_codes(output), scheme in ONLY_STACKED.get(name, ())
    assert not [layer for layer in layers if re.search(r"vision|head|embed|router|gate$", layer)]
    assert ("experts-not-quantized" in report.codes) == is_dense
    if not is_dense:
        assert {name.rpartition(".")[0] for name in output if ".experts." in name} <= layers
        assert report.quantized_share > (0.1 if scheme == "fp8-block" else 0.4)


@each_scheme
@pytest.mark.parametrize(("name", "glob"), KEPT)
def test_both_loaders_take_what_is_kept(quantized, name, glob, scheme):
    output, report = quantized(name, scheme, keep=glob)
    assert "--keep" in report.warnings[0]
    if ".experts." in glob and glob != "*.experts.*":
        is_packed = scheme.startswith("int") and name.startswith(("mixtral", "deepseek"))
        spares_all = is_packed or scheme in ONLY_STACKED.get(name, ())
        assert any(".experts." in layer for layer in with_codes(output)) != spares_all
        assert ("experts-not-quantized" in report.codes) == spares_all


@pytest.mark.parametrize("size", [32, 64, 128])
def test_each_group_size_loads(quantized, size):
    output, _ = quantized("qwen3-moe", "int4", group_size=size)
    assert output["model.layers.0.mlp.experts.1.up_proj.weight_scale"].shape == (128, 128 // size)
