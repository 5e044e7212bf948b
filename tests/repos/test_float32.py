"""A cast leaves in float32 what the model's own library does."""

import importlib
import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import ckptio
from ckptio._core.dtypes import as_dtype
from ckptio._repo.float32 import needing_float32, table
from support.models import lay_out, loaded, tiny
from support.values import assert_same, load_shards

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


def declaring(package, pattern, base):
    """The classes of each module whose source declares such tensors."""
    root = Path(package.__file__).parent
    for path in sorted(root.glob(pattern)):
        if re.search(r"_keep_in_fp32_modules(_strict)? = [\[{]\s*[^\]\s]", path.read_text()):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass):
                if issubclass(kind, base) and kind.__module__ == name:
                    yield kind


def test_the_table_has_all_that_transformers_declares():
    missing, seen = [], set()
    for kind in declaring(transformers, "models/*/modeling_*.py", transformers.PreTrainedModel):
        if "PreTrained" not in kind.__name__:
            seen.add(model_type := kind.config_class.model_type)
            row = table()["transformers"].get(model_type, {})
            declared = {"always": kind._keep_in_fp32_modules_strict, "float16": kind._keep_in_fp32_modules}
            missing += [
                (model_type, each)
                for k in declared
                for each in declared[k] or ()
                if each not in row.get(k, ())
            ]
    assert len(seen) > 50 and not missing


def test_the_table_has_all_that_diffusers_declares():
    kinds = [
        k for k in declaring(diffusers, "models/**/*.py", diffusers.ModelMixin) if k._keep_in_fp32_modules
    ]
    public = {
        kind.__name__: kind._keep_in_fp32_modules
        for kind in kinds
        if hasattr(diffusers.models, kind.__name__)
    }
    assert public and public == {name: table()["diffusers"].get(name) for name in public}


@pytest.mark.parametrize(
    "model_type", ["bailing_hybrid", "deepseek_v4", "flint", "hy_v3", "hy_v4", "kolibri1"]
)
def test_tensors_that_are_renamed_as_they_load_are_covered(model_type):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type))
    for dtype in ("bfloat16", "float16"):
        plan = re.compile("|".join(model._get_dtype_plan(getattr(torch, dtype))))
        kept = {name: value for name, value in model.state_dict().items() if plan.search(name)}
        stored = set(revert_weight_conversion(model, kept))
        assert stored - kept.keys()
        assert needing_float32(stored, as_dtype(dtype), model.config.to_dict()) == stored


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_what_is_kept_is_named(tmp_path, dtype):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "num_dense_layers": 1}
    model = tiny("afmoe", **experts, head_dim=16)
    for value in model.state_dict().values():
        value.normal_()
    model.save_pretrained(tmp_path / "in")
    report = ckptio.convert(tmp_path / "in", tmp_path / "out", cast=dtype, strict=True)
    assert re.search("keeps .* in float32: 'model.layers", report.warnings[0])
    expected = loaded(tmp_path / "in", dtype=getattr(torch, dtype))
    assert_same(loaded(tmp_path / "out").state_dict(), expected.state_dict())


def test_a_pipeline_follows_each_components_config(tmp_path):
    weights = {"blocks.0.norm1.weight": torch.rand(4), "blocks.0.norm10.weight": torch.rand(4)}
    classes = {"transformer": "WanTransformer3DModel", "vae": "AutoencoderKL"}
    files = {"model_index.json": {name: ["diffusers", kind] for name, kind in classes.items()}}
    for name, kind in classes.items():
        files |= {
            f"{name}/config.json": {"_class_name": kind},
            f"{name}/diffusion_pytorch_model.bin": weights,
        }
    ckptio.convert(lay_out(tmp_path / "in", files), tmp_path / "out", cast="bfloat16")
    kept = [name for name, tensor in ckptio.open(tmp_path / "out").items() if tensor.dtype == "float32"]
    assert kept == ["transformer.blocks.0.norm1.weight"]


@pytest.mark.parametrize("cast", ["bfloat16", "float16"])
def test_rounding_what_a_16_bit_model_has_in_float32_is_a_doubt(tmp_path, cast):
    weights = {"w": torch.rand(8, 8).bfloat16(), "decay": torch.rand(8), "alpha": torch.tensor(4.0)}
    repo = lay_out(tmp_path / "in", {"model.safetensors": weights, "config.json": {"model_type": "new"}})
    (doubt,) = ckptio.plan(repo, tmp_path / "out", cast=cast).doubts
    assert "rounds 'decay'," in doubt and "--keep" in doubt
    ckptio.convert(repo, tmp_path / "out", cast=cast, keep="decay", strict=True)
    assert torch.equal(load_shards(tmp_path / "out")["decay"], weights["decay"])
