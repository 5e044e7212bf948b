"""`--recipe transformers`, for Meta's and Mistral's originals."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckptio
from seeds.meta import LLAMA_3, save_ranks, shares, whole_model
from support.models import lay_out, loaded

LLAMA = LLAMA_3 | {"dim": 16, "n_heads": 4, "ffn_dim_multiplier": None}
MISTRAL = {"dim": 8, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 6, "hidden_dim": 20}
MISTRAL |= {"norm_eps": 1e-5, "vocab_size": 12, "rope_theta": 50.0, "moe": None}
WHOLE = whole_model(16, head_dim=4, inner=48)
LENT = {"max_position_embeddings": 64, "eos_token_id": [2, 3]}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALING |= {"original_max_position_embeddings": 16}
TOKENS = torch.tensor([5, 1, 11, 8, 3, 3, 7])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def run(params=LLAMA, lent=LENT, states=None, **options):
        save_ranks(tmp_path / "in", states or shares(WHOLE, 2), params)
        lender = lent and lay_out(tmp_path / "lender", {"config.json": lent, "tokenizer.json": {}})
        ckptio.convert(tmp_path / "in", out, recipe="transformers", files_from=lender, **options)
        return json.loads((out / "config.json").read_text())

    return run


def original_logits(weights, params):
    """As the makers compute them: neighbouring values of a head are one complex number."""

    def normed(x, name):
        return (
            x
            * torch.rsqrt(x.square().mean(-1, keepdim=True) + params["norm_eps"])
            * weights[f"{name}.weight"]
        )

    def through(x, name):
        return x @ weights[f"{name}.weight"].T

    heads, count = params["n_heads"], len(TOKENS)
    size = params.get("head_dim", params["dim"] // heads)
    angles = torch.outer(
        torch.arange(count), params.get("rope_theta", 1e4) ** -(torch.arange(0, size, 2) / size)
    )
    turns, x = torch.polar(torch.ones_like(angles), angles)[:, None], weights["tok_embeddings.weight"][TOKENS]
    for layer in ("layers.0", "layers.1"):
        h = normed(x, f"{layer}.attention_norm")
        q, k, v = (through(h, f"{layer}.attention.w{each}").view(count, -1, size) for each in "qkv")
        q, k = (torch.view_as_complex(each.view(count, -1, size // 2, 2)) * turns for each in (q, k))
        q, k = (torch.view_as_real(each).flatten(2) for each in (q, k))
        q, k, v = (each.repeat_interleave(heads // each.shape[1], 1).transpose(0, 1) for each in (q, k, v))
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + through(mixed.transpose(0, 1).flatten(1), f"{layer}.attention.wo")
        h = normed(x, f"{layer}.ffn_norm")
        gate, up = (through(h, f"{layer}.feed_forward.{each}") for each in ("w1", "w3"))
        x = x + through(torch.nn.functional.silu(gate) * up, f"{layer}.feed_forward.w2")
    return through(normed(x, "norm"), "output")


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["llama 2", "llama 3", "mistral"])
def test_transformers_gives_the_originals_logits(convert, tmp_path, out, kind):
    if kind == "mistral":
        whole, params = whole_model(8, head_dim=6, inner=20), MISTRAL
        repo = {
            "consolidated.safetensors": whole,
            "params.json": params,
            "config.json": LENT | {"model_type": kind},
        }
        ckptio.convert(lay_out(tmp_path / "in", repo), out, recipe="transformers")
    elif kind == "llama 2":
        whole, params = WHOLE, {key: LLAMA[key] for key in LLAMA if key != "rope_theta"} | {"vocab_size": -1}
        convert(params, states=shares(whole | {"rope.freqs": torch.ones(2)}, 2, embedding_axis=1))
    else:
        whole, params = WHOLE, LLAMA
        convert(params, LENT | {"rope_parameters": {"rope_type": "default"}})
    model = loaded(out)
    assert model.config.model_type == kind.split()[0] and not getattr(model.config, "sliding_window", None)
    torch.testing.assert_close(
        model(TOKENS[None]).logits[0], original_logits(whole, params), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("name", ["meta-ranks-a", "mistral-original-a"])
def test_the_shared_samples_convert_over_http(frameworks, web, tmp_path, out, name):
    (tmp_path / "sample").symlink_to(sample := frameworks / name)
    ckptio.convert(
        web.url("sample/repo"), out, recipe="transformers", files_from=web.url("sample/transformers")
    )
    io = np.load(sample / "io.npz")
    logits = loaded(out, dtype=torch.float32)(torch.tensor(io["input_ids"])).logits
    np.testing.assert_allclose(logits.detach(), io["out_logits"], atol=1e-5)


def test_the_output_is_a_repo_of_transformers_and_nothing_else(convert, tmp_path, out):
    lay_out(tmp_path / "in", {"checklist.chk": "md5", "tokenizer.model": "tiktoken", "LICENSE": "text"})
    lent = LENT | {"rope_scaling": SCALING, "torch_dtype": "float16"}
    config = convert(LLAMA | {"use_scaled_rope": True}, lent)
    files = sorted(file.name for file in out.glob("[!.]*"))
    assert files == ["LICENSE", "config.json", "model.safetensors", "tokenizer.json"]
    assert config == lent | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "bos_token_id": None,
        "hidden_size": 16,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "vocab_size": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "dtype": "float32",
        "torch_dtype": "float32",
    }


@pytest.mark.parametrize(
    ("params", "lent", "message"),
    [
        ({}, None, "lacks 'max_position_embeddings', 'eos_token_id'.*--files-from"),
        ({"use_scaled_rope": True}, None, r"'rope_scaling\.factor'"),
        ({}, {"eos_token_id": None}, r"nor config\.json has 'eos_token_id'"),
        ({}, {"num_attention_heads": 2}, "2 for 'num_attention_heads'.* it is 4"),
        ({}, {"rms_norm_eps": 1e-6}, "'rms_norm_eps'"),
        ({}, {"rope_parameters": {"rope_theta": 1e4}}, "'rope_theta'"),
        ({"rope_theta": None}, {"rope_theta": 5e5}, "'rope_theta'.* it is 10000"),
        ({"vocab_size": -1}, {"vocab_size": 13}, "'vocab_size'"),
        ({"use_scaled_rope": True}, {"rope_scaling": SCALING | {"rope_type": "yarn"}}, "'rope_type'"),
        ({}, {"rope_scaling": SCALING}, "\"llama3\" for 'rope_type'"),
        ({"use_scaled_rope": True, "rope_scaling_factor": 32}, {"rope_scaling": SCALING}, "'factor'"),
        ({"use_scaled_rope": True}, {"rope_scaling": {"rope_type": "llama3"}}, r"'rope_scaling\.factor'"),
        ({}, {"hidden_act": "gelu"}, "'hidden_act'"),
        ({}, {"model_type": "qwen2"}, "model_type 'qwen2'"),
        ({"moe": {"num_experts": 8}}, {}, "sets 'moe'"),
    ],
)
def test_nothing_is_guessed_and_a_disagreement_is_named(convert, out, params, lent, message):
    with pytest.raises(ckptio.PlanError, match=message):
        convert(LLAMA | params, None if lent is None else LENT | lent, strict=False)
    assert not out.exists()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"vision.gate": torch.ones(2)}, r"has no 'vision\.gate'"),
        ({"output.weight": torch.ones(12, 16, dtype=torch.int8)}, "is int8.*--dequantize"),
        ({"norm.weight": None}, r"asks for 'model\.norm\.weight'"),
        ({"output.weight": torch.ones(11, 16)}, r"asks for \[12, 16\]"),
    ],
)
def test_tensors_that_do_not_fit_stop_it(convert, tensors, message):
    with pytest.raises(ckptio.PlanError, match=message):
        convert(states=[{name: each for name, each in (WHOLE | tensors).items() if each is not None}])


@pytest.mark.parametrize("head", ["absent", "shared", "its own"])
def test_a_head_is_tied_only_if_it_surely_is_the_embedding(convert, out, head):
    state = {name: each for name, each in WHOLE.items() if head == "its own" or name != "output.weight"}
    state |= {"output.weight": WHOLE["tok_embeddings.weight"]} if head == "shared" else {}
    config = convert(lent=LENT | {"tie_word_embeddings": True}, states=[state])
    assert (
        ("lm_head.weight" in ckptio.open(out)) == (not config["tie_word_embeddings"]) == (head == "its own")
    )


def test_without_the_recipe_a_lent_repo_suggests_it(convert, tmp_path, out):
    convert()
    (doubt,) = ckptio.plan(tmp_path / "in", tmp_path / "again", files_from=out).doubts
    assert doubt.endswith("add --recipe transformers")


def test_one_bulk_run_takes_originals_and_repos(convert, tmp_path, out):
    convert(cast="bfloat16")
    original = {
        "source": str(tmp_path / "in"),
        "dest": str(tmp_path / "a"),
        "files_from": str(tmp_path / "lender"),
    }
    jobs = [original | {"cast": "bfloat16"}, {"source": str(out), "dest": str(tmp_path / "b")}]
    assert ckptio.bulk(jobs=jobs, recipe="transformers", workers=1).ok
    for name in "ab":
        expected = load_file(out / "model.safetensors")
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), expected, rtol=0, atol=0)


def test_the_recipe_says_what_it_lacks(tmp_path, out):
    lay_out(tmp_path, {"a/consolidated.safetensors": WHOLE, "b/w.safetensors": {"w": torch.ones(2)}})
    for name, message in ("a", r"needs the model's params\.json"), ("b", "needs Meta's or Mistral's weights"):
        with pytest.raises(ckptio.PlanError, match=message):
            ckptio.convert(tmp_path / name, out, recipe="transformers")
