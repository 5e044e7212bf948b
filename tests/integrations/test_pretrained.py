"""`ckptio.from_pretrained`, against transformers' own load of the same folder."""

import gc
import json
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from tokenizers import Tokenizer, models, pre_tokenizers

import ckptio
from ckptio._integrations import lazy_state
from support.adapters import trained
from support.models import TOKENS, loaded, logits, saved, tiny

pytestmark = pytest.mark.heavy

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
EYES = SMALL | {"image_size": 8, "patch_size": 4}
PIXELS = torch.linspace(-1, 1, 3 * 8 * 8).reshape(1, 3, 8, 8)


def _t5():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


def _llava():
    text = SMALL | {"model_type": "llama", "vocab_size": 64}
    config = transformers.LlavaConfig(vision_config=EYES, text_config=text, image_token_index=63)
    return transformers.LlavaForConditionalGeneration(config)


FAMILIES = {
    "dense": tiny,
    "tied": lambda: tiny(tie_word_embeddings=True),
    "experts": lambda: tiny("qwen3_moe", **EXPERTS),
    "renamed-experts": lambda: tiny("mixtral", num_local_experts=4),
    "encoder-decoder": _t5,
    "vision": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**EYES)),
    "vision-and-text": _llava,
}


def answer(model):
    if "ViT" in type(model).__name__:
        return model(PIXELS).logits
    if "Llava" in type(model).__name__:
        return model(torch.tensor([[63] * 4 + [5, 7]]), pixel_values=PIXELS).logits
    return logits(model)


def assert_same_model(ours, theirs):
    assert (type(ours), ours.dtype, ours.training) == (type(theirs), theirs.dtype, False)
    assert torch.equal(answer(ours), answer(theirs))
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    if ours.can_generate():
        assert ours.generation_config == theirs.generation_config


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def repo(tmp_path):
    return saved(tiny(), tmp_path / "repo")


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(lazy_state, "_GROUP_BYTES", 10_000)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_those_of_a_local_load(bucket, tmp_path, small_groups, family, dtype):
    model = FAMILIES[family]()
    if model.can_generate():
        model.generation_config.update(do_sample=True, temperature=0.25)
    url = bucket.upload(saved(model, tmp_path / "m", max_shard_size="40kB"), "m")
    ours = ckptio.from_pretrained(url, dtype=dtype, storage_options=bucket.s3.options)
    assert_same_model(ours, loaded(tmp_path / "m", type(model), dtype=dtype))
    assert ours.name_or_path == url


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block", "int8", "int4"])
def test_a_quantised_repo_loads_as_it_does_locally(bucket, tmp_path, scheme):
    ckptio.convert(
        saved(tiny(width=128, dtype=torch.bfloat16), tmp_path / "m"), tmp_path / "q", quantize=scheme
    )
    ours = ckptio.from_pretrained(bucket.upload(tmp_path / "q", "q"), storage_options=bucket.s3.options)
    assert_same_model(ours, loaded(tmp_path / "q"))


def test_codes_of_a_scheme_that_transformers_lacks_are_never_taken_for_weights(tmp_path):
    ckptio.convert(saved(tiny(width=128), tmp_path / "m"), tmp_path / "q", quantize="fp8-block")
    ckptio.convert(tmp_path / "q", tmp_path / "dense", dequantize=True)
    edit_config(tmp_path / "q", quantization_config=None)
    assert_same_model(ckptio.from_pretrained(tmp_path / "q"), loaded(tmp_path / "dense"))
    edit_config(tmp_path / "q", quantization_config={"quant_method": "unheard-of"})
    with pytest.raises(ckptio.PlanError, match="unheard-of"):
        ckptio.from_pretrained(tmp_path / "q")


@pytest.mark.parametrize("format", ["torch", "npz", "parquet"])
def test_any_format_loads(repo, tmp_path, web, format):
    ckptio.convert(repo, tmp_path / "out", to=format)
    assert_same_model(ckptio.from_pretrained(tmp_path / "out"), loaded(repo))


