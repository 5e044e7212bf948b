"""llama.cpp gives transformers' tokens and logits for the GGUF files that ckptio writes."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import ckptio
from support.llama_cpp import (
    BOS,
    BYTES,
    EOS,
    LLAMA3,
    QWEN2,
    added,
    byte_level,
    repo,
    run,
    split_by,
    template,
    tokenizer,
    write,
)
from support.models import tiny

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning")]

PROMPT = "the quick brown fox, then the other one, jumps over the 13 lazy dogs that lie there"
AWKWARD = (
    "I'VE   said: it's 1234567 o'clock, WE'll   see\t\ttabs \r\n\r\n \n  x/y//\n/ a+=b;; $3.50 HTTPServer "
    "camelCase naïve Ünïcode привет 你好世界 नमस्ते ٣٤٥ ½ 🦙🦙 <s>  <think>x<e>\n<late> unmerged   "
)
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
TEKKEN = _CASED % ("*", "+|") + _CASED % ("+", "*|") + r"\p{N}" + _REST
GPT4O = _CASED % ("*", f"+{_ENDING}|") + _CASED % ("+", f"*{_ENDING}|") + r"\p{N}{1,3}" + _REST
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
DIGITS = {"type": "Digits", "individual_digits": True}
RULES = {
    "gpt-2": (byte_level(), False),
    "smollm": ({"type": "Sequence", "pretokenizers": [DIGITS, byte_level()]}, False),
    "llama-bpe": (split_by(LLAMA3), True),
    "smaug-bpe": (split_by(LLAMA3, "Removed", invert=True), False),
    "qwen2": (split_by(QWEN2), False),
    "qwen35": (split_by(QWEN35), False),
    "tekken": (split_by(TEKKEN), True),
    "gpt-4o": (split_by(GPT4O), False),
}


@pytest.fixture(scope="module")
def trained():
    """Merges within each rule's words, and a token that no merge makes, so that all the rules differ."""
    words = []
    for rule, _ in RULES.values():
        cutter = tokenizers.Tokenizer.from_str(json.dumps(tokenizer(pre_tokenizer=rule))).pre_tokenizer
        words += [word for word, _ in cutter.pre_tokenize_str(AWKWARD.replace("unmerged", ""))]
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=BYTES, show_progress=False)
    learner.train_from_iterator(words, trainer)
    model = json.loads(learner.to_str())["model"]
    model["vocab"]["Ġunmerged"] = len(model["vocab"])
    return model


def tokens_of_both(folder, text=AWKWARD):
    ckptio.convert(folder, out := folder / "out.gguf")
    (prompt := folder / "prompt.txt").write_bytes(text.encode())
    ours = run("llama-tokenize", "-m", out, "-f", prompt, "--ids", "--no-escape", "--log-disable")
    return json.loads(ours), transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids


