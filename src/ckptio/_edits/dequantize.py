"""Turning a quantised model into the dense one."""

from dataclasses import replace

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Map, Node
from ckptio._edits.experts import LLAMA4, as_llama4_has_them
from ckptio._ops import casting
from ckptio._quant.scheme import FILES, METADATA_KEYS, METHODS, without_scheme
from ckptio._quant.settings import unknown_setting
from ckptio._quant.values import why_unreadable
from ckptio._quant.weights import CODE_DTYPES, is_unused, stray_scales
from ckptio._repo.model import Files, Model
from ckptio._repo.module_names import model_types


def refuse_cast_codes(model: Model, remedy: str) -> None:
    """Refuse a model that says it is quantised, or in which a cast has changed codes or scales."""
    cast = {node.inputs[0] for node in model.stored.values() if type(node) is Map and node.op == "cast"}
    found = [(scheme.method, f"see {scheme.file}") for scheme in model.schemes]
    weights = (weight for each in model.scales for weight in each.weights.values())
    for weight in weights if cast and not found else ():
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


def as_dense(model: Model, values: dict[str, Node]) -> Model:
    """The model with these values for its tensors, and with no word of a scheme in its config or files."""
    schemes, model = model.schemes, replace(model, untouched={}) if model.untouched else model
    if not schemes and not model.quantized:
        return model.with_tensors(values)
    for why in filter(None, map(why_unreadable, values.values())):
        raise PlanError(why)
    for scheme in (scheme for scheme in schemes if scheme.method not in METHODS):
        codes = [name for name, node in values.items() if node.dtype in CODE_DTYPES] or list(values)
        raise PlanError(
            f"cannot dequantize {quote_list(codes, 1)}: ckptio does not read the method "
            f"{quote(scheme.method)} (see {scheme.file})"
        )
    # Each quantised weight has checked the settings. A model that has none may still need what they ask for.
    for problem in () if model.quantized else filter(None, map(unknown_setting, schemes)):
        raise PlanError(f"cannot dequantize: {problem}")
    if strays := list(stray_scales(values)):
        raise PlanError(f"cannot dequantize: {quote_list(strays)} has no quantised weight that ckptio knows")
    kept = {name: node for name, node in values.items() if not is_unused(name, node, schemes)}
    return without_schemes(replace(model, stored=kept, scales=()))


def without_schemes(model: Model) -> Model:
    dense = replace(model, files=Files(dropped=frozenset(FILES)).after(model.files))
    metadata = {key: value for key, value in model.metadata.values.items() if key not in METADATA_KEYS}
    return dense.with_configs_edited(without_scheme).with_metadata(metadata)


def dense(model: Model) -> Model:
    """The model that stores just what the user sees of this one."""
    nodes = model.values.nodes()
    return model if nodes is model.stored else as_dense(model, nodes)


def restacked(model: Model) -> Model:
    """A Llama 4 that was quantised and is dense again, with its experts as a dense one has them."""
    if (
        not model.files.dropped
        or LLAMA4.isdisjoint(model_types(model.config.readable or {}))
        or model.schemes
    ):
        return model
    return model.with_tensors(as_llama4_has_them(model.stored))


def dequantized(model: Model, dtype: DType | None, *, may_unround: bool = False) -> Model:
    """The dense model in `dtype`. With None, weights get the model's own type, and GGUF's blocks float32.

    With `may_unround`, a merge that follows starts from the values as they were before that rounding.
    """
    values, stored, unrounded = model.weights, {}, dict[Node, Node]()
    if model.schemes or model.quantized:
        for _, component, _ in model.parts():
            _ = component.config.value  # a damaged config, which opening overlooks, is the cause to name here
        if model.dtype:
            refuse_cast_codes(model, "dequantize it before the cast")
    for name in values:
        if weight := values.weight(name):
            exact = values.exact(name)
            stored[name] = node = casting.cast(name, exact, dtype or weight.described()[0])
            unrounded |= {node: exact} if may_unround else {}
        else:
            stored[name] = casting.dequantized(name, values.codes(name), dtype or FLOAT32)
    return restacked(as_dense(replace(model, unrounded=unrounded) if unrounded else model, stored))
