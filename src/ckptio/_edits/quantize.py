"""`--quantize`: a model's linear layers as codes and scales, with the config that its loaders need."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import DTYPES, FLOAT32
from ckptio._core.errors import ArgumentError, PlanError, quote_list
from ckptio._core.names import matching
from ckptio._core.nodes import Map, Node, Stored
from ckptio._core.notes import Note, noted
from ckptio._core.options import GROUP_SIZES, as_group_size
from ckptio._core.sizes import counted
from ckptio._edits import experts, linear_layers
from ckptio._edits.dequantize import refuse_quantized
from ckptio._edits.family import ModelFamily
from ckptio._edits.llama_cpp.blocks import in_blocks
from ckptio._edits.sparing import BESIDE_DENSE, STACKED, Candidates, Chosen, Roles
from ckptio._ops import casting
from ckptio._ops.model_ops import ROUNDED, groups, quantized_share
from ckptio._repo.model import Model


class _Quantizer(NamedTuple):
    bits: int
    """0 for float8."""
    block: tuple[int, int]
    """The rows and columns that share a scale, where 0 means all."""
    limit: float
    """What a block's largest magnitude is mapped to. llm-compressor takes half of the integers' range."""
    format: str | None
    """compressed-tensors' name for it, or None for the method `fp8`."""


SCHEMES = {
    "fp8": _Quantizer(0, (1, 0), 448, "float-quantized"),
    "fp8-block": _Quantizer(0, (128, 128), 448, None),
    "int8": _Quantizer(8, (1, 0), 127.5, "pack-quantized"),
    "int4": _Quantizer(4, (1, 128), 7.5, "pack-quantized"),
}
IN_BLOCKS = "q8_0"
"""The scheme of llama.cpp, whose scales are inside its tensors."""


def scheme_named(name: str) -> _Quantizer | None:
    """None for `IN_BLOCKS`, which llama.cpp spells in either case."""
    if name not in SCHEMES and str(name).lower() != IN_BLOCKS:
        choices = ", ".join([*SCHEMES, IN_BLOCKS])
        raise ArgumentError(f"{name!r} is not a scheme that ckptio writes: choose from {choices}")
    return SCHEMES.get(name)


def _fits(node: Node, scheme: _Quantizer) -> bool:
    """transformers misreads a partial block."""
    is_whole = all(not size or not extent % size for extent, size in zip(node.shape, scheme.block))
    return is_whole and node.count > 0 and not node.shape[1] * scheme.bits % 32


