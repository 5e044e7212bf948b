"""Whether the weights of two models mean the same, going by their settings and their vocabularies."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptio._core.errors import FormatError, LimitError, quote, quote_list
from ckptio._repo.config import ROPE_KEYS, Json, names_a_model, rope_of
from ckptio._repo.model import Model
from ckptio._repo.vocabulary import GGUF_TOKENS, VOCABULARY_FILES, files_named, read_bytes, tokens_in
from ckptio._storage.store import File

# Keys that say how a model was saved, trained or is to be run, and nothing of what its weights mean.
HARMLESS = re.compile(
    r"_.*|.*version|.*dtype|.*name_or_path|architectures|auto_map|transformers_weights|unsloth.*"
    r"|.*(dropout|drop_path|pdrop|layerdrop|jitter|initializer|checkpointing).*|init_(std|range)"
    r"|(.*_)?(loss|lr|learning_rate|seed|epoch)(_.*)?|(global_)?step|problem_type|finetuning_task"
    r"|use_cache|return_dict.*|output_(attentions|hidden_states|router_logits|scores|past)|torchscript"
    r"|pretraining_tp|attn_implementation|task_specific_params|(forced_)?(bos|eos|pad)_token_id"
    r"|(max|min)_length|do_sample|temperature|top_p|num_beams|early_stopping|(length|repetition)_penalty"
)


def _settings(config: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The settings that matter, with those of nested configs under dotted keys."""
    own = {key: value for key, value in config.items() if key not in ROPE_KEYS}
    for key, value in (own | rope_of(config)).items():
        if HARMLESS.fullmatch(key):
            continue
        if key.endswith("config") and isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _differing(a: Mapping[str, Any], b: Mapping[str, Any], *, shared_only: bool) -> list[str]:
    keys = a.keys() & b.keys() if shared_only else a.keys() | b.keys()
    # NaN differs from itself, but its text does not.
    return sorted(k for k in keys if a.get(k) != b.get(k) and json.dumps(a.get(k)) != json.dumps(b.get(k)))


def _differing_settings(first: Model, other: Model) -> Iterator[str]:
    for folder in sorted(first.components.keys() & other.components.keys()):
        a, b = (each.components[folder].config.readable for each in (first, other))
        if a and b and names_a_model(a) and names_a_model(b):
            # Another version of a library saves other defaults, so then an absent key says nothing.
            versions = [{k: v for k, v in each.items() if k.endswith("_version")} for each in (a, b)]
            ours, theirs = (dict(_settings(each, folder and f"{folder}.")) for each in (a, b))
            yield from _differing(ours, theirs, shared_only=versions[0] != versions[1])
    # A GGUF file holds its own config and vocabulary.
    if architecture := first.metadata.values.get("general.architecture"):
        own = ("general.architecture", f"{architecture}.", GGUF_TOKENS)
        a, b = ({k: v for k, v in m.metadata.values.items() if k.startswith(own)} for m in (first, other))
        yield from _differing(a, b, shared_only=True)


def _tokenizer_folders(model: Model) -> list[str]:
    if not (model.is_pipeline and model.source):
        return [""]
    listed = model.source.listing.folders if model.source.listing else ["tokenizer"]
    return sorted({*model.components, *(name for name in listed if "tokenizer" in name)})


def _tokens(files: Mapping[str, File]) -> dict[int, str]:
    """Each row's token. It is empty if the vocabulary is in a form that ckptio does not read."""
    with suppress(FormatError, LimitError):
        return tokens_in(files)
    return {}


def token_count(model: Model) -> int | None:
    """How many rows the model's tokenizer needs: None if it has none, and 0 if it cannot be read."""
    files = files_named(model, VOCABULARY_FILES)
    return max(_tokens(files), default=-1) + 1 if files else None


def _differing_vocabulary(a: Mapping[str, File], b: Mapping[str, File]) -> str | None:
    shared = [name for name in a if name in b]
    changed = [name for name in shared if read_bytes(a[name]) != read_bytes(b[name])]
    if not (a and b) or (a.keys() == b.keys() and not changed):
        return None
    ours, theirs = _tokens(a), _tokens(b)
    if not (ours and theirs):
        return f"another vocabulary in {quote_list(changed)}" if changed else None
    # Only some forms list the special tokens.
    rows = ours.keys() | theirs.keys() if next(iter(a)) == next(iter(b)) else ours.keys() & theirs.keys()
    row = min((row for row in rows if ours.get(row) != theirs.get(row)), default=None)
    if row is None:
        return None
    mine, other = (quote(str(each[row])) if row in each else "none" for each in (theirs, ours))
    return f"another vocabulary, in which token {row:,} is {mine} and not {other}"


def differences(first: Model, other: Model) -> Iterator[str]:
    """What `other` has that gives its weights another meaning than the `first` model's."""
    if keys := list(_differing_settings(first, other)):
        yield f"other values for the settings {quote_list(keys)}"
    for folder in _tokenizer_folders(first):
        ours, theirs = (files_named(each, VOCABULARY_FILES, folder) for each in (first, other))
        if found := _differing_vocabulary(ours, theirs):
            yield found
