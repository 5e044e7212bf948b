"""What a repo's config, tokenizer and templates become in GGUF, and the doubt if something is lost."""

import json
import pickle
from random import Random

import gguf
import numpy as np
import pytest

import ckptio
from support.llama_cpp import (
    BOS,
    CONFIG,
    EOS,
    LLAMA3,
    QWEN2,
    added,
    byte_level,
    repo,
    split_by,
    template,
    tokenizer,
    weights,
    write,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMED = {"bos_token": "<s>", "eos_token": "<e>"}
QWEN = {"model_type": "qwen2", "architectures": None}
YARN = {"type": "yarn", "factor": 4}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def keys(source, **options):
    ckptio.convert(source, out := source.parent / "out.gguf", overwrite=True, **options)
    return {
        key.removeprefix("tokenizer."): each.contents() for key, each in gguf.GGUFReader(out).fields.items()
    }


def without(*names):
    return {name: each for name, each in weights().items() if name not in names}


def assert_is_lost(source, cause):
    with pytest.raises(ckptio.DoubtError, match=cause) as raised:
        ckptio.convert(source, out := source.parent / "out.gguf")
    assert [note.code for note in raised.value.notes] == ["no-architecture"] and not out.exists()
    ckptio.convert(source, out, allow="no-architecture")
    stored = ckptio.open(source)
    ckptio.convert(ckptio.Checkpoint(dict(stored), metadata=stored.metadata), plain := out.with_stem("plain"))
    assert out.read_bytes() == plain.read_bytes()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma3_text"}, "model_type is 'gemma3_text'"),
        ({"model_type": ["llama"]}, "model_type is"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act = gelu"),
        ({"logit_scale": 0.5, "use_qk_norm": True}, "logit_scale = 0.5.*use_qk_norm"),
        ({"is_causal": False}, "is_causal"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 64}, "sliding_window of 64"),
        ({"model_type": "mistral", "architectures": [], "max_position_embeddings": 8192}, "window of 4,096"),
        (QWEN | {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}, "sliding_window"),
        (QWEN | {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        (QWEN | {"head_dim": 32}, "head_dim of 32"),
        (QWEN, "lacks the tensor 'model.layers.0.self_attn.q_proj.bias'"),
        (QWEN | {"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"rope_scaling": YARN | {"attention_factor": 1.5}}, "attention_factor"),
        ({"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "over 'rope_theta = 1000000.0'"),
        ({"rope_parameters": {"rope_theta": 1e6}, "rope_theta": 500}, "over 'rope_theta = 500'"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_theta": float("inf")}, "rope_theta"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": 300}, r"asks for \[300, 64\]"),
        ({"num_hidden_layers": 1}, "no place for 'model.layers.1"),
        ({"num_hidden_layers": 10**9}, "lacks the tensor 'model.layers.2"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_setting_that_would_be_lost_is_a_doubt(tmp_path, settings, cause):
    assert_is_lost(repo(tmp_path / "in", **settings), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": None}, "no byte-level pre-tokenizer"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "SentencePiece"),
        ({"model": {"type": "WordPiece"}}, "only byte-level BPE"),
        ({"pre_tokenizer": split_by(r"\w+")}, r"with the rules '\\\\w\+'"),
        ({"pre_tokenizer": split_by(QWEN2, "Removed")}, "Removed"),
        ({"pre_tokenizer": byte_level() | {"add_prefix_space": True}}, "add_prefix_space"),
        ({"model": {"ignore_merges": True}}, "ignore_merges true"),
        ({"model": {"end_of_word_suffix": "</w>"}}, "end_of_word_suffix"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}}, "Lowercase"),
        ({"normalizer": {"type": "NFC"}, "pre_tokenizer": split_by(LLAMA3)}, "NFC"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ({"post_processor": template(("<s>", BOS), ("<s>", BOS), None)}, "adds other tokens"),
        ({"post_processor": template(("<e>", EOS), None)}, "adds other tokens"),
        ({"added_tokens": [added(BOS, "<s>"), added(EOS, "<e>", rstrip=True)]}, "rstrip of its token '<e>'"),
        ({"added_tokens": [added(BOS, "<s>")]}, "'<e>' are not in its vocabulary"),
        ({"added_tokens": [added(10**12, "<s>")]}, "vocab_size is 272"),
        ({"added_tokens": [added(BOS, "a")]}, "two ids for 'a'"),
        ({"added_tokens": [added(BOS, "bba"), added(EOS, "bcb"), added(260, "bc")]}, "can overlap"),
        ({"added_tokens": [added(BOS, 7)]}, "structure of a tokenizer"),
        ({"model": {"merges": [7]}}, "structure of a tokenizer"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_tokenizer_that_llama_cpp_would_not_match_is_a_doubt(tmp_path, changes, cause):
    assert_is_lost(repo(tmp_path / "in", {"tokenizer.json": tokenizer(**changes)}), cause)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": None}, "no tokenizer.json.*--files-from"),
        ({"tokenizer.json": None, "tokenizer.model": "pieces"}, "SentencePiece"),
        ({"tokenizer.json": "{"}, "tokenizer.json.*not valid JSON"),
        ({"tokenizer_config.json": None}, "no end token"),
        ({"tokenizer_config.json": NAMED | {"chat_template": 7}}, "template is not text"),
        ({"tokenizer_config.json": NAMED | {"split_special_tokens": True}}, "split_special_tokens"),
        ({"tokenizer_config.json": NAMED | {"tokenizer_class": "GPT2TokenizerFast"}}, "rules of its own"),
        ({"tokenizer_config.json": NAMED | {"tokenizer_class": "MyTokenizer"}}, "'MyTokenizer', has rules"),
        ({"generation_config.json": {"eos_token_id": [1, 2, 3]}}, r"end tokens '\$'"),
        ({"modules.json": []}, "pooling"),
        ({"model.safetensors": without(HEAD)}, "lacks the tensor 'lm_head.weight'"),
        ({"model.safetensors": weights() | {"v_head.weight": np.ones(2, "f4")}}, "v_head.*--exclude"),
        ({"model.safetensors": weights() | {HEAD: np.ones((272, 64))}}, "is float64"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_files_that_fall_short_are_a_doubt(tmp_path, files, cause):
    assert_is_lost(repo(tmp_path / "in", files), cause)


def test_an_original_asks_for_the_recipe(tmp_path):
    files = {"consolidated.safetensors": {"tok_embeddings.weight": np.ones((4, 4), "f4")}}
    assert ckptio.plan(write(tmp_path / "bare", files), tmp_path / "a.gguf").codes == ["plain-container"]
    assert_is_lost(write(tmp_path / "in", files | {"params.json": {"dim": 4}}), "--recipe transformers")


def spoiled(value, random):
    """The JSON with one of its values, at any depth, replaced."""
    if not (value and isinstance(value, dict | list)) or random.random() < 0.15:
        return random.choice([None, True, -1, 0, 1.5, 10**30, "", "x", [], [[1]], {}, {"a": {}}])
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    (changed := value.copy())[key] = spoiled(value[key], random)
    return changed


def test_damaged_json_gives_a_model_or_a_doubt(tmp_path):
    settings = NAMED | {"added_tokens_decoder": {"260": added(260, "<x>")}, "chat_template": LISTED}
    files = {
        "config.json": CONFIG | {"rope_scaling": YARN, "sliding_window": None, "eos_token_id": [EOS]},
        "tokenizer.json": tokenizer(post_processor=template(("<s>", BOS), None), normalizer={"type": "NFC"}),
        "tokenizer_config.json": settings | {"extra_special_tokens": ["<x>"], "tokenizer_class": "A"},
        "generation_config.json": {"eos_token_id": [EOS, 260], "top_k": 5, "temperature": 0.5},
    }
    source, random, seen = repo(tmp_path / "in"), Random(0), set()
    for name in list(files) * 50:
        write(source, files | {name: json.dumps(spoiled(files[name], random))})
        seen.update(ckptio.plan(source, tmp_path / "out.gguf").codes or ["none"])
    assert seen - {"plain-container", "config-unreadable"} == {"none", "no-architecture"}


def test_harmless_settings_and_buffers_change_nothing(tmp_path):
    extra = {"transformers.js_config": {"a": 1}, "unsloth_fixed": True, "use_mrope": False, "unknown": None}
    extra |= {"sliding_window": 128, "attention_dropout": 0.1, "rope_scaling": None, "pad_token_id": -1}
    buffers = weights() | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")}
    with_mark = "\ufeff" + json.dumps(tokenizer(model={"merges": ["Ġ t", "Ġt h"]}))
    files = {"model.safetensors": buffers, "tokenizer.json": with_mark}
    assert keys(repo(tmp_path / "other", files, **extra)) == keys(repo(tmp_path / "in"))


def test_numbers_have_the_types_that_llama_cpp_insists_on(tmp_path):
    files = {"generation_config.json": {"temperature": 0.6, "top_k": 20, "top_p": 1}}
    found = keys(repo(tmp_path / "in", files, rope_theta=10**6, rope_scaling=YARN | {"beta_fast": 32.0}))
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    types = {key: each.types[-1].name for key, each in fields.items() if not key.startswith("GGUF")}
    assert set(types.values()) == {"STRING", "UINT32", "INT32", "FLOAT32", "BOOL"}
    assert [key for key in types if types[key] == "INT32"] == ["tokenizer.ggml.token_type"]
    assert types["llama.rope.freq_base"] == types["llama.rope.scaling.factor"] == "FLOAT32"
    assert [found[f"general.sampling.{key}"] for key in ("temp", "top_k")] == [np.float32(0.6), 20]


def test_the_vocabulary_fills_the_embedding(tmp_path):
    more = [
        added(BOS, "<s>", False),
        added(EOS, "<e>"),
        added(260, "<|x|>", False),
        added(262, " a b", False),
    ]
    files = {"tokenizer.json": tokenizer(added_tokens=more), "added_tokens.json": {"<old>": 263}}
    files["special_tokens_map.json"] = {"pad_token": {"content": "!"}}
    found = keys(repo(tmp_path / "in", files))
    assert found["ggml.tokens"][257:265] == [
        "Ġth",
        "<s>",
        "<e>",
        "<|x|>",
        "[PAD261]",
        " a b",
        "<old>",
        "[PAD264]",
    ]
    assert found["ggml.token_type"][257:] == [1, 3, 3, 3, 5, 4, 4, *[5] * 8]
    assert (found["ggml.padding_token_id"], found["ggml.token_type"][0]) == (0, 3)


def test_every_end_token_stops_llama_cpp(tmp_path):
    more = [
        added(BOS, "<s>"),
        added(EOS, "<e>"),
        added(260, "<|im_end|>"),
        added(261, "<a>"),
        added(262, "<b>"),
    ]
    files = {"tokenizer.json": tokenizer(added_tokens=more)}
    files["generation_config.json"] = {"eos_token_id": [260, 261, EOS, 262]}
    found = keys(repo(tmp_path / "in", files, eos_token_id=5))
    assert [found[f"ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [EOS, 261, 262]
    assert (
        keys(repo(tmp_path / "bare", {"tokenizer_config.json": None}, eos_token_id=[EOS]))[
            "ggml.eos_token_id"
        ]
        == EOS
    )


LISTED = [{"name": "default", "template": "A\n"}, {"name": "tool_use", "template": "B"}]


@pytest.mark.parametrize(
    ("setting", "files", "tools"),
    [
        ("A\n", {"chat_template.json": {"chat_template": "old"}}, None),
        (LISTED, {}, "B"),
        (None, {"chat_template.json": {"chat_template": "A\n"}}, None),
        (LISTED, {"chat_template.jinja": "\ufeffA\r\n"}, None),
        ("old", {"chat_template.jinja": "A\n", "additional_chat_templates/tool_use.jinja": "B"}, "B"),
    ],
)
def test_chat_templates_are_found_on_disk_and_over_http(tmp_path, web, setting, files, tools):
    source = repo(tmp_path / "in", files | {"tokenizer_config.json": NAMED | {"chat_template": setting}})
    found = keys(source)
    assert (found["chat_template"], found.get("chat_template.tool_use")) == ("A\n", tools)
    assert found.get("chat_templates") == (tools and ["tool_use"])
    ckptio.convert(web.url("in"), tmp_path / "web.gguf")
    assert (tmp_path / "web.gguf").read_bytes() == (tmp_path / "out.gguf").read_bytes()


@pytest.mark.parametrize("left_out", [HEAD, EMBEDDING])
def test_a_tied_model_has_only_the_embedding(tmp_path, left_out):
    keys(repo(tmp_path / "in", {"model.safetensors": without(left_out)}, tie_word_embeddings=True))
    out = ckptio.open(tmp_path / "out.gguf")
    (kept,) = {HEAD, EMBEDDING} - {left_out}
    assert "output.weight" not in out and np.array_equal(out["token_embd.weight"], weights()[kept])


def test_a_cast_leaves_vectors_unrounded(tmp_path):
    assert keys(repo(tmp_path / "in"), cast="bfloat16")["general.file_type"] == 32
    out = ckptio.open(tmp_path / "out.gguf")
    assert {(each.ndim, each.dtype) for each in out.values()} == {(1, "float32"), (2, "bfloat16")}
    assert np.array_equal(out["output_norm.weight"], weights()["model.norm.weight"])
    report = ckptio.convert(tmp_path / "in", tmp_path / "q8.gguf", cast="bf16", quantize="q8_0", keep=HEAD)
    stored = ckptio.open(tmp_path / "q8.gguf").stored
    assert [name for name, each in stored.items() if each.dtype == "bfloat16"] == ["output.weight"]
    assert not report.notes


def test_every_route_gives_the_same_file(tmp_path):
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    source, options = repo(tmp_path / "models" / "in", rope_scaling=rope), {"quantize": "q8_0"}
    ckptio.convert(source, first := tmp_path / "first.gguf", **options)
    ckptio.Plan.from_json(ckptio.plan(source, tmp_path / "json.gguf", **options).to_json()).run()
    pickle.loads(pickle.dumps(ckptio.plan(source, tmp_path / "pickle.gguf", **options))).run()
    ckptio.convert(ckptio.open(source).quantize("q8_0"), tmp_path / "method.gguf")
    ckptio.convert(source, tmp_path / "small.gguf", memory=3000, **options)
    bare = write(tmp_path / "bare", {"last.safetensors": weights(), "tokenizer.json": "of another model"})
    ckptio.convert(bare / "last.safetensors", tmp_path / "lent.gguf", files_from=source, **options)
    ckptio.convert(source, tmp_path / "float.gguf")
    ckptio.convert(tmp_path / "float.gguf", tmp_path / "again.gguf", **options)
    write(source, {"model.fp16.safetensors": {name: each.astype("f2") for name, each in weights().items()}})
    ckptio.convert(source, tmp_path / "folder", to="gguf", ties="drop", **options)
    assert [each.name for each in (tmp_path / "folder").glob("*.gguf")] == ["model.gguf"]
    ckptio.bulk(tmp_path / "models", tmp_path / "bulk", to="gguf", workers=1, **options)
    for name in ("json", "pickle", "method", "small", "lent", "again", "folder/model", "bulk/in/model"):
        assert (tmp_path / f"{name}.gguf").read_bytes() == first.read_bytes(), name
    assert ckptio.verify(first, deep=True).ok and ckptio.convert(source, first, **options).status == "skipped"


def test_a_variant_is_not_given_the_models_keys(tmp_path):
    halves = {name: each.astype("f2") for name, each in weights().items()}
    ckptio.convert(repo(tmp_path / "in", {"model.fp16.safetensors": halves}), tmp_path / "out", to="gguf")
    assert [each.name for each in (tmp_path / "out").glob("*.gguf")] == ["model.gguf"]


def test_a_new_template_makes_the_output_stale(tmp_path):
    ckptio.convert(source := repo(tmp_path / "in"), out := tmp_path / "out.gguf")
    ckptio.convert(write(source, {"chat_template.jinja": "new"}), out, update=True)
    assert ckptio.open(out).metadata["tokenizer.chat_template"] == "new"


def test_a_quantized_model_asks_for_dequantize(tmp_path):
    ckptio.convert(repo(tmp_path / "in"), source := tmp_path / "int8", quantize="int8")
    assert "add --dequantize" in ckptio.plan(source, tmp_path / "out.gguf").doubts[0]
    assert keys(source, dequantize=True, quantize="q8_0")["general.file_type"] == 7


def test_the_users_config_and_metadata_are_taken(tmp_path):
    ckpt = ckptio.open(repo(tmp_path / "in", own_setting=1))
    ckptio.convert(ckpt.replace(config=CONFIG, metadata={"general.name": "Mine"}), tmp_path / "out.gguf")
    found = ckptio.open(tmp_path / "out.gguf").metadata
    assert (found["general.name"], found["general.architecture"]) == ("Mine", "llama")


def test_from_a_bucket_to_a_bucket(tmp_path, s3, bucket):
    ckptio.convert(source := repo(tmp_path / "in"), bucket.url("in"), dest_options=s3.options)
    options = {"source_options": s3.options, "dest_options": s3.options, "quantize": "q8_0"}
    ckptio.convert(bucket.url("in"), bucket.url("out.gguf"), **options)
    ckptio.convert(bucket.url("out.gguf"), tmp_path / "back.gguf", source_options=s3.options)
    keys(source, quantize="q8_0")
    assert (tmp_path / "back.gguf").read_bytes() == (tmp_path / "out.gguf").read_bytes()


@pytest.mark.parametrize(("text", "cause"), [("{}", "no model_type"), ("{", "not valid JSON"), ("", "JSON")])
def test_a_repo_whose_config_says_nothing_is_no_plain_container(tmp_path, text, cause):
    repo(tmp_path / "in")
    (tmp_path / "in/config.json").write_text(text)
    with pytest.raises(ckptio.DoubtError, match=f"{cause}.*no-architecture"):
        ckptio.convert(tmp_path / "in", tmp_path / "out.gguf")
