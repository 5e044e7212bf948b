"""The settings that each method may have. Any other that is set could change what the codes mean.

A key is listed if a layout reads it, or if it cannot matter to the dense weight: it tells how the codes were
found, which layers have them, which kernel is to run, or how activations are rounded.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ckptio._core.errors import quote
from ckptio._quant.scheme import COMFY, Scheme, scheme_in

Rule = None | tuple[Any, ...] | Mapping[str, "Rule"]
"""Any value; one of these values; or a section with these keys, where "*" stands for a name."""
_MOST_SHOWN = 6


def _any(*lines: str) -> dict[str, Rule]:
    return dict.fromkeys(" ".join(lines).split())


_COMMON = _any(
    "quant_method dequantize producer provider transformers_version",
    "modules_to_not_convert modules_to_convert ignored_layers ignore exclude_modules lm_head",
    "kv_cache_scheme kv_cache_quant_algo",
)
# auto-round adds its own arguments to each format that it exports.
_AUTO_ROUND = _any(
    "autoround_version amp batch_size dataset iters lr minmax_lr nsamples n_samples seqlen train_bs",
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input model_free",
    "gradient_accumulate_steps low_gpu_mem_usage scale_dtype supported_types",
    "block_name_to_quantize to_quant_block_names quant_block_list",
    "act_bits act_data_type act_dynamic act_group_size act_sym",
    "static_kv_dtype static_kv_granularity static_attention_dtype static_attention_granularity",
)

_FP8: dict[str, Rule] = {
    **_AUTO_ROUND,
    **_any("group_size sym packing_format"),
    "extra_config": {"*": _AUTO_ROUND | _any("bits group_size sym data_type")},
    # GPTQModel's. It also sets `weight_scale_semantics`, which is left out since those scales divide.
    **_any("method pack_dtype meta weight_scale_method"),
    **dict.fromkeys(("format", "checkpoint_format"), ("float8_e4m3fn", "float8_e5m2")),
    "bits": (8,),
    "data_type": ("fp", "fp8", "fp8_sym"),
    **_any(
        "weight_block_size activation_scheme activation_scale_ub",
        "weight_per_tensor act_per_tensor per_tensor is_checkpoint_fp8_serialized",
        # Mistral's params.json.
        "qscheme_act qdynamic_act qscheme_weight block_size_in block_size_out use_ue8m0_for_qscales",
        "quantize_kv_a",
    ),
    "fmt": ("e4m3", "e4m3fn", "e5m2", "float8_e4m3fn"),
    "scale_fmt": ("float", "float32", "ue8m0"),
    "expert_dtype": ("fp8", "fp4"),
    "qformat_weight": ("fp8_e4m3",),
}

_ARGUMENTS = _any(
    "num_bits type symmetric strategy group_size block_structure actorder",
    "dynamic scale_dtype zp_dtype observer observer_kwargs",
)
_GROUP = _any("targets format") | dict.fromkeys(
    ("weights", "input_activations", "output_activations"), _ARGUMENTS
)
_SPARSITY = _any("targets ignore global_sparsity sparsity_structure registry_requires_subclass")
_COMPRESSED_TENSORS: dict[str, Rule] = {
    **_any(
        "format version quantization_status global_compression_ratio",
        "run_compressed use_optimized_inference attention_input_activations",
    ),
    "config_groups": {"*": _GROUP},
    "sparsity_config": _SPARSITY | {"format": ("dense",)},
}
_MODELOPT: dict[str, Rule] = {
    **_any(
        "quant_algo quant_type quant_library group_size",
        "kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported",
    ),
    "config_groups": {"*": _GROUP},
    "quantized_layers": {"*": _any("quant_algo group_size")},
}

_GPTQ_LAYER = _any(
    "bits group_size sym desc_act static_groups act_group_aware true_sequential",
    "damp_percent damp_auto_increment mse gptaq foem hessian fallback",
)
_PACKED: dict[str, Rule] = {
    **_GPTQ_LAYER,
    **_AUTO_ROUND,
    # The arguments of transformers, past and present, and of AutoGPTQ and GPTQModel.
    **_any(
        "tokenizer model_seqlen pad_token_id max_input_length cache_block_outputs",
        "module_name_preceding_first_block modules_in_block_to_quantize",
        "use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse",
        "model_name_or_path model_file_base_name w_bit q_group_size meta activation backend",
    ),
    "dynamic": {"*": _GPTQ_LAYER},
    "data_type": ("int", "int_sym", "int_asym"),
    "pack_dtype": ("int32",),
}
_GPTQ = _PACKED | {"method": ("gptq",)} | dict.fromkeys(("format", "checkpoint_format"), ("gptq", "gptq_v2"))
_AWQ = _PACKED | {"method": ("awq",), "zero_point": None}
_AWQ |= dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))

_BITSANDBYTES = _any(
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit",
    "bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant",
    "llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules llm_int8_threshold",
)
_MLX_LAYER = _any("bits group_size mode")

# Its MXFP8 and NVFP4 have their scales in a GPU's tiled order, and `convrot` turns a layer's input.
_COMFY_LAYER = _any("full_precision_matrix_mult group_size orig_dtype orig_shape") | {
    "format": ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "float8_e4m3fn_blockwise")
}

_RULES: dict[str, dict[str, Rule]] = {
    "fp8": _FP8,
    "mxfp8": _FP8 | {"is_checkpoint_mxfp8_serialized": None, "group_size": (32,)},
    "fbgemm_fp8": _FP8,
    "modelopt": _MODELOPT,
    "compressed-tensors": _COMPRESSED_TENSORS,
    "mxfp4": {},
    "gptq": _GPTQ,
    "awq": _AWQ,
    "bitsandbytes": _BITSANDBYTES,
    "mlx": _MLX_LAYER | _any("output embed_tokens wte") | {"*": _MLX_LAYER},
    COMFY: {"format_version": None, "layers": {"*": _COMFY_LAYER}},
}


def _unknown(section: Mapping[str, Any], rules: Mapping[str, Rule]) -> Iterator[tuple[str, object]]:
    """The settings that are set and that the rules do not allow, by their paths."""
    for key, value in section.items():
        rule = rules.get(key, rules.get("*", ()))
        # A module's own entry may just say that it is quantised like the rest.
        if not value or rule is None or (value is True and "." in key and "*" in rules):
            continue
        if isinstance(rule, tuple):
            if (value.lower() if isinstance(value, str) else value) not in rule:
                yield key, value
        elif isinstance(value, dict):
            yield from ((f"{key}.{path}", each) for path, each in _unknown(value, rule))
        else:
            yield key, value


def unknown_setting(scheme: Scheme, method: str | None = None) -> str | None:
    """What is wrong with the scheme's settings, if anything. A nameless one is taken to be of `method`."""
    rules = _RULES.get(scheme.method, _RULES.get(method or ""))
    found = islice(_unknown(scheme.settings, _COMMON | rules), _MOST_SHOWN) if rules is not None else ()
    listed = ", ".join(f"{quote(path)[1:-1]} = {str(value)[:80]!r}" for path, value in found)
    return f"ckptio does not read the variant with {listed} (see {scheme.file})" if listed else None


