"""Converted repos, as transformers and diffusers load them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ckptio
from support.models import tiny
from support.values import assert_same, files_in

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning")]

TOKENS = torch.tensor([[5, 17, 42, 8, 23, 1]])
REAL = {"t5-small": "google-t5/t5-small", "distilgpt2": "distilbert/distilgpt2"}


def downloaded(repo):
    from huggingface_hub import snapshot_download

    wanted = ["config.json", "generation_config.json", "model.safetensors"]
    return snapshot_download(repo, allow_patterns=wanted)


def small_llama(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, **settings)
    return transformers.LlamaForCausalLM(config).eval()


def save_bin(model, folder, shards=1):
    """As transformers did before safetensors: every tied name, sharing one storage."""
    model.config.dtype = "float32"
    model.config.save_pretrained(folder)
    state = model.state_dict()
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin")
        return folder
    weight_map = {}
    for number, names in enumerate(np.array_split(list(state), shards), 1):
        file = f"pytorch_model-{number:05}-of-{shards:05}.bin"
        torch.save({str(name): state[name] for name in names}, folder / file)
        weight_map |= dict.fromkeys(map(str, names), file)
    (folder / "pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )
    return folder


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **extra).logits


def load(kind, folder, **options):
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model


@pytest.fixture(scope="module", params=["llama", "tied llama", *REAL])
def saved(request, tmp_path_factory):
    """A model's class, its repos by count of shards, and its logits by cast."""
    if request.param in REAL:
        request.getfixturevalue("hub")
        is_t5 = request.param == "t5-small"
        kind = transformers.T5ForConditionalGeneration if is_t5 else transformers.GPT2LMHeadModel
        model = kind.from_pretrained(downloaded(REAL[request.param]))
    else:
        model = small_llama(tie_word_embeddings=request.param == "tied llama")
    root = tmp_path_factory.mktemp("saved")
    repos = {shards: save_bin(model, root / str(shards), shards) for shards in (1, 3)}
    halved = type(model).from_pretrained(repos[1], dtype=torch.bfloat16)
    yield type(model), repos, {None: logits(model), "bfloat16": logits(halved)}
    shutil.rmtree(root)


@pytest.mark.parametrize(
    ("shards", "cast", "ties"),
    [
        (1, None, "copy"),
        (3, None, "copy"),
        (1, "bfloat16", "copy"),
        (3, "bfloat16", "copy"),
        (1, None, "drop"),
    ],
)
def test_logits_are_identical(saved, shards, cast, ties, tmp_path):
    kind, repos, expected = saved
    size = ckptio.open(repos[1]).nbytes // 5
    ckptio.convert(repos[shards], tmp_path / "out", cast=cast, ties=ties, max_shard_size=size, fsync=False)
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    actual = logits(load(kind, tmp_path / "out"))
    assert actual.dtype == expected[cast].dtype
    assert torch.equal(actual, expected[cast])
    shutil.rmtree(tmp_path / "out")


def test_a_hub_repo_loads_with_its_tokenizer(hub, tmp_path):
    report = ckptio.convert("hf://google-t5/t5-small", tmp_path / "out", cast="float16", fsync=False)
    assert {"config.json", "tokenizer.json"} <= set(report.copied)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    model = load(transformers.T5ForConditionalGeneration, tmp_path / "out")
    assert model.dtype == torch.float16
    prompt = tokens("translate English to German: The house is small.", return_tensors="pt")
    answer = model.float().generate(**prompt, max_new_tokens=10)
    assert tokens.decode(answer[0], skip_special_tokens=True) == "Das Haus ist klein."
    shutil.rmtree(tmp_path / "out")


def test_a_wrapped_training_checkpoint_loads(tmp_path):
    model = small_llama()
    model.config.save_pretrained(tmp_path / "run")
    optimizer = torch.optim.Adam(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    wrapped = {f"module._orig_mod.{name}": value for name, value in model.state_dict().items()}
    torch.save({"model": wrapped, "optimizer": optimizer.state_dict(), "step": 1}, tmp_path / "run/last.pt")
    ckptio.convert(tmp_path / "run", tmp_path / "out", subtree="auto")
    assert torch.equal(logits(load(type(model), tmp_path / "out")), logits(model))


def small_pipeline():
    import diffusers

    torch.manual_seed(0)
    blocks = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        8, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), **blocks
    )
    return diffusers.LDMPipeline(diffusers.VQModel(**blocks), unet, diffusers.DDIMScheduler())


def assert_pipeline_loads(folder, pipeline, variant, dtype):
    loaded = type(pipeline).from_pretrained(folder, variant=variant, use_safetensors=True, dtype=dtype)
    for name in ("unet", "vqvae"):
        expected = {key: value.to(dtype) for key, value in pipeline.components[name].state_dict().items()}
        assert_same(loaded.components[name].state_dict(), expected)
    return loaded