def test_any_store_loads(repo, web, bucket):
    assert_same_model(ckptio.from_pretrained(web.url("repo")), loaded(repo))
    path = bucket.upload(repo, "m").removeprefix("s3://")
    assert_same_model(ckptio.from_pretrained(path, filesystem=bucket.s3.arrow), loaded(repo))


def test_an_edited_checkpoint_loads_as_its_conversion_does(repo, tmp_path, bucket):
    trained(loaded(repo), tmp_path / "lora")
    base = ckptio.open(bucket.upload(repo, "m"), storage_options=bucket.s3.options)
    merged = base.merge_adapter(tmp_path / "lora")
    expected = PeftModel.from_pretrained(loaded(repo), tmp_path / "lora").merge_and_unload()
    torch.testing.assert_close(logits(ckptio.from_pretrained(merged)), logits(expected))
    ckptio.convert(merged.cast("bfloat16"), tmp_path / "out")
    assert_same_model(ckptio.from_pretrained(merged.cast("bfloat16")), loaded(tmp_path / "out"))
    with pytest.raises(ckptio.PlanError, match="merge_adapter"):
        ckptio.from_pretrained(tmp_path / "lora")


@pytest.mark.parametrize("is_sequential", [False, True])
def test_each_byte_is_read_once(tmp_path, web, small_groups, monkeypatch, is_sequential):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", str(int(is_sequential)))
    monkeypatch.setattr(lazy_state, "_GROUP_BYTES", 1 << 20)
    model = tiny("qwen3_moe", width=256, vocab_size=4096, tie_word_embeddings=True, **EXPERTS)
    torch.save(model.state_dict(), saved(model, tmp_path / "m") / "pytorch_model.bin")
    (tmp_path / "m/model.safetensors").unlink()
    ckpt = ckptio.open(web.url("m"))
    before = ckpt.traffic.bytes
    assert_same_model(ckptio.from_pretrained(ckpt), loaded(tmp_path / "m"))
    assert ckpt.traffic.bytes - before < 1.05 * sum(each.nbytes for each in model.parameters())


def test_a_class_and_options_reach_transformers(repo):
    options = {
        "dtype": torch.float16,
        "attn_implementation": "eager",
        "use_cache": False,
        "device_map": "cpu",
    }
    for kind in transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM:
        ours, info = ckptio.from_pretrained(repo, kind, output_loading_info=True, **options)
        assert_same_model(ours, loaded(repo, **options))
        assert (ours.config._attn_implementation, ours.config.use_cache) == ("eager", False)
        assert not any(info.values())
    assert type(ckptio.from_pretrained(repo, transformers.AutoModel)) is transformers.LlamaModel
    assert ckptio.from_pretrained(repo, transformers.AutoConfig).hidden_size == 32


def test_old_generation_settings_are_taken_from_the_config(repo):
    (repo / "generation_config.json").unlink()
    edit_config(repo, num_beams=3)
    assert ckptio.from_pretrained(repo).generation_config.num_beams == 3


def test_the_model_trains_and_saves(repo, tmp_path):
    model = ckptio.from_pretrained(repo)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_same_model(model, loaded(saved(model, tmp_path / "again")))


