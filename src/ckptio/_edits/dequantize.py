"""Turning a quantised model into the dense one."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from ckptio._core.dtypes import FLOAT32, DType, as_dtype
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Map, Node
from ckptio._edits.experts import LLAMA4, as_llama4_has_them
from ckptio._ops import casting
from ckptio._quant.scheme import FILES, METADATA_KEYS, METHODS, dtype_in, without_scheme
from ckptio._quant.settings import unknown_setting
from ckptio._quant.weights import CODE_DTYPES, all_weights, stray_scales
from ckptio._repo.model import Component, Files, Model
from ckptio._repo.module_names import model_types


def refuse_cast_codes(model: Model, remedy: str) -> None:
    """Refuse a model that says it is quantised, or in which a cast has changed codes or scales."""
    cast = {node.inputs[0] for node in model.stored.values() if type(node) is Map and node.op == "cast"}
    found = [(scheme.method, f"see {scheme.file}") for scheme in model.schemes]
    for weight in all_weights(model.scales).values() if cast and not found else ():
        if weight.codes in cast or not cast.isdisjoint(weight.parts.values()):
            found.append((weight.method, f"it has {quote_list(list(weight.parts))}"))
    for method, evidence in found[:1]:
        raise PlanError(
            f"the model is quantised with {quote(method)} ({evidence}), and a cast would part the weights "
            f"from their scales: {remedy}"
        )


def refuse_quantized(model: Model, name: str, purpose: str) -> None:
    """Refuse a model that has codes or blocks, for an edit that needs its values."""
    blocks = (node.dtype for node in model.stored.values() if node.dtype.block > 1)
    if method := model.quantization or next(blocks, None):
        raise PlanError(f"{name} is already quantised, with {quote(method)}: add --dequantize to {purpose}")


def _own_dtype(component: Component, nodes: Mapping[str, Node]) -> DType:
    """The type that the config names, or else that of most other tensors."""
    others = Counter(node.dtype for node in nodes.values() if node.dtype in ("bfloat16", "float16"))
    commonest = max(others, key=others.__getitem__, default=FLOAT32)
    return as_dtype(dtype_in(component.config.readable) or commonest)


def dequantized(model: Model, dtype: DType | None) -> Model:
    """The dense model in `dtype`. With None, weights get the model's own type, and GGUF's blocks float32."""
    blocks, schemes = dtype or FLOAT32, model.schemes
    if not schemes and not model.quantized:
        plain = {name: casting.dequantized(name, node, blocks) for name, node in model.stored.items()}
        return model.with_tensors(plain)
    types: dict[str, DType] = {}
    for prefix, component, nodes in model.parts():
        _ = component.config.value  # a damaged config, which opening overlooks, is the cause to name here
        types |= dict.fromkeys((prefix + name for name in nodes), dtype or _own_dtype(component, nodes))
    if model.dtype:
        refuse_cast_codes(model, "dequantize it before the cast")
    stored = {
        name: casting.cast(weight.name, weight.values, types[weight.name])
        if weight.quantized
        else casting.dequantized(name, weight.stored, blocks)
        for name, weight in model.weights.items()
    }
    for scheme in (scheme for scheme in schemes if scheme.method not in METHODS):
        codes = [name for name, node in stored.items() if node.dtype in CODE_DTYPES] or list(stored)
        raise PlanError(
            f"cannot dequantize {quote_list(codes, 1)}: ckptio does not read the method "
            f"{quote(scheme.method)} (see {scheme.file})"
        )
    # Each quantised weight has checked the settings. A model that has none may still need what they ask for.
    for problem in () if model.quantized else filter(None, map(unknown_setting, schemes)):
        raise PlanError(f"cannot dequantize: {problem}")
    if strays := list(stray_scales(stored)):
        raise PlanError(f"cannot dequantize: {quote_list(strays)} has no quantised weight that ckptio knows")
    if not LLAMA4.isdisjoint(model_types(model.config.readable or {})):
        stored = as_llama4_has_them(stored)
    dense = replace(model, stored=stored, scales=(), files=Files(dropped=frozenset(FILES)).after(model.files))
    metadata = {key: value for key, value in model.metadata.values.items() if key not in METADATA_KEYS}
    return dense.with_configs_edited(without_scheme).with_metadata(metadata)