@pytest.mark.parametrize("size", ["5GB", "10kB"])
def test_each_variant_of_a_pipeline_loads(size, tmp_path):
    plain, halved = small_pipeline(), small_pipeline().to(torch.float16)
    plain.save_pretrained(tmp_path / "in", safe_serialization=False)
    halved.save_pretrained(tmp_path / "in", safe_serialization=False, variant="fp16")
    ckptio.convert(tmp_path / "in", tmp_path / "out", max_shard_size=size)
    assert_pipeline_loads(tmp_path / "out", plain, None, torch.float32)
    assert_pipeline_loads(tmp_path / "out", halved, "fp16", torch.float32)


def test_a_lone_variant_of_a_pipeline_loads_under_its_new_type(tmp_path):
    (halved := small_pipeline().to(torch.float16)).save_pretrained(tmp_path / "in", variant="fp16")
    ckptio.convert(tmp_path / "in", tmp_path / "out", cast="bfloat16")
    assert_pipeline_loads(tmp_path / "out", halved, "bf16", torch.bfloat16)


@pytest.mark.parametrize("size", ["5GB", "20kB"])
def test_each_variant_of_a_model_loads(size, tmp_path):
    plain, halved = small_llama(), small_llama().half()
    halved.save_pretrained(tmp_path / "in", variant="fp16", max_shard_size="30kB")
    ckptio.convert(save_bin(plain, tmp_path / "in"), tmp_path / "out", max_shard_size=size)
    assert_same(load(type(plain), tmp_path / "out").state_dict(), plain.state_dict())
    variant = type(plain).from_pretrained(tmp_path / "out", variant="fp16")
    assert_same(variant.state_dict(), halved.float().state_dict())


@pytest.mark.parametrize(("variant", "cast"), [(None, None), ("fp16", None), (None, "bfloat16")])
def test_a_diffusers_pipeline_loads(variant, cast, tmp_path):
    pipeline = small_pipeline()
    pipeline.save_pretrained(tmp_path / "in", safe_serialization=False, variant=variant)
    assert {name.partition(".")[0] for name in ckptio.open(tmp_path / "in")} == {"unet", "vqvae"}

    ckptio.convert(tmp_path / "in", tmp_path / "out", max_shard_size="10kB", cast=cast)
    assert not [name for name in files_in(tmp_path / "out") if ".bin" in name]
    assert list((tmp_path / "out/unet").glob("*.index*.json"))
    loaded = assert_pipeline_loads(tmp_path / "out", pipeline, variant, getattr(torch, cast or "float32"))
    if not cast:
        ours, theirs = (
            each(num_inference_steps=2, generator=torch.manual_seed(1), output_type="np").images
            for each in (loaded, pipeline)
        )
        assert np.array_equal(ours, theirs)


def test_the_mila_recipe_equals_torch_on_gpt2(hub, tmp_path):
    repo = downloaded("openai-community/gpt2")
    source = load_file(f"{repo}/model.safetensors")
    expected = {"lenc.wte": source["wte.weight"], "lenc.wpe": source["wpe.weight"]}
    ours = ["ln_1", "fc_qkv_proj", "fc_out_proj", "ln_2", "mlp.fc_1", "mlp.fc_2"]
    theirs = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    for layer in range(12):
        for new, old in zip(ours, theirs):
            weight = source[f"h.{layer}.{old}.weight"]
            expected[f"tf_layer_{layer}.{new}.weight"] = weight if old.startswith("ln") else weight.t()
            expected[f"tf_layer_{layer}.{new}.bias"] = source[f"h.{layer}.{old}.bias"]
    expected |= {"ln_final.weight": source["ln_f.weight"], "ln_final.bias": source["ln_f.bias"]}
    expected["lm_head.weight"] = source["wte.weight"]

    report = ckptio.convert(repo, tmp_path / "gpt2.bin", recipe="mila", memory="64MiB", fsync=False)
    assert report.warnings == []
    with ckptio.open(tmp_path / "gpt2.bin") as written:
        assert (written.format, list(written)) == ("mila", list(expected))
        assert_same(written, expected)
        assert written.metadata == {
            "architecture": "gpt2",
            "model_name": "gpt2",
            "dtype": "float32",
            "vocab_size": 50257,
            "max_seq_length": 1024,
            "embedding_dim": 768,
            "num_layers": 12,
            "num_heads": 12,
            "hidden_dim": 3072,
            "use_bias": True,
            "activation": "gelu",
            "norm_type": "layernorm",
            "attention_type": "standard",
            "positional_encoding": "learned",
        }
    (tmp_path / "gpt2.bin").unlink()