def _tensors(module: str, weight: Node, scheme: _Quantizer) -> Iterator[tuple[str, Node]]:
    """The scales follow the codes, so that both come from one pass over the weight."""
    weight = weight if weight.dtype in ROUNDED else casting.cast(module, weight, FLOAT32)
    (rows, columns), bits = weight.shape, scheme.bits
    # compressed-tensors loads scales in the model's type, so the codes must be made for those.
    dtype = weight.dtype if scheme.format else FLOAT32
    grid = tuple(map(groups, weight.shape, scheme.block))
    scale = Map(dtype, grid, "block_scale", (weight,), (*scheme.block, int(2 * scheme.limit)))
    kind, shape = ("int32", (rows, columns * bits // 32)) if bits else ("float8_e4m3fn", weight.shape)
    codes = Map(DTYPES[kind], shape, "quantize", (weight, scale), (bits,))
    yield f"{module}.weight{'_packed' * bool(bits)}", codes
    yield f"{module}.weight_scale{'' if scheme.format else '_inv'}", scale
    if bits:
        data = rows.to_bytes(8, "little") + columns.to_bytes(8, "little")
        yield f"{module}.weight_shape", Stored(DTYPES["int64"], (2,), Memory(data), 0)


def _with_group_size(scheme: _Quantizer, size: int | None, weights: list[Node]) -> _Quantizer:
    """By default, the largest groups that leave out no more weights than the smallest do."""
    choices = [scheme._replace(block=(1, each)) for each in ([size] if size else GROUP_SIZES)]
    shapes = {node.shape: node for node in weights}.values()
    return max(choices, key=lambda choice: sum(_fits(node, choice) for node in shapes))


def _config_group(scheme: _Quantizer, target: str) -> dict[str, Any]:
    kind = {"type": "int" if scheme.bits else "float", "num_bits": scheme.bits or 8}
    size = scheme.block[1]
    strategy = {"strategy": "group", "group_size": size} if size else {"strategy": "channel"}
    each_token = kind | {"strategy": "token", "symmetric": True, "dynamic": True}
    return {
        "targets": [target],
        "format": scheme.format,
        "input_activations": None if scheme.bits else each_token,
        "output_activations": None,
        "weights": kind | strategy | {"symmetric": True, "dynamic": False},
    }


def _settings(scheme: _Quantizer, choice: Chosen, family: ModelFamily) -> dict[str, Any]:
    """The `quantization_config`, which lists all that is dense under every name that a loader asks about."""
    spared = [name for name, role in choice.roles.items() if role]
    stacks = experts.stacks_in(choice.nodes)
    apart = {name: module for name in spared if (module := experts.module_of_expert(name))}
    layers = (name.removesuffix(".weight") for name in spared if name not in stacks and name not in apart)
    mixtures = list(family.names_of(dict.fromkeys([*stacks.values(), *apart.values()]), choice.nodes))
    names = [*family.names_of(layers, choice.nodes), *family.unstored(choice.nodes), *mixtures]
    names = list(dict.fromkeys([*names, *(name.removesuffix(".weight") for name in apart)]))
    if not scheme.format:
        settings = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(scheme.block)}
        # vLLM reads the first list, and transformers the second, in which "" would match every module.
        lists = {"ignored_layers": names, "modules_to_not_convert": list(filter(None, names))}
        return {"quant_method": "fp8", **settings, **lists}
    # Loaders move a tower under another prefix, and vLLM asks about experts' layers that no file may have.
    towers = sorted({match[1] for name in spared if (match := linear_layers.TOWER.search(name))})
    patterns = [rf"re:(.*\.)?{re.escape(module)}\." for module in (*towers, *mixtures)]
    config_groups = {"group_0": _config_group(scheme, "Linear")}
    if scheme.bits and apart and family.expert_block:
        # transformers drops the dense matrices of experts whose group is packed, and keeps them if it is FP8.
        # All of this group's targets are ignored, so it has no other effect.
        config_groups["dense_experts"] = _config_group(SCHEMES["fp8"], r"re:.*\.experts\.\d+\.")
    return {
        "quant_method": "compressed-tensors",
        "format": scheme.format,
        "quantization_status": "compressed",
        "config_groups": config_groups,
        "ignore": [*names, *patterns],
    }


def _notes(name: str, roles: Roles, result: Mapping[str, Node]) -> Iterator[Note]:
    by_role: dict[str, list[str]] = {}
    for each, role in roles.items():
        if role:
            by_role.setdefault(role, []).append(each)
    share = quantized_share(result.values()) or 0
    if spared := [each for names in by_role.values() for each in names]:
        listed = "; ".join(f"{quote_list(names, 3)} ({role})" for role, names in by_role.items())
        text = f"{name} quantises {share:.1%} of the bytes, and spares {counted(len(spared), 'weight')}"
        yield noted("quantize-spares", f"{text}: {listed}", spared)
    if not share:
        text = f"no linear layer is left for {name} to quantise, so the model is as large as it was"
        yield noted("nothing-quantized", text)
    if dense := [*by_role.get(STACKED, ()), *by_role.get(BESIDE_DENSE, ())]:
        text = f"{name} leaves the experts {quote_list(dense, 2)} dense, since no layout of their codes"
        yield noted("experts-not-quantized", f"{text} suits both transformers and vLLM", dense)


def _with_scheme(config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    return config | {"quantization_config": settings}


def quantized(model: Model, name: str, keep: str | Iterable[str], group_size: int | None = None) -> Model:
    scheme, size = scheme_named(name), None if group_size is None else as_group_size(group_size)
    if size and name != "int4":
        raise ArgumentError("group_size is for int4: no other scheme has groups")
    if model.is_pipeline:
        raise PlanError("a pipeline cannot be quantised whole: choose one component with --subtree")
    refuse_quantized(model, "the model", "quantise it anew")
    kept, notes = matching(keep, model.stored), tuple(n for n in model.notes if n.code != "made-dense")
    model = replace(model, notes=notes)
    if scheme is None:
        return in_blocks(model, kept)
    family = ModelFamily(model.config.readable or {})
    candidates = Candidates(model, family, kept, is_compressed_tensors=bool(scheme.format))
    if name not in family.schemes:
        text = f"transformers fails to load or run this type of model in {name}"
        remedy = f"choose {' or '.join(family.schemes)}" if family.schemes else None
        model = model.with_notes(noted("scheme-not-loadable", text, remedy=remedy))
    if name == "int4":
        scheme = _with_group_size(scheme, size, candidates.weights)
        name = f"int4 in groups of {scheme.block[1]}"
    choice = candidates.chosen(partial(_fits, scheme=scheme), is_packed=bool(scheme.bits))
    result: dict[str, Node] = {}
    for each, node in choice.nodes.items():
        is_chosen = each in choice.roles and choice.roles[each] is None
        result.update(_tensors(each.removesuffix(".weight"), node, scheme) if is_chosen else [(each, node)])
    settings = _settings(scheme, choice, family)
    config = model.config.edited(partial(_with_scheme, settings=settings), required=True)
    model = replace(model, stored=result, dtype=None, scales=()).with_config(config)
    return model.with_notes(*_notes(name, choice.roles, result))
