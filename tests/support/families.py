"""Tiny random models of many families."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

_SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Each token goes to every expert, so that rounding cannot send it to another.
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_ROUTED |= {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
_DEEPSEEK = _ROUTED | _LATENT | {"first_k_dense_replace": 1, "num_hidden_layers": 3, "v_head_dim": 128}
_DEEPSEEK |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DELTA = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
_GRANITE4 = _MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 128}
_TOWER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 8}

FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "llama-narrow": ("LlamaForCausalLM", {"intermediate_size": 192, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2ForCausalLM", {"num_key_value_heads": 1}),
    "qwen3-base": ("Qwen3Model", {"intermediate_size": 144, "head_dim": 64}),
    "gemma3": ("Gemma3ForCausalLM", {"head_dim": 64}),
    "phi3": ("Phi3ForCausalLM", {}),
    "gpt-neox": ("GPTNeoXForCausalLM", {}),
    "stablelm": ("StableLmForCausalLM", {"intermediate_size": 192}),
    "starcoder2": ("Starcoder2ForCausalLM", {}),
    "bert": ("BertModel", {}),
    "bert-masked": ("BertForMaskedLM", {}),
    "granite4": ("GraniteMoeHybridForCausalLM", _GRANITE4 | {"num_local_experts": 0}),
    "granite-moe": ("GraniteMoeForCausalLM", _LOCAL),
    "mixtral": ("MixtralForCausalLM", _LOCAL),
    "mixtral-stacked": ("MixtralForCausalLM", _LOCAL),
    "phimoe": ("PhimoeForCausalLM", _LOCAL),
    "qwen2-moe": ("Qwen2MoeForCausalLM", _EXPERTS | {"shared_expert_intermediate_size": 128}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", _EXPERTS),
    "qwen3-moe-stacked": ("Qwen3MoeForCausalLM", _EXPERTS),
    "qwen3-next": ("Qwen3NextForCausalLM", _EXPERTS | _DELTA | {"shared_expert_intermediate_size": 128}),
    "qwen3.5": ("Qwen3_5ForCausalLM", _DELTA),
    "olmoe": ("OlmoeForCausalLM", {"num_experts": 2, "num_experts_per_tok": 2}),
    "glm4-moe": ("Glm4MoeForCausalLM", _ROUTED | {"first_k_dense_replace": 0, "head_dim": 64}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", _DEEPSEEK),
    "deepseek-v3-stacked": ("DeepseekV3ForCausalLM", _DEEPSEEK),
    "gpt-oss": ("GptOssForCausalLM", _LOCAL | {"head_dim": 64}),
    "llama4": ("Llama4ForCausalLM", _LOCAL | {"head_dim": 64, "intermediate_size_mlp": 256}),
    "llava": ("LlavaForConditionalGeneration", {"vision_config": _TOWER}),
}
"""The class of each, and its settings beyond the common sizes. All are wide enough for every scheme."""
_TASKS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def save_family(name, folder):
    """Save the model as transformers does, or as it is in memory if its name ends in `-stacked`."""
    kind, settings = getattr(transformers, FAMILIES[name][0]), FAMILIES[name][1]
    sizes = {"text_config": dict(_SIZES)} if "vision_config" in settings else _SIZES
    torch.manual_seed(0)
    model = kind._from_config(kind.config_class(**sizes | settings), dtype=torch.bfloat16).eval()
    model.save_pretrained(folder, save_original_format=not name.endswith("-stacked"))
    return model


def _settings(config, sizes):
    settings = {key: sizes[key] for key in inspect.signature(type(config)).parameters if key in sizes}
    for key, inner in vars(config).items():
        if isinstance(inner, transformers.PreTrainedConfig):
            settings[key] = {"model_type": inner.model_type, **_settings(inner, sizes)}
    return settings


def of_every_type(keys_by_size, most_parameters, **options):
    """One model of each type whose sizes have the usual names."""
    sizes, names = {key: size for size, keys in keys_by_size.items() for key in keys.split()}, {}
    for task in reversed(_TASKS):
        names |= getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    for model_type, name in sorted(names.items()):
        try:
            kind = getattr(transformers, name)
            config = kind.config_class(**_settings(kind.config_class(), sizes))
            with torch.device("meta"):
                is_tiny = kind(config).num_parameters() < most_parameters
            if is_tiny and config.model_type == model_type:
                torch.manual_seed(0)
                yield kind._from_config(config, **options)
        except Exception:
            continue
