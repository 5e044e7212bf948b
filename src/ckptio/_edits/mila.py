"""A Hugging Face GPT-2 or Llama repo, with the names, layout and metadata that Mila loads."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ckptio._core.dtypes import FLOAT32, DType, as_dtype
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.names import nearest
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._edits.cast import cast
from ckptio._edits.dequantize import refuse_cast_codes
from ckptio._formats.base import Metadata
from ckptio._ops import casting, layout
from ckptio._repo.config import rope_of
from ckptio._repo.model import Model

_BUFFER = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
_GPT2_LAYER = {
    "ln_1": "ln_1",
    "attn.c_attn": "fc_qkv_proj",
    "attn.c_proj": "fc_out_proj",
    "ln_2": "ln_2",
    "mlp.c_fc": "mlp.fc_1",
    "mlp.c_proj": "mlp.fc_2",
}
_LLAMA_LAYER = {
    "rmsn_1": ["input_layernorm"],
    "fc_qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "fc_out_proj": ["self_attn.o_proj"],
    "rmsn_2": ["post_attention_layernorm"],
    "fc_gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "fc_down": ["mlp.down_proj"],
}
# Each setting that changes what transformers computes and that Mila's header lacks, with the values that
# mean what Mila does. transformers ignores the keys that it does not know.
_FIXED: dict[str, dict[str, tuple[object, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu", "gelu_fast", "gelu_pytorch_tanh"),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,)},
}
_FIXED_IN_ALL = {"is_causal": (True,), "sliding_window": (), "auto_map": ({},)}
_PLAIN_ROPE = rope_of({})


class _Repo:
    """The source, with errors that say what the recipe missed."""

    def __init__(self, model: Model, config: dict[str, Any], prefix: str) -> None:
        self.config, self.notes = config, list[Note]()
        # Files saved from the bare model lack the prefix.
        self.unused = {name.removeprefix(prefix): tensor for name, tensor in model.stored.items()}

    def take(self, name: str, *shape: int) -> Node:
        if name not in self.unused:
            hint = nearest(name, self.unused) if self.unused else ""
            raise PlanError(f"the Mila recipe needs the tensor {quote(name)}{hint}")
        tensor = self.unused.pop(name)
        if shape and tensor.shape != shape:
            raise PlanError(
                f"tensor {quote(name)} has the shape {tensor.shape}, but config.json describes {shape}"
            )
        return tensor

    def head(self, embedding: Node, *, tied: bool) -> Node:
        absent = "lm_head.weight" not in self.unused
        return embedding if tied and absent else self.take("lm_head.weight", *embedding.shape)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.config.get(key) or default
        if type(value) is not int or not 0 < value < 1 << 32:
            raise PlanError(f"the Mila recipe needs {quote(key)} in config.json, as a positive integer")
        return value

    def leave_out(self, what: str, subjects: Iterable[str], remedy: str | None = None) -> None:
        text = f"Mila has no place for {what}, so its model would compute something else"
        self.notes.append(noted("recipe-leaves-out", text, subjects, remedy))


def _real(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e300:
        raise PlanError(f"the Mila recipe needs {quote(key)} in config.json as a positive number")
    return float(value)


def _gpt2(repo: _Repo) -> tuple[dict[str, Node], dict[str, Any]]:
    vocabulary, positions, width, layers = map(repo.count, ("vocab_size", "n_positions", "n_embd", "n_layer"))
    tensors = {
        "lenc.wte": repo.take("wte.weight", vocabulary, width),
        "lenc.wpe": repo.take("wpe.weight", positions, width),
    }
    for layer in range(layers):
        for theirs, ours in _GPT2_LAYER.items():
            # GPT-2 stores its matrices as [in, out]. A norm's vector is its own transpose.
            weight = repo.take(f"h.{layer}.{theirs}.weight")
            turned = layout.transpose(weight, tuple(reversed(range(len(weight.shape)))))
            tensors[f"tf_layer_{layer}.{ours}.weight"] = turned
            tensors[f"tf_layer_{layer}.{ours}.bias"] = repo.take(f"h.{layer}.{theirs}.bias")
    tensors |= {f"ln_final.{kind}": repo.take(f"ln_f.{kind}") for kind in ("weight", "bias")}
    tied = repo.config.get("tie_word_embeddings") is not False
    tensors["lm_head.weight"] = repo.head(tensors["lenc.wte"], tied=tied)
    return tensors, {
        "vocab_size": vocabulary,
        "max_seq_length": positions,
        "embedding_dim": width,
        "num_layers": layers,
        "num_heads": repo.count("n_head"),
        "hidden_dim": repo.count("n_inner", 4 * width),
        "use_bias": True,
        "activation": "gelu",
        "norm_type": "layernorm",
        "attention_type": "standard",
        "positional_encoding": "learned",
    }


def _rope_theta(repo: _Repo) -> float:
    rope = rope_of(repo.config)
    theta = rope.pop("rope_theta", 10000.0)
    if changed := {key: value for key, value in rope.items() if value != _PLAIN_ROPE.get(key)}:
        repo.leave_out(f"the config's rope scaling, {quote(json.dumps(changed))}", changed)
    return _real("rope_theta", theta)


def _llama(repo: _Repo) -> tuple[dict[str, Node], dict[str, Any]]:
    if biases := [name for name in repo.unused if name.endswith("_proj.bias")]:
        raise PlanError(f"Mila's Llama has no biases, and this model has {quote_list(biases, 3)}")
    vocabulary, width, layers = map(repo.count, ("vocab_size", "hidden_size", "num_hidden_layers"))
    heads, hidden = repo.count("num_attention_heads"), repo.count("intermediate_size")
    kv_heads, head_dim = repo.count("num_key_value_heads", heads), repo.count("head_dim", width // heads)
    rows = {"self_attn.q_proj": heads * head_dim, "mlp.gate_proj": hidden, "mlp.up_proj": hidden}
    rows |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), kv_heads * head_dim)
    tensors = {"temb.wte": repo.take("embed_tokens.weight", vocabulary, width)}
    for layer in range(layers):
        for ours, theirs in _LLAMA_LAYER.items():
            parts = [
                repo.take(f"layers.{layer}.{name}.weight", *((rows[name], width) if name in rows else ()))
                for name in theirs
            ]
            if len({part.dtype for part in parts}) > 1:
                parts = [casting.cast(ours, part, FLOAT32) for part in parts]
            joined = layout.concat(parts, 0) if len(parts) > 1 else parts[0]
            tensors[f"tf_layer_{layer}.{ours}.weight"] = joined
    tied = repo.config.get("tie_word_embeddings") is True
    tensors["rmsn_final.weight"] = repo.take("norm.weight")
    tensors["lm_head.weight"] = repo.head(tensors["temb.wte"], tied=tied)
    epsilon = _real("rms_norm_eps", repo.config.get("rms_norm_eps", 1e-6))
    return tensors, {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "embedding_dim": width,
        "num_layers": layers,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "hidden_dim": hidden,
        "max_seq_length": repo.count("max_position_embeddings"),
        # Mila's converter writes the one, and its reader looks for the other.
        "norm_eps": epsilon,
        "norm_epsilon": epsilon,
        "rope_theta": _rope_theta(repo),
        "use_bias": False,
        "activation": "silu",
        "norm_type": "rmsnorm",
        "attention_type": "gqa",
        "positional_encoding": "rope",
        "tie_word_embeddings": tied,
    }


_ARCHITECTURES = {"gpt2": (_gpt2, "transformer.", "float32"), "llama": (_llama, "model.", "bfloat16")}


def _repo_name(url: str) -> str:
    """The last part of the path; for a repo on the Hub or in its cache, the repo's own name."""
    return re.split("/|--", re.sub(r"(@|/snapshots/)[0-9a-f]{40}$", "", url))[-1]