def _section(text: object) -> Mapping[str, Any]:
    """The JSON object in a text. Whatever else it is becomes a setting that no method has."""
    try:
        value = json.loads(text) if isinstance(text, str | bytes) else text
    except (ValueError, RecursionError):
        value = text
    return value if isinstance(value, dict) else {"damaged JSON": str(text)}


def comfy_marker(name: str, data: bytes) -> Scheme:
    """What a layer's `comfy_quant` tensor says of it."""
    return Scheme(COMFY, {"layers": {name.rpartition(".")[0]: _section(data.rstrip(b"\0"))}}, quote(name))


def schemes_in_metadata(metadata: Mapping[str, Any]) -> Iterator[Scheme]:
    """What a lone file says of itself, as ComfyUI and diffusers write it."""
    if text := metadata.get("_quantization_metadata"):
        settings = _section(text)
        if isinstance(layers := settings.get("layers"), dict):  # At first an entry was only a format's name.
            layers = {name: {"format": v} if isinstance(v, str) else v for name, v in layers.items()}
        yield Scheme(COMFY, {**settings, "layers": layers}, "_quantization_metadata in the file's header")
    if text := metadata.get("quantization_config"):
        yield from filter(None, [scheme_in({"quantization_config": _section(text)}, "the file's header")])
