"""The layouts of GPTQ, AWQ and MLX: small integers packed into 32-bit words."""

from collections.abc import Mapping
from typing import Any

from ckptio._core.nodes import Node
from ckptio._core.patterns import fullmatch
from ckptio._ops import arithmetic, layout
from ckptio._ops.model_ops import ROUNDED, groups
from ckptio._ops.table import as_arguments
from ckptio._quant import steps
from ckptio._quant.module import Module

_SIZES = range(-1, 1 << 20)


def _settings(module: Module) -> Mapping[str, Any]:
    """The scheme's settings, overridden by those that the config gives for this module alone."""
    name, settings = module.stem.removesuffix("."), module.settings
    own = settings.get(name)
    if isinstance(rules := settings.get("dynamic"), dict):  # GPTQModel's
        fitting = (rules[key] for key in rules if fullmatch(f"(?:{key.removeprefix('+:')}).*", name))
        own = next(fitting, None)
    old_names = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    return {**old_names, **settings, **(own if isinstance(own, dict) else {})}


def bits_of(module: Module) -> int:
    allowed = {"gptq": (2, 3, 4, 8), "awq": (4,), "mlx": (2, 3, 4, 5, 6, 8)}
    module.require_method(*allowed)
    return int(module.setting("bits", allowed[str(module.method)], None, _settings(module)))


def gptq_or_awq(module: Module) -> Node:
    """The values of a matrix stored inputs first. GPTQ packs it down the columns, and AWQ along the rows."""
    module.require_method("gptq", "awq")
    bits, words = bits_of(module), module.need("qweight", ["int32"], rank=2)
    if module.method == "awq":
        module.setting("version", ["gemm"], module.settings.get("format") or "gemm")
        module.setting("zero_point", [True], True)
        order, offset, codes = "awq", 0, steps.turned(steps.unpacked(words, bits, "awq"))
    else:
        module.setting("is_marlin_format", [False], False)
        version = module.setting(
            "checkpoint_format", ("gptq", "gptq_v2"), module.settings.get("format") or "gptq"
        )
        # The first version stores each zero point less one.
        order, offset, codes = "low", int(version == "gptq"), steps.unpacked(steps.turned(words), bits)
    rows, columns = codes.shape
    size = max(0, module.setting("group_size", _SIZES, None, _settings(module)))
    count = groups(columns, size)
    scales = steps.floats(steps.turned(module.need("scales", ROUNDED, (count, rows))))
    stored = module.need("qzeros", ["int32"], (count, groups(rows * bits, 32)))
    zero = steps.floats(steps.turned(steps.first(steps.unpacked(stored, bits, order), rows)))
    zero = arithmetic.elementwise("add", [zero], as_arguments(offset, 1)) if offset else zero
    if "g_idx" not in module.tensors and not module.settings.get("desc_act"):
        return steps.scaled(codes, size, scales, zero)
    group_of_column = module.need("g_idx", ["int32", "int64"], (columns,))
    return steps.scaled(codes, 1, steps.taken(scales, group_of_column), steps.taken(zero, group_of_column))


def mlx(module: Module) -> Node:
    """The values of MLX's codes. MLX rounds to the scales' type both after the product and after the sum."""
    module.require_method("mlx")
    module.setting("mode", ["affine"], "affine", _settings(module))
    size = module.setting("group_size", _SIZES[2:], None, _settings(module))
    words = module.need("weight", ["uint32"], rank=max(2, len(module.codes.shape)))
    codes = steps.unpacked(words, bits_of(module))
    *outer, columns = codes.shape
    scales = module.need("scales", ROUNDED, (*outer, groups(columns, size)))
    biases = steps.floats(module.need("biases", [scales.dtype], scales.shape))
    product = steps.scaled(codes, size, steps.floats(scales), dtype=scales.dtype)
    total = arithmetic.binary("add", product, steps.repeated(biases, len(outer), size, columns))
    return total if total.dtype is scales.dtype else layout.mapped(total, "cast", scales.dtype)