def test_a_tokenizer_loads_and_its_files_go_with_it(repo, tmp_path, bucket, monkeypatch):
    words = Tokenizer(models.WordLevel({"?": 0, "hello": 1, "bucket": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="hello").save_pretrained(repo)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    url = bucket.upload(repo, "m")
    tokenizer = ckptio.from_pretrained(url, transformers.AutoTokenizer, storage_options=bucket.s3.options)
    assert (tokenizer("hello bucket").input_ids, tokenizer.chat_template) == ([1, 2], "hello")
    assert not list(scratch.rglob("*.safetensors"))
    del tokenizer
    ckptio.from_pretrained(repo)
    gc.collect()
    assert not list(scratch.iterdir())


def test_a_missing_weight_is_an_error_and_never_a_random_layer(repo):
    ckpt, name = ckptio.open(repo), "model.layers.1.mlp.up_proj.weight"
    for broken, cause in [
        (ckpt.select(exclude=name), f"lacks '{name}'"),
        (ckpt.rename(lambda name: f"module.{name}"), "no place for 'module.lm_head.weight'"),
        (ckpt.replace({**ckpt, name: ckpt[name][:8]}), r"is \[8, 32\] in the checkpoint and \[64, 32\]"),
    ]:
        with pytest.raises(ckptio.PlanError, match=cause):
            ckptio.from_pretrained(broken)
    classifier = transformers.AutoModelForSequenceClassification
    with pytest.raises(ckptio.PlanError, match=r"lacks 'score.weight'.*strict=False"):
        ckptio.from_pretrained(repo, classifier)
    assert ckptio.from_pretrained(repo, classifier, num_labels=5, strict=False).score.out_features == 5


@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("lost", ["*1.mlp.experts.3.*", "*1.mlp.experts.1.up_proj*"])
def test_so_is_a_missing_expert(tmp_path, lost, is_quantised):
    model = tiny("qwen3_moe", width=128, **EXPERTS | {"moe_intermediate_size": 128})
    ckpt = ckptio.open(saved(model, tmp_path))
    with pytest.raises(ckptio.PlanError, match="experts"):
        ckptio.from_pretrained((ckpt.quantize("fp8-block") if is_quantised else ckpt).select(exclude=lost))


def test_a_failed_read_and_a_doubt_are_ckptios_errors(repo):
    ckpt = ckptio.open(repo)
    with pytest.raises(ckptio.DoubtError, match="overflowed"):
        ckptio.from_pretrained((ckpt * 1e9).cast("float16"))
    (repo / "model.safetensors").write_bytes(b"gone")
    with pytest.raises(ckptio.SourceChangedError):
        ckptio.from_pretrained(ckpt)


_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_code_from_the_repo_runs_only_when_it_is_trusted(repo, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("it asked"))
    expected, mark = logits(loaded(repo)), tmp_path / "ran"
    (repo / "own.py").write_text(_CODE.format(mark=str(mark)))
    edit_config(repo, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    assert type(ckptio.from_pretrained(repo)) is transformers.LlamaForCausalLM
    edit_config(repo, model_type="own", architectures=["OwnModel"])
    for kind in None, transformers.AutoModelForCausalLM, transformers.AutoConfig:
        with pytest.raises(ckptio.UnsupportedError, match="trust_remote_code=True"):
            ckptio.from_pretrained(repo, kind)
    assert not mark.exists()
    model = ckptio.from_pretrained(repo, trust_remote_code=True)
    assert (type(model).__name__, mark.exists(), torch.equal(logits(model), expected)) == (
        "OwnModel",
        True,
        True,
    )


def test_what_cannot_work_is_refused_with_its_cause(repo):
    ckpt = ckptio.open(repo)
    for source, options, cause in [
        (ckptio.Checkpoint(dict(ckpt)), {}, "has no config.json"),
        (ckpt.replace(config={"model_type": "llama"}), {}, "names no architecture"),
        (ckpt.replace(config=ckpt.config | {"architectures": ["pipeline"]}), {}, "has no model 'pipeline'"),
        (repo, {"revision": "v2"}, "name it in the URL"),
        (ckpt, {"storage_options": {"anon": True}}, "open already"),
    ]:
        with pytest.raises(ckptio.Error, match=cause):
            ckptio.from_pretrained(source, **options)
    with pytest.raises(TypeError, match="takes a class"):
        ckptio.from_pretrained(repo, "bfloat16")
    with open(Path(repo, "model.safetensors"), "rb") as file:
        config = transformers.AutoConfig.from_pretrained(repo)
        assert torch.equal(logits(ckptio.from_pretrained(file, config=config)), logits(loaded(repo)))
