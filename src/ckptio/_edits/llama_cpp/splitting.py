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


def pre_tokenizer_of(tokenizer: Json) -> str:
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
