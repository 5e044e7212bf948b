"""Meta's and Mistral's originals, with the names, rotary order and config of transformers."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._edits.name_maps import main_dtype, name_map, translated
from ckptio._formats.meta import FORMAT
from ckptio._formats.meta.params import EMBEDDING, Params, params_in
from ckptio._ops.model_ops import ROUNDED
from ckptio._repo.config import Json, json_if_present, rope_of, with_dtype
from ckptio._repo.filenames import NATIVE_CONFIG
from ckptio._repo.folder import StoredFolder
from ckptio._repo.loaders import NATIVE, loader_of
from ckptio._repo.model import NO_METADATA, Model

_CLASSES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM"}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TOKENIZER = "tokenizer.model"
# These size the original code's caches and processes. Whether a model is quantised, its tensors show.
_IGNORED = ("max_batch_size", "max_seq_len", "model_parallel_size", "quantization")
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "auto_map": {}}
_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_REMEDY = "name the same model's transformers repo with --files-from (files_from=)"


def is_original(model: Model) -> bool:
    return EMBEDDING in model.stored or loader_of(model.components[""], model.stored.keys()) is NATIVE


def _params(model: Model) -> Params:
    settings = json_if_present(model.source.folder / NATIVE_CONFIG) if model.source else None
    if settings is None:
        raise PlanError(f"the transformers recipe needs the model's {NATIVE_CONFIG} beside its weights")
    known = {*Params.__struct_fields__, *_IGNORED}
    if unknown := [key for key, value in settings.items() if key not in known and value is not None]:
        raise PlanError(
            f"{NATIVE_CONFIG} sets {quote_list(unknown)}, and the transformers recipe translates only dense "
            "models for text"
        )
    return params_in(settings)


def _agreed(ours: Json, theirs: Json) -> Json:
    """Those of `ours` that are known. The other config may leave any out, but not contradict one."""
    known = {key: value for key, value in ours.items() if value is not None}
    for key, value in known.items():
        if theirs.get(key) not in (None, value):
            raise PlanError(
                f"config.json has {json.dumps(theirs[key])} for {quote(key)}, but by {NATIVE_CONFIG} and the "
                f"weights it is {json.dumps(value)}: {_REMEDY}"
            )
    return known


def _rope(params: Params, lent: Json) -> Json:
    """The keys to add for the rotary embedding, in the spelling that the lent config has."""
    # Llama 1 and 2 state no base and have this one. Mistral's code has had several defaults.
    theta = params.rope_theta or (None if params.hidden_dim else 10000.0)
    ours: Json = {"rope_type": "llama3" if params.use_scaled_rope else "default", "rope_theta": theta}
    ours |= {"factor": params.rope_scaling_factor, "high_freq_factor": params.rope_high_freq_factor}
    _agreed(ours | {"partial_rotary_factor": 1}, theirs := rope_of(lent))
    if theta is None or "rope_theta" in theirs:
        return {}
    nested = None if lent.get("rope_scaling") else lent.get("rope_parameters")
    return (
        {"rope_parameters": nested | {"rope_theta": theta}} if type(nested) is dict else {"rope_theta": theta}
    )


def _config(params: Params, lent: Json, vocabulary: int | None) -> Json:
    """What params.json says, with all else from the `lent` config."""
    kind: Any = lent.get("model_type") or ("mistral" if params.hidden_dim else "llama")
    if kind not in tuple(_CLASSES) or (params.sliding_window and kind == "llama"):
        raise PlanError(f"config.json has the model_type {quote(str(kind))}, which this is not: {_REMEDY}")
    ours = {
        "hidden_size": params.dim,
        "num_hidden_layers": params.n_layers,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.kv_heads,
        "head_dim": params.head_size,
        "intermediate_size": params.inner_size,
        "vocab_size": params.vocab_size if params.vocab_size > 0 else vocabulary,
        "rms_norm_eps": params.norm_eps,
        "sliding_window": params.sliding_window,
        "max_position_embeddings": params.max_position_embeddings,
        "tie_word_embeddings": params.tied_embeddings,
    }
    _agreed(_FIXED, lent)
    # Where a config leaves these out, transformers makes up values.
    unset = dict.fromkeys(("bos_token_id", "sliding_window") if kind == "mistral" else ("bos_token_id",))
    config = lent | {key: None for key in unset if key not in lent} | _agreed(ours, lent)
    needed = ("max_position_embeddings", "eos_token_id", "rms_norm_eps")
    lacking = [key for key in needed if config.get(key) is None]
    if params.use_scaled_rope:
        lacking += [f"rope_scaling.{key}" for key in _SCALING if key not in rope_of(lent)]
    if lacking:
        where = f"neither {NATIVE_CONFIG} nor config.json has" if lent else f"{NATIVE_CONFIG} lacks"
        raise PlanError(f"{where} {quote_list(lacking)}, which ckptio does not guess: {_REMEDY}")
    return config | _rope(params, lent) | {"model_type": kind, "architectures": [_CLASSES[kind]]}


def _outdated(model: Model) -> set[str]:
    """The files that would mislead. Llama 3's tokenizer.model is not SentencePiece's, as its name says."""
    lender = model.files.lender
    lent = StoredFolder(lender.repo.folder).among(["tokenizer.json", _TOKENIZER]) if lender else {}
    return {NATIVE_CONFIG, "checklist.chk", *([_TOKENIZER] if list(lent) == ["tokenizer.json"] else [])}


def from_original(model: Model) -> Model:
    """The model as a repo of transformers. Its config, its own or a lent one, has what params.json lacks."""
    params, names = _params(model), name_map(FORMAT.name)
    assert names
    if coded := [
        n for n, node in model.stored.items() if n.endswith(".weight") and node.dtype not in ROUNDED
    ]:
        raise PlanError(
            f"{quote(coded[0])} is {model.stored[coded[0]].dtype}, and the transformers recipe takes only "
            "dense weights: add --dequantize"
        )
    if unknown := [name for name in model.stored if params.shape_of(name, 0) is None]:
        raise PlanError(
            f"a dense model with this {NATIVE_CONFIG} has no {quote_list(unknown, 3)}, so the transformers "
            "recipe has no place for them"
        )
    translate = partial(translated, names=names, to_transformers=True, head_dim=params.head_size)
    embedding = model.stored.get(EMBEDDING)
    vocabulary = embedding.shape[0] if embedding and embedding.shape else None
    config, nodes = _config(params, model.config.value or {}, vocabulary), translate(model.stored).nodes
    if config.get("tie_word_embeddings") and _HEAD in nodes:
        # Only the data could show that a head of its own equals the embedding, so it is kept and used.
        config["tie_word_embeddings"] = is_tied = nodes[_HEAD] == nodes.get(_EMBEDDING)
        nodes = {name: node for name, node in nodes.items() if not (is_tied and name == _HEAD)}
    return replace(
        model,
        stored=nodes,
        unedited=model.unedited and translate(model.unedited).nodes,
        metadata=NO_METADATA,
        files=replace(model.files, dropped=model.files.dropped | _outdated(model)),
    ).with_config(model.config.replaced(with_dtype(config, main_dtype(model))))
