"""The layouts of compressed-tensors, whose config has the settings for each group of modules."""

import struct
from collections.abc import Mapping
from typing import Any

from ckptio._core.dtypes import Shape
from ckptio._core.nodes import Node
from ckptio._core.patterns import fullmatch
from ckptio._ops import arithmetic, layout
from ckptio._ops.model_ops import groups
from ckptio._quant import steps
from ckptio._quant.module import FLOAT8, Block, Module

_SIZES = range(1, 1 << 20)
_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def _rank(target: object, name: str) -> int:
    """How well a target fits a module: by its name, by a pattern, perhaps by its class, or not at all."""
    if not isinstance(target, str):
        return 3
    if target.startswith("re:"):
        return 1 if fullmatch(f"(?:{target[3:]}).*", name) else 3
    return 0 if target == name else 2 if target.isidentifier() else 3


def _group(module: Module) -> Mapping[str, Any]:
    """The settings of this module's weights."""
    module.require_method("compressed-tensors")
    given = module.settings.get("config_groups")
    found = [
        group
        for group in (given.values() if isinstance(given, dict) else ())
        if isinstance(group, dict) and isinstance(group.get("weights"), dict)
    ]
    if len(found) > 1:
        name = module.stem.removesuffix(".")
        ranks = [
            min((_rank(each, name) for each in group.get("targets") or ()), default=3) for group in found
        ]
        found = [group for group, rank in zip(found, ranks) if rank == min(ranks)]
    if not found or any(group["weights"] != found[0]["weights"] for group in found):
        module.refuse("the config does not say which of its config_groups it is in")
    module.setting("format", _FORMATS, module.settings.get("format") or _FORMATS[0], found[0])
    weights: Mapping[str, Any] = found[0]["weights"]
    if weights.get("type") == "float":
        module.setting("symmetric", [True], True, weights)
    # Early releases also stored the zero points of symmetric weights, which no loader applies.
    module.used.add("weight_zero_point")
    return weights


def _block(module: Module, group: Mapping[str, Any]) -> Block:
    usual = "group" if group.get("group_size") not in (None, -1) else "channel"
    strategy = module.setting(
        "strategy", ("tensor", "channel", "group", "tensor_group", "block"), usual, group
    )
    if strategy == "block":
        match group.get("block_structure"):
            case [int(rows), int(columns)] if rows in _SIZES and columns in _SIZES:
                return rows, columns
        module.setting("block_structure", (), None, group)
    if strategy.endswith("group"):
        return 1, module.setting("group_size", _SIZES, None, group)
    return (0, 0) if strategy == "tensor" else (1, 0)


def _scaled(module: Module, group: Mapping[str, Any], codes: Node, scales: Node, zero: Node | None) -> Node:
    """Apply the scales, by each column's group where `weight_g_idx` reorders them."""
    block = _block(module, group)
    is_reordered = block[1] and group.get("actorder") in (True, "group", "dynamic")
    if "weight_g_idx" not in module.tensors and not is_reordered:
        return steps.scaled(codes, block[1], scales, zero)
    order = module.need("weight_g_idx", ["int32", "int64"], codes.shape[-1:])
    zero = steps.taken(zero, order) if zero else None
    return steps.scaled(codes, 1, steps.taken(scales, order), zero)


def unpacked(module: Module) -> Node:
    """The values of a weight that has one code in each byte."""
    group, own = _group(module), module.name.removeprefix(module.stem)
    is_float = module.setting("type", ("float", "int"), "int", group) == "float"
    codes, block = module.need(own, FLOAT8 if is_float else ["int8"], rank=2), _block(module, group)
    scales, zero = module.grid(f"{own}_scale", codes.shape, block), None
    if not is_float and (group.get("symmetric") is False or "weight_zero_point" in module.tensors):
        stored = module.need("weight_zero_point", ["int8"], module.tensors["weight_scale"].shape)
        if stored.count != scales.count:
            module.refuse("ckptio does not read zero points by block")
        zero = steps.floats(layout.reshape(stored, scales.shape))
    return _scaled(module, group, codes, scales, zero)


def _columns(module: Module, rows: int, block: Block) -> int:
    """The length of a row, without its padding to whole words. Without groups, `weight_shape` has it."""
    if block[0] == 1 and block[1] and "weight_scale" in module.tensors:
        return module.tensors["weight_scale"].count // rows * block[1]
    stored = module.need("weight_shape", ["int64", "int32"], (2,))
    count: int = struct.unpack("<2q" if stored.dtype == "int64" else "<2i", module.read(stored))[1]
    return count


def bits_of(module: Module) -> int:
    bits: int = module.setting("num_bits", range(2, 9), 8, _group(module))
    return bits


def shape_of(module: Module) -> Shape:
    """That of a packed weight's values."""
    group = _group(module)
    rows, words = module.need("weight_packed", ["uint8", "int32"], rank=2).shape
    is_float = module.setting("type", ("float", "int"), "int", group) == "float"
    if is_float:
        return rows, 2 * words
    # Reading each weight's shape takes a request, which is spared if the config names one width that fits.
    bits, widths = bits_of(module), module.widths()
    named = [n for n in range((words - 1) * 32 // bits + 1, words * 32 // bits + 1) if n in widths]
    is_plain = named == [words * 32 / bits]
    columns = named[0] if is_plain else _columns(module, rows, _block(module, group))
    if not 0 < columns <= 16 * words:
        module.refuse(f"its rows cannot hold {columns:,} values")
    return rows, columns


def packed(module: Module) -> Node:
    """The values of a weight that has several codes in each byte or word."""
    group, bits = _group(module), bits_of(module)
    block = _block(module, group)
    if module.setting("type", ("float", "int"), "int", group) == "float":
        module.setting("num_bits", [4], None, group)
        codes = steps.e2m1(module.need("weight_packed", ["uint8"], rank=2))
        scales = module.grid("weight_scale", codes.shape, block)
        if module.tensors["weight_scale"].dtype == "float8_e4m3fn" or "weight_global_scale" in module.tensors:
            scales = arithmetic.binary("divide", scales, module.scalar("weight_global_scale"))
        return steps.scaled(codes, block[1], scales)
    words = module.need("weight_packed", ["int32"], rank=2)
    rows, room = words.shape[0], words.shape[1] * 32 // bits
    columns = _columns(module, rows, block)
    if groups(columns * bits, 32) != words.shape[1]:
        module.grid("weight_scale", (rows, room), block)
        module.refuse(f"its words hold {room:,} values a row, and it should have {columns:,}")
    codes = steps.first(steps.unpacked(words, bits), columns)
    scales = module.grid("weight_scale", codes.shape, block)
    if group.get("symmetric") is False:
        stored = module.need("weight_zero_point", ["int32"], (groups(rows * bits, 32), scales.shape[1]))
        zero = steps.floats(steps.turned(steps.first(steps.unpacked(steps.turned(stored), bits), rows)))
    else:
        zero = layout.restride(_MIDDLES[bits], (1, scales.shape[1]), 0, (0, 0))
    return _scaled(module, group, codes, scales, zero)


_MIDDLES = {bits: steps.constant([1 << bits - 1]) for bits in range(2, 9)}