def with_tokenizer(folder, model, name, settings=(), around=None):
    size, (rule, ignore_merges) = len(model["vocab"]), RULES[name]
    extra = [added(size, "<s>"), added(size + 1, "<e>"), added(size + 2, "<think>", special=False)]
    ids = {each["content"]: each["id"] for each in extra}
    post = around and template(*(each and (each, ids[each]) for each in around))
    model = model | {"ignore_merges": ignore_merges}
    decoder = {each.pop("id"): each for each in map(dict, [*extra, added(size + 3, "<late>", special=False)])}
    tiny(vocab_size=640).save_pretrained(folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<e>", **dict(settings)}
    files = {"tokenizer.json": tokenizer(model, pre_tokenizer=rule, added_tokens=extra, post_processor=post)}
    return write(folder, files | {"tokenizer_config.json": settings | {"added_tokens_decoder": decoder}})


def test_each_pre_tokenizer_gives_transformers_tokens(tmp_path, trained):
    seen = set()
    for name in RULES:
        # Some builds of llama.cpp have these two rules without their combining marks.
        text = AWKWARD.replace("नमस्ते", "") if name in ("tekken", "gpt-4o") else AWKWARD
        ours, theirs = tokens_of_both(with_tokenizer(tmp_path / name, trained, name), text)
        assert ckptio.open(tmp_path / name / "out.gguf").metadata["tokenizer.ggml.pre"] == name
        assert ours == theirs, name
        seen.add(tuple(ours))
    assert len(seen) == len(RULES)


@pytest.mark.parametrize(
    ("around", "settings", "count"),
    [
        (("<s>", None), {"bos_token": "<s>"}, 2),
        (("<s>", None, "<e>"), {}, 3),
        (("<s>", None), {"bos_token": "<s>", "add_bos_token": False}, 2),
        (None, {"bos_token": "<s>", "add_bos_token": True}, 1),
    ],
)
def test_the_tokens_around_a_text_are_transformers(tmp_path, trained, around, settings, count):
    ours, theirs = tokens_of_both(with_tokenizer(tmp_path, trained, "llama-bpe", settings, around), "a")
    assert ours == theirs and len(ours) == count


@pytest.mark.parametrize(
    ("kind", "stated", "rules", "expected"),
    [
        ("qwen2", "PreTrainedTokenizerFast", "smollm", "qwen2"),
        ("qwen2", "LlamaTokenizerFast", "llama-bpe", "qwen2"),
        ("qwen3", "PreTrainedTokenizerFast", "llama-bpe", "llama-bpe"),
        ("mistral", "GPT2Tokenizer", "llama-bpe", "llama-bpe"),
        ("llama", "LlamaTokenizerFast", "llama-bpe", "llama-bpe"),
        ("llama", "Qwen2Tokenizer", "qwen2", "qwen2"),
    ],
)
def test_the_rules_are_those_of_the_class_that_transformers_takes(
    tmp_path, trained, kind, stated, rules, expected
):
    with_tokenizer(tmp_path, trained, rules, {"tokenizer_class": stated})
    tiny(kind, vocab_size=640, max_position_embeddings=128).save_pretrained(tmp_path)
    ours, theirs = tokens_of_both(tmp_path)
    assert ours == theirs and ckptio.open(tmp_path / "out.gguf").metadata["tokenizer.ggml.pre"] == expected


@pytest.mark.parametrize(
    ("early", "late", "text", "differs"),
    [
        (["Hell", "llo th"], [], "Hello there", True),
        (["  ", " xy"], [], "a  xy", True),
        (["bc"], ["abcd"], "abcd", True),
        (["cd"], ["abc"], "abcd", True),
        (["abcd", "cde"], ["ef"], "abcdef cdef", False),
        (["ab"], ["bcd"], "abcd", True),
        (["bcd"], ["ab"], "abcd", False),
        ([], ["  ", "   ", "     "], "a       b    c         d", False),
    ],
)
def test_added_tokens_are_a_doubt_if_they_overlap_with_another_result(
    tmp_path, monkeypatch, early, late, text, differs
):
    more = [added(260 + at, each, False, normalized=each in late) for at, each in enumerate(early + late)]
    repo(tmp_path, {"tokenizer.json": tokenizer(added_tokens=[added(BOS, "<s>"), added(EOS, "<e>"), *more])})
    doubts = ckptio.plan(tmp_path, tmp_path / "out.gguf").doubts
    assert ["can overlap" in each for each in doubts] == [True] * differs
    monkeypatch.setattr("ckptio._edits.llama_cpp.tokenizer.check_overlaps", lambda tokens: None)
    ours, theirs = tokens_of_both(tmp_path, text)
    assert (ours != theirs) == differs


def lively(folder, kind, **settings):
    """A model whose logits depend on every weight, and on the positions."""
    sizes = {"vocab_size": 272, "num_attention_heads": 4, "max_position_embeddings": 128, "eos_token_id": EOS}
    model = tiny(kind, width=64, **sizes | {"bos_token_id": BOS} | settings)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(*((1, 0.2) if "norm" in name else (0, 0.15)))
    model.save_pretrained(repo(folder))
    return model


def last_logits(file, folder):
    options = ["--no-warmup", "-t", 1, "-c", 128, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    run("llama-debug", "-m", file, "-p", PROMPT, "--save-logits", "--logits-output-dir", folder, *options)
    (tokens,) = folder.glob("*-tokens.bin")
    return np.fromfile(tokens, "i4").tolist(), np.fromfile(str(tokens).replace("-tokens.bin", ".bin"), "f4")


def error(model, source, file):
    """How far llama.cpp's logits are from the model's, which are up to about 4."""
    tokens, ours = last_logits(file, source.parent / "logits")
    assert tokens == transformers.AutoTokenizer.from_pretrained(source)(PROMPT).input_ids
    with torch.no_grad():
        return np.abs(model(torch.tensor([tokens])).logits[0, -1].numpy() - ours).max()


ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
    "llama3": {
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@pytest.mark.parametrize(
    ("kind", "rope"), [(k, r) for k in FAMILIES for r in ROPES if r != "llama3" or "qwen" not in k]
)
def test_each_family_and_rope_gives_transformers_logits(tmp_path, kind, rope):
    settings = {"rope_type": rope, "rope_theta": 500.0} | ROPES[rope]
    model = lively(source := tmp_path / "in", kind, rope_parameters=settings)
    report = ckptio.convert(source, tmp_path / "new.gguf")
    assert not report.warnings and error(model, source, tmp_path / "new.gguf") < 1e-3
    config = json.loads((source / "config.json").read_text())
    older = {"rope_theta": 500, "rope_scaling": {"type": rope} | ROPES[rope] if ROPES[rope] else None}
    del config["rope_parameters"]
    ckptio.convert(write(source, {"config.json": config | older}), tmp_path / "old.gguf")
    assert (tmp_path / "old.gguf").read_bytes() == (tmp_path / "new.gguf").read_bytes()


@pytest.mark.parametrize(
    "older",
    [
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_scaling": {"type": "yarn"} | ROPES["yarn"]},
        {"rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 4.0}},
    ],
)
def test_a_rope_scaling_that_was_added_by_hand_is_read_as_transformers_reads_it(tmp_path, older):
    lively(source := tmp_path / "in", "llama")
    write(source, {"config.json": json.loads((source / "config.json").read_text()) | older})
    ckptio.convert(source, out := tmp_path / "out.gguf")
    assert error(transformers.AutoModelForCausalLM.from_pretrained(source), source, out) < 1e-3


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32, "tie_word_embeddings": True}),
        ("mistral", {"head_dim": 8, "num_key_value_heads": 1, "sliding_window": None, "rms_norm_eps": 0.01}),
        ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 8}),
        ("qwen3", {"tie_word_embeddings": True, "head_dim": 16, "num_key_value_heads": 4}),
    ],
)
def test_biases_ties_and_sizes_of_heads(tmp_path, kind, settings):
    model = lively(source := tmp_path / "in", kind, **settings)
    ckptio.convert(source, tmp_path / "out.gguf")
    assert error(model, source, tmp_path / "out.gguf") < 1e-3


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"cast": "float16"}, 0.02), ({"cast": "bfloat16"}, 0.15), ({"quantize": "q8_0"}, 0.3)],
)
def test_each_type_runs_from_a_split_file(tmp_path, options, bound):
    model = lively(source := tmp_path / "in", "llama", attention_bias=True)
    ckptio.convert(source, tmp_path / "out", to="gguf", max_shard_size="50kB", **options)
    first, _, *_ = sorted((tmp_path / "out").glob("*.gguf"))
    assert error(model, source, first) < bound


def test_an_adapter_is_merged_into_a_dequantized_base(tmp_path):
    import peft

    lively(source := tmp_path / "in", "llama")
    ckptio.convert(source, base := tmp_path / "int8", quantize="int8")
    ckptio.convert(base, tmp_path / "dense", dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "lora")
    write(tmp_path / "lora", {"chat_template.jinja": "tuned"})
    ckptio.convert(base, out := tmp_path / "out.gguf", dequantize=True, adapter=tmp_path / "lora")
    assert error(model.eval(), source, out) < 1e-3
    assert ckptio.open(out).metadata["tokenizer.chat_template"] == "tuned"


def test_smollm2_answers_sensibly(hub, tmp_path):
    ckptio.convert("hf://HuggingFaceTB/SmolLM2-135M-Instruct", out := tmp_path / "out.gguf", quantize="q8_0")
    question = ["--jinja", "--single-turn", "-p", "What is the capital of France?"]
    answer = run("llama-completion", "-m", out, *question, "--temp", 0, "-n", 64, "-c", 256, "-t", 1)
    assert "capital of France is Paris" in answer and "[end of text]" in answer