def to_mila(model: Model, later_cast: DType | None) -> Model:
    """The model as Mila loads it. Unless a cast is to follow, it gets the architecture's usual dtype."""
    if (config := model.config.value) is None:
        raise PlanError("the Mila recipe needs the model's config.json beside its weights")
    architecture = str(config.get("model_type"))
    if architecture not in _ARCHITECTURES:
        found = f"has the model_type {quote(architecture)}" if "model_type" in config else "has no model_type"
        raise PlanError(
            f"the Mila recipe converts GPT-2 ('gpt2') and Llama ('llama'), and this config {found}"
        )
    refuse_cast_codes(model, "add --dequantize")
    build, prefix, usual = _ARCHITECTURES[architecture]
    repo, dtype = _Repo(model, config, prefix), later_cast or as_dtype(usual)
    tensors, settings = build(repo)
    for key, usual_values in (_FIXED[architecture] | _FIXED_IN_ALL).items():
        if config.get(key) not in (None, *usual_values):
            repo.leave_out(f"the config's {key} of {quote(json.dumps(config[key]))}", [key])
    if unused := [name for name in repo.unused if not _BUFFER.fullmatch(name)]:
        repo.leave_out(quote_list(unused), unused, "if it does not need them, --exclude them")
    name = _repo_name(model.source.folder.url) if model.source else architecture
    name = name.replace(".", "_") if architecture == "llama" else name
    about = {"architecture": architecture, "model_name": name, "dtype": str(dtype)}
    # Labelled as Mila's own, it is written in this order, and into a safetensors file as `mila_config`.
    metadata = Metadata(about | settings, "mila")
    result = replace(model, stored=tensors, metadata=metadata).with_notes(*repo.notes)
    return result if later_cast else cast(result, dtype)