@pytest.mark.parametrize(("tied", "cast"), [(True, None), (False, "float32"), (False, "float16")])
def test_the_mila_recipe_equals_torch_on_llama(tied, cast, tmp_path):
    model = small_llama(tie_word_embeddings=tied, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    model.save_pretrained(tmp_path / "Llama-3.2-tiny")
    expected = {"temb.wte": model.model.embed_tokens.weight}
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        parts = {
            "rmsn_1": [layer.input_layernorm],
            "fc_qkv_proj": [attention.q_proj, attention.k_proj, attention.v_proj],
            "fc_out_proj": [attention.o_proj],
            "rmsn_2": [layer.post_attention_layernorm],
            "fc_gate_up": [mlp.gate_proj, mlp.up_proj],
            "fc_down": [mlp.down_proj],
        }
        for name, modules in parts.items():
            expected[f"tf_layer_{number}.{name}.weight"] = torch.cat([each.weight for each in modules])
    expected |= {"rmsn_final.weight": model.model.norm.weight, "lm_head.weight": model.lm_head.weight}
    dtype = cast or "bfloat16"

    ckptio.convert(tmp_path / "Llama-3.2-tiny", tmp_path / "llama.bin", recipe="mila", cast=cast)
    written = ckptio.open(tmp_path / "llama.bin")
    assert list(written) == list(expected)
    assert_same(written, {name: value.to(getattr(torch, dtype)) for name, value in expected.items()})
    assert written.metadata == {
        "architecture": "llama",
        "model_name": "Llama-3_2-tiny",
        "dtype": dtype,
        "vocab_size": 128,
        "hidden_size": 32,
        "embedding_dim": 32,
        "num_layers": 2,
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 8,
        "hidden_dim": 48,
        "max_seq_length": 2048,
        "norm_eps": 1e-6,
        "norm_epsilon": 1e-6,
        "rope_theta": 5e5,
        "use_bias": False,
        "activation": "silu",
        "norm_type": "rmsnorm",
        "attention_type": "gqa",
        "positional_encoding": "rope",
        "tie_word_embeddings": tied,
    }


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "t5"}, {}, "GPT-2.*Llama.*'t5'"),
        ({"num_key_value_heads": 4}, {}, "k_proj.*config.json describes"),
        ({"num_hidden_layers": 3}, {}, "needs the tensor 'layers.2"),
        ({"vocab_size": "128"}, {}, "'vocab_size' in config.json"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "quantised with 'gptq'"),
        ({}, {"ties": "drop"}, "--ties drop"),
        (None, {}, "needs the model's config.json"),
    ],
)
def test_the_mila_recipe_refuses(changes, options, message, tmp_path):
    config = save_bin(small_llama(), tmp_path / "in") / "config.json"
    if changes is None:
        config.unlink()
    else:
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.convert(tmp_path / "in", tmp_path / "out.bin", recipe="mila", **options)
    assert not (tmp_path / "out.bin").exists()


def test_the_mila_recipe_says_what_it_cannot_keep(tmp_path):
    with pytest.raises(ckptio.PlanError, match="no biases"):
        ckptio.plan(save_bin(small_llama(attention_bias=True), tmp_path / "a"), tmp_path / "o", recipe="mila")
    scaled = small_llama(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    scaled.score = torch.nn.Linear(2, 2, bias=False)
    rope, unused = ckptio.plan(save_bin(scaled, tmp_path / "b"), tmp_path / "o", recipe="mila").doubts
    assert "rope scaling" in rope and "linear" in rope
    assert "'score.weight'" in unused


@pytest.mark.parametrize(
    ("model_type", "changes", "subjects"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, [("factor", "rope_type")]),
        ("llama", {"partial_rotary_factor": 0.5}, [("partial_rotary_factor",)]),
        ("llama", {"hidden_act": "gelu", "sliding_window": 4}, [("hidden_act",), ("sliding_window",)]),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, [("auto_map",)]),
        ("llama", {"rope_scaling": None, "partial_rotary_factor": 1.0, "is_llama_config": True}, []),
        ("gpt2", {"layer_norm_epsilon": 1e-3}, [("layer_norm_epsilon",)]),
        ("gpt2", {"scale_attn_weights": False}, [("scale_attn_weights",)]),
        ("gpt2", {"resid_pdrop": 0.5, "reorder_and_upcast_attn": True}, []),
    ],
)
def test_a_setting_that_mila_lacks_is_a_doubt(model_type, changes, subjects, tmp_path):
    source = ckptio.open(save_bin(tiny(model_type), tmp_path / "in"))
    plan = ckptio.plan(source.replace(config=source.config | changes), tmp_path / "o", recipe="mila")
    doubts = [note for note in plan.notes if note.level == "doubt"]
    assert [tuple(sorted(note.subjects)) for note in doubts] == subjects
    assert all(note.code == "recipe-leaves-out" for note in doubts)


def test_the_mila_recipe_follows_the_destination_s_name(tmp_path):
    repo = save_bin(small_llama(), tmp_path / "in")
    for dest in ("m.bin", "m.safetensors", "folder"):
        ckptio.convert(repo, tmp_path / dest, recipe="mila")
    mila = ckptio.open(tmp_path / "m.bin")
    assert (tmp_path / "folder/model.bin").read_bytes() == (tmp_path / "m.bin").read_bytes()
    assert_same(load_file(tmp_path / "m.safetensors"), mila)
    assert json.loads(ckptio.open(tmp_path / "m.safetensors").metadata["mila_config"]) == mila.metadata
