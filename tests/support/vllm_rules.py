"""How vLLM 0.32 decides which of its modules have codes, to compare with the tensors of a repo.

It builds one module for each group of joined layers and one for all of a layer's experts, and asks the config
about that module alone. A wrong answer is an error, or dense weights cast to codes with no scales.
"""

import re
from collections import defaultdict

_PARTS = {
    "qkv_proj": [("q_proj", "k_proj", "v_proj"), ("query", "key", "value")],
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "fused_qkv_a_proj": [("q_a_proj", "kv_a_proj_with_mqa")],
    "in_proj_qkvz": [("in_proj_qkv", "in_proj_z")],
    "in_proj_ba": [("in_proj_b", "in_proj_a")],
}


def _module(layer, rank, is_base):
    """vLLM's name for the module that a stored layer goes into, and its names for that module's parts."""
    layer = layer.replace(".attention.self.", ".attention.output.").replace(".mamba.", ".mixer.")
    layer = "model." * is_base + layer
    parent, _, last = layer.rpartition(".")
    if ".experts." in layer:
        return layer.partition(".experts.")[0] + ".experts", ()
    if rank == 3:
        return f"{parent}.experts", ()
    for joined, spellings in _PARTS.items():
        for parts in (parts for parts in spellings if last in parts):
            return f"{parent}.{joined}", tuple(f"{parent}.{part}" for part in parts)
    return layer, ()


def _is_spared(settings, module, parts):
    is_fp8 = settings["quant_method"] == "fp8"
    entries = settings["ignored_layers" if is_fp8 else "ignore"]

    def is_listed(name):
        patterns = [entry[3:] for entry in entries if entry.startswith("re:") and not is_fp8]
        return name in entries or any(re.match(pattern, name) for pattern in patterns)

    if module.endswith(".experts"):
        if is_fp8:
            return any(module in entry for entry in entries)
        # For gpt-oss it renames an exact entry, so only a pattern is sure to match.
        entries = [entry for entry in entries if entry.startswith("re:")]
        parts = [f"{module}.0.{part}" for part in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")]
    elif is_listed(module) or not parts:
        return is_listed(module)
    (answer,) = set(map(is_listed, parts))
    return answer


def assert_vllm_agrees(repo):
    settings = repo.config["quantization_config"]
    is_base = repo.config["architectures"][0].endswith("Model")
    coded = defaultdict(set)
    for name, tensor in repo.items():
        layer = re.sub(r"\.weight(_packed)?$", "", name)
        is_weight = tensor.ndim > 1 and not re.search("_scale|bias$|conv", name)
        if is_weight and re.search(r"\.\d+\.", name):
            has_scales = f"{layer}.weight_scale" in repo or f"{layer}.weight_scale_inv" in repo
            coded[_module(layer, tensor.ndim, is_base)].add(has_scales)
    assert coded
    for (module, parts), found in coded.items():
        knows_parts = repo.config["model_type"] != "stablelm"  # It has no `packed_modules_mapping`.
        assert found == {not _is_spared(settings, module, parts if knows_parts else ())}, module
