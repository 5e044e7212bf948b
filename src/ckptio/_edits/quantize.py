"""`--quantize`: a model's linear layers as codes and scales, with the config that its loaders need."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import DTYPES, FLOAT32
from ckptio._core.errors import ArgumentError, PlanError, quote_list
from ckptio._core.names import matching
from ckptio._core.nodes import Map, Node, Stored
from ckptio._core.notes import Note, noted
from ckptio._core.sizes import counted
from ckptio._edits import linear_layers
from ckptio._edits.dequantize import refuse_quantized
from ckptio._edits.experts import split_experts
from ckptio._ops import casting
from ckptio._ops.model_ops import ROUNDED, groups
from ckptio._repo.float32 import float32_names
from ckptio._repo.model import Model

_MISFIT, _KEPT = "a shape that does not fit", "named by --keep"


def _compressed_tensors(
    format: str, weights: dict[str, Any], inputs: Any = None
) -> Callable[[list[str]], Any]:
    group = {"targets": ["Linear"], "format": format, "input_activations": inputs, "output_activations": None}
    group["weights"] = weights | {"symmetric": True, "dynamic": False}

    def config(spared: list[str]) -> dict[str, Any]:
        # Loaders move a tower under another prefix than it has on disk.
        towers = {match[1] for name in spared if (match := linear_layers.TOWER.search(name))}
        return {
            "quant_method": "compressed-tensors",
            "format": format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": [*spared, *(rf"re:(.*\.)?{tower}\." for tower in sorted(towers))],
        }

    return config


def _block_fp8(spared: list[str]) -> dict[str, Any]:
    settings = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    # vLLM reads the first list, and transformers the second.
    return {"quant_method": "fp8", **settings, "ignored_layers": spared, "modules_to_not_convert": spared}


class _Quantizer(NamedTuple):
    bits: int
    """0 for float8."""
    block: tuple[int, int]
    """The rows and columns that share a scale, where 0 means all."""
    limit: float
    """What a block's largest magnitude is mapped to. llm-compressor takes half of the integers' range."""
    config: Callable[[list[str]], dict[str, Any]]
    scale_name: str = "weight_scale"


_FLOAT8 = {"type": "float", "num_bits": 8}
_EACH_TOKEN = _FLOAT8 | {"strategy": "token", "symmetric": True, "dynamic": True}
_CHANNEL, _GROUP = {"strategy": "channel"}, {"strategy": "group", "group_size": 128}
SCHEMES = {
    "fp8": _Quantizer(
        0, (1, 0), 448, _compressed_tensors("float-quantized", _FLOAT8 | _CHANNEL, _EACH_TOKEN)
    ),
    "fp8-block": _Quantizer(0, (128, 128), 448, _block_fp8, "weight_scale_inv"),
    "int8": _Quantizer(
        8, (1, 0), 127.5, _compressed_tensors("pack-quantized", {"type": "int", "num_bits": 8} | _CHANNEL)
    ),
    "int4": _Quantizer(
        4, (1, 128), 7.5, _compressed_tensors("pack-quantized", {"type": "int", "num_bits": 4} | _GROUP)
    ),
}


def scheme_named(name: str) -> _Quantizer:
    if name not in SCHEMES:
        raise ArgumentError(f"{name!r} is not a scheme that ckptio writes: choose from {', '.join(SCHEMES)}")
    return SCHEMES[name]


def _fits(node: Node, scheme: _Quantizer) -> bool:
    """transformers misreads a partial block."""
    is_whole = all(not size or not extent % size for extent, size in zip(node.shape, scheme.block))
    return is_whole and node.count > 0 and not node.shape[1] * scheme.bits % 32


def _tensors(module: str, weight: Node, scheme: _Quantizer) -> Iterator[tuple[str, Node]]:
    """The scales follow the codes, so that both come from one pass over the weight."""
    weight = weight if weight.dtype in ROUNDED else casting.cast(module, weight, FLOAT32)
    (rows, columns), bits = weight.shape, scheme.bits
    # compressed-tensors loads scales in the model's type, so the codes must be made for those.
    dtype = FLOAT32 if scheme.config is _block_fp8 else weight.dtype
    grid = tuple(map(groups, weight.shape, scheme.block))
    scale = Map(dtype, grid, "block_scale", (weight,), (*scheme.block, int(2 * scheme.limit)))
    kind, shape = ("int32", (rows, columns * bits // 32)) if bits else ("float8_e4m3fn", weight.shape)
    codes = Map(DTYPES[kind], shape, "quantize", (weight, scale), (bits,))
    yield f"{module}.weight{'_packed' * bool(bits)}", codes
    yield f"{module}.{scheme.scale_name}", scale
    if bits:
        data = rows.to_bytes(8, "little") + columns.to_bytes(8, "little")
        yield f"{module}.weight_shape", Stored(DTYPES["int64"], (2,), Memory(data), 0)


def _spared(model: Model, scheme: _Quantizer, kept: set[str]) -> dict[str, str | None]:
    """Each matrix, with the reason to leave it as it is, if any."""
    roles, precise = dict(linear_layers.matrices(model.stored)), float32_names(model, DTYPES["float16"])
    layers = [name for name, role in roles.items() if role is None]
    unknown = [
        n for n, role in roles.items() if role == linear_layers.UNKNOWN and linear_layers.is_in_block(n)
    ]
    if sum(model.stored[name].count for name in layers) <= sum(model.stored[name].count for name in unknown):
        example = f", such as {quote_list(unknown, 2)}," if unknown else ""
        raise PlanError(
            f"cannot tell from the names{example} which tensors are the weights of linear layers: ckptio "
            "quantises models that have transformers' usual names, such as 'layers.0.self_attn.q_proj.weight'"
        )
    misfits = {linear_layers.fused_with(name) for name in layers if not _fits(model.stored[name], scheme)}
    for name in layers:
        reasons = {_KEPT: name in kept, "needs float32": name in precise}
        reasons[_MISFIT] = linear_layers.fused_with(name) in misfits
        roles[name] = next((reason for reason, applies in reasons.items() if applies), None)
    return roles


def _notes(name: str, roles: Mapping[str, str | None], stacked: list[str]) -> Iterator[Note]:
    chosen = {linear_layers.fused_with(each) for each, role in roles.items() if role is None}
    by_role: dict[str, list[str]] = {}
    for each, role in roles.items():
        if role:
            by_role.setdefault(role, []).append(each)
    if by_role:
        listed = "; ".join(f"{quote_list(names, 3)} ({role})" for role, names in by_role.items())
        spared = [each for names in by_role.values() for each in names]
        yield noted("quantize-spares", f"{name} spares {counted(len(spared), 'weight')}: {listed}", spared)
    if parted := [each for each in by_role.get(_KEPT, ()) if linear_layers.fused_with(each) in chosen]:
        text = (
            f"vLLM joins {quote_list(parted, 1)} with layers that are quantised, and needs all of them kept"
        )
        yield noted("fused-layers-parted", text, parted)
    if not chosen:
        text = f"no linear layer is left for {name} to quantise, so the model is as large as it was"
        yield noted("nothing-quantized", text)
    if stacked:
        text = f"{name} spares the experts {quote_list(stacked, 2)}, whose loaders want them stacked"
        yield noted("experts-not-quantized", text, stacked)


def _with_scheme(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    return config | {"quantization_config": settings}


def quantized(model: Model, name: str, keep: str | Iterable[str]) -> Model:
    scheme = scheme_named(name)
    if model.is_pipeline:
        raise PlanError("a pipeline cannot be quantised whole: choose one component with --subtree")
    refuse_quantized(model, "the model", "quantise it anew")
    kept = matching(keep, model.stored)
    nodes, stacked = split_experts(model.stored, kept)
    model = model.with_tensors(nodes)
    roles, result = _spared(model, scheme, kept), dict[str, Node]()
    for each, node in nodes.items():
        is_chosen = each in roles and roles[each] is None
        result.update(_tensors(each.removesuffix(".weight"), node, scheme) if is_chosen else [(each, node)])
    # A head that is tied to the embedding has no tensor, but is a linear layer all the same.
    spared = [each.removesuffix(".weight") for each, role in roles.items() if role]
    spared += [each.rpartition(".")[0] for each in stacked]
    settings = scheme.config(list(dict.fromkeys([*spared, "lm_head"])))
    config = model.config.edited(partial(_with_scheme, settings=settings), required=True)
    model = replace(model, stored=result, dtype=None, scales=()).with_config(config)
    return model.with_notes(*_notes(name, roles, stacked))
