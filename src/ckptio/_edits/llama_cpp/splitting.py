"""llama.cpp's name for the rules by which a tokenizer.json cuts text into words."""

from typing import Any, NamedTuple

from ckptio._core.errors import quote
from ckptio._edits.llama_cpp.families import LostInGguf
from ckptio._repo.config import Json


class _Rules(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make of it."""


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SIGNS, _SPACES = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD, _CAPITALS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN35 = rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_WORD}|{_CAPITALS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_WORD}{_ENDINGS}?|{_CAPITALS}{_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"

NAMES = {
    _Rules((_GPT2,)): "gpt-2",
    _Rules((_DIGIT, _GPT2)): "smollm",
    _Rules((_LLAMA3,), True): "llama-bpe",
    _Rules((_LLAMA3,)): "smaug-bpe",
    _Rules((_QWEN2,)): "qwen2",
    _Rules((_QWEN35,)): "qwen35",
    _Rules((_TEKKEN,), True): "tekken",
    _Rules((_GPT4O,)): "gpt-4o",
}
# llama.cpp does not normalise for BPE. These stand for tokenizers with NFC, which most text is in already.
_WITH_NFC = ("qwen2", "qwen35")
# These classes of transformers 5 take only the vocabulary from the file, and have rules of their own.
_OF_CLASSES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}
_READ_THE_FILE = ("", "TokenizersBackend", "PreTrainedTokenizer", "PythonBackend", "LlamaTokenizer")


def steps_of(stage: Any, key: str) -> list[Json]:
    """The steps of a tokenizer's stage, whose sequences list them under `key`."""
    if stage and stage["type"] == "Sequence":
        return [step for each in stage[key] for step in steps_of(each, key)]
    return [stage] if stage else []


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel"} if not step.get("add_prefix_space", True):
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return [pattern]
        # This drops what does not match, and the patterns that are a whole rule match all text.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            if _Rules((pattern,)) in NAMES or _Rules((pattern,), True) in NAMES:
                return [pattern]
    raise LostInGguf(f"ckptio knows no pre-tokenizer of llama.cpp with the step {quote(str(step))}")


def _in_file(tokenizer: Json) -> str:
    model, steps = tokenizer["model"], steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")
    kinds = [step["type"] for step in steps]
    if (
        model.get("type", "BPE") != "BPE"
        or "Metaspace" in kinds
        or (model.get("byte_fallback") and not steps)
    ):
        raise LostInGguf(
            "its tokenizer is SentencePiece or another kind, and ckptio maps only byte-level BPE"
        )
    if "ByteLevel" not in kinds[-1:] or "ByteLevel" in kinds[:-1]:
        raise LostInGguf("its tokenizer.json has no byte-level pre-tokenizer")
    for key in filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")):
        raise LostInGguf(f"llama.cpp would ignore its tokenizer's {key}")
    rules = _Rules(
        tuple(each for step in steps for each in _patterns(step)), bool(model.get("ignore_merges"))
    )
    if (name := NAMES.get(rules)) is None:
        shown = f"{quote(' then '.join(rules.patterns))} and ignore_merges {str(rules.ignore_merges).lower()}"
        raise LostInGguf(f"ckptio knows no pre-tokenizer of llama.cpp with the rules {shown}")
    for step in steps_of(tokenizer.get("normalizer"), "normalizers"):
        if step["type"] != "NFC" or name not in _WITH_NFC:
            raise LostInGguf(f"llama.cpp would ignore its tokenizer's normalizer, {quote(str(step['type']))}")
    return name


def _class_of(settings: Json, config: Json) -> str:
    """The class that transformers 5 takes for the tokenizer, which may not be the stated one."""
    kind, stated = config["model_type"], settings.get("tokenizer_class") or config.get("tokenizer_class")
    if kind == "qwen2" or (kind == "qwen3" and not stated):
        return "Qwen2Tokenizer"
    return "" if kind == "mistral" and "auto_map" not in settings else str(stated or "").removesuffix("Fast")


def pre_tokenizer_of(tokenizer: Json, settings: Json, config: Json) -> tuple[str, bool]:
    """The name, and whether text is put into NFC first. `settings` are those of tokenizer_config.json."""
    name, kind = _in_file(tokenizer), _class_of(settings, config)
    if settings.get("split_special_tokens"):
        raise LostInGguf("llama.cpp would ignore its tokenizer's split_special_tokens")
    if kind in _READ_THE_FILE:
        return name, bool(steps_of(tokenizer.get("normalizer"), "normalizers"))
    if settings.get("add_prefix_space"):
        raise LostInGguf("llama.cpp would ignore its tokenizer's add_prefix_space")
    if config["model_type"] == "qwen2":  # No setting makes transformers use the file's rules.
        return _OF_CLASSES[kind], True
    # SmolLM names GPT-2's class, and was trained with the file's rules, which also set digits apart.
    if _OF_CLASSES.get(kind) != {"smollm": "gpt-2"}.get(name, name):
        raise LostInGguf(
            f"its tokenizer's class, {quote(kind)}, has rules of its own in place of tokenizer.json's",
            "if the file's are right, set tokenizer_class to TokenizersBackend in tokenizer_config.json",
        )
    return name, name in _WITH_NFC
