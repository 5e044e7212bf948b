"""A byte-level tokenizer and the settings for generating, as llama.cpp's keys."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptio._core.errors import quote, quote_list
from ckptio._edits.llama_cpp.families import LostInGguf
from ckptio._edits.llama_cpp.overlaps import check_overlaps
from ckptio._edits.llama_cpp.splitting import pre_tokenizer_of, steps_of
from ckptio._edits.llama_cpp.templates import template_keys
from ckptio._repo.config import Json, read_json
from ckptio._repo.model import Model
from ckptio._repo.vocabulary import ADDED_TOKENS, TOKENIZER, as_tokenizer, files_named, listed_tokens
from ckptio._storage.store import File

TOKEN_TYPES = "tokenizer.ggml.token_type"
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_SETTINGS, _OLD_NAMES, _GENERATION = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
)
_FILES = (TOKENIZER, _SETTINGS, _OLD_NAMES, ADDED_TOKENS, _GENERATION, "tokenizer.model")
# Many repos do not mark these as special, though they are no text.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused\d*>|<pad>|<mask>")
# llama.cpp stops at these by their spelling, so they need none of its keys.
_KNOWN_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def _read(files: Mapping[str, File], name: str) -> Json:
    return read_json(files[name]) if name in files else {}


def _settings(files: Mapping[str, File]) -> tuple[Json, list[Json]]:
    """The tokenizer's settings and the tokens that they add. Only older repos need the other two files."""
    settings = _read(files, _SETTINGS)
    if (added := settings.get("added_tokens_decoder")) is not None:
        return settings, [each | {"id": int(number)} for number, each in added.items() if number.isdecimal()]
    older = [{"content": text, "id": number} for text, number in _read(files, ADDED_TOKENS).items()]
    return settings | _read(files, _OLD_NAMES), older


def _spelling(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _named(settings: Json) -> Iterator[str]:
    """The tokens that the settings make special."""
    yield from (_spelling(settings.get(f"{role}_token")) for role in ("bos", "eos", "unk", "pad"))
    for more in (settings.get(f"{kind}_special_tokens") or () for kind in ("additional", "extra")):
        yield from map(_spelling, more.values() if isinstance(more, dict) else more)


def _vocabulary(tokenizer: Json, added: list[Json], size: int) -> tuple[list[str], list[int]]:
    """The token and the type for each row of the embedding."""
    listed = listed_tokens(tokenizer | {"added_tokens": added})
    if (count := max(listed, default=0) + 1) > size:
        raise LostInGguf(f"its tokenizer has {count:,} tokens, and its vocab_size is {size:,}")
    tokens = [listed.get(row) or f"[PAD{row}]" for row in range(size)]
    if len(set(tokens)) < size:
        raise LostInGguf(f"its tokenizer has two ids for {quote(Counter(tokens).most_common(1)[0][0])}")
    types = [_NORMAL if row in listed else _UNUSED for row in range(size)]
    for token in {each["id"]: each for each in added if each["id"] in listed}.values():
        for flag in filter(token.get, ("lstrip", "rstrip", "single_word")):
            raise LostInGguf(f"llama.cpp would ignore the {flag} of its token {quote(token['content'])}")
        is_special = token.get("special") or _LOOKS_SPECIAL.fullmatch(token["content"])
        types[token["id"]] = _CONTROL if is_special else _USER_DEFINED
    return tokens, types


def _around_text(tokenizer: Json) -> tuple[list[int], list[int]]:
    """The ids that are put before a text, and those after it."""
    before: list[int] = []
    after: list[int] = []
    for step in steps_of(tokenizer.get("post_processor"), "processors"):
        if step["type"] not in ("ByteLevel", "TemplateProcessing"):
            raise LostInGguf(
                f"llama.cpp would ignore its tokenizer's post-processor, {quote(str(step['type']))}"
            )
        side = before
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = after
            else:
                side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return before, after


def _rows(value: Any, size: int) -> list[int]:
    """The ids in a setting that may have one, several or none. Configs also use -1 for none."""
    given = value if isinstance(value, list) else [value]
    return [each for each in given if type(each) is int and 0 <= each < size]


def _special_keys(tokenizer: Json, tokens: list[str], named: dict[str, int], ids: Json) -> Json:
    """`named` has the tokenizer's own token for each role, and `ids` the model's settings."""
    size, (before, after) = len(tokens), _around_text(tokenizer)
    bos, ends, unknown, padding = (
        _rows(named.get(role), size)
        + _rows(before * (role == "bos"), size)
        + _rows(ids.get(f"{role}_token_id"), size)
        for role in ("bos", "eos", "unk", "pad")
    )
    if not ends:
        raise LostInGguf(
            "it names no end token, and llama.cpp would stop at an ordinary one", "set its eos_token"
        )
    if before not in ([], bos[:1]) or after not in ([], ends[:1]):
        raise LostInGguf(
            "its tokenizer's post-processor adds other tokens than one bos_token and one eos_token"
        )
    more = [each for each in dict.fromkeys(ends) if each != ends[0] and tokens[each] not in _KNOWN_ENDS]
    if len(more) > 2:
        raise LostInGguf(
            f"GGUF has no keys for the end tokens {quote_list([tokens[each] for each in more[2:]])}"
        )
    roles = {"bos": bos, "eos": ends, "eot": more, "eom": more[1:], "unknown": unknown, "padding": padding}
    keys = {f"{role}_token_id": found[0] for role, found in roles.items() if found}
    return keys | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _sampling_keys(generation: Json) -> Json:
    given = {
        key: value for key, value in generation.items() if type(value) in (int, float) and 0 <= value < 1e9
    }
    keys: Json = {ours: float(given[theirs]) for theirs, ours in _SAMPLING.items() if theirs in given}
    keys |= {"top_k": int(given["top_k"])} if "top_k" in given else {}
    return {f"general.sampling.{key}": value for key, value in keys.items()}


def tokenizer_keys(model: Model, config: Json, size: int) -> Json:
    """The keys for a model whose embedding has `size` rows."""
    files = files_named(model, _FILES)
    if TOKENIZER not in files:
        if "tokenizer.model" in files:
            raise LostInGguf(
                "its tokenizer is SentencePiece's tokenizer.model, and ckptio maps only byte-level BPE"
            )
        raise LostInGguf(f"it has no {TOKENIZER}", "name a repo that has its tokenizer with --files-from")
    tokenizer, generation = read_json(files[TOKENIZER]), _read(files, _GENERATION)
    with as_tokenizer(f"{files[TOKENIZER].url}, with the files beside it,"):
        settings, added = _settings(files)
        pre, has_nfc = pre_tokenizer_of(tokenizer, settings, config)
        own = tokenizer.get("added_tokens") or []
        tokens, types = _vocabulary(tokenizer, added + own, size)
        wanted = set(filter(None, _named(settings)))
        special = {token: row for row, token in enumerate(tokens) if token in wanted}
        for row in special.values():
            types[row] = _CONTROL
        flags = {each["content"]: each.get("normalized", not each.get("special")) for each in added + own}
        whole = (token for token, kind in zip(tokens, types) if kind in (_CONTROL, _USER_DEFINED))
        check_overlaps({token: bool(flags.get(token)) for token in whole})
        spelt = {role: _spelling(settings.get(f"{role}_token")) for role in ("bos", "eos", "unk", "pad")}
        # A padding token is never read or generated.
        if absent := sorted(wanted - special.keys() - {spelt["pad"], spelt["unk"]}):
            raise LostInGguf(f"its special tokens {quote_list(absent)} are not in its vocabulary")
        named = {role: special[text] for role, text in spelt.items() if text in special}
        ids = config | {key: value for key, value in generation.items() if value is not None}
        keys = {
            "model": "gpt2",
            "pre": pre,
            "tokens": tokens,
            "token_type": types,
            "merges": [
                each if type(each) is str else " ".join(each) for each in tokenizer["model"]["merges"]
            ],
            "normalizer.nfc": has_nfc,
            "clean_spaces": bool(settings.get("clean_up_tokenization_spaces")),
            **_special_keys(tokenizer, tokens, named, ids),
        }
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        return _sampling_keys(generation) | keys | template_keys(model, settings)
