"""The layouts of GPTQ, AWQ and MLX: small integers packed into 32-bit words."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ckptio._core.dtypes import Shape
from ckptio._core.errors import PlanError
from ckptio._core.nodes import Node
from ckptio._core.patterns import fullmatch
from ckptio._ops import arithmetic, layout
from ckptio._ops.model_ops import ROUNDED, groups
from ckptio._ops.table import as_arguments
from ckptio._quant import steps
from ckptio._quant.module import Module, Reader

_SIZES, _VERSIONS = range(-1, 1 << 20), ("gptq", "gptq_v2")
_PLUS_ONE = {bits: steps.constant([*range(1, 1 << bits), 0]) for bits in (2, 3, 4, 8)}
_SAMPLED_LAYERS, _SAMPLED_ROWS = 8, 1024


def _settings(module: Module) -> Mapping[str, Any]:
    """The scheme's settings, overridden by those that the config gives for this module alone."""
    name, settings = module.stem.removesuffix("."), module.settings
    own = settings.get(name)
    if isinstance(rules := settings.get("dynamic"), dict):  # GPTQModel's
        fitting = (rules[key] for key in rules if fullmatch(f"(?:{key.removeprefix('+:')}).*", name))
        own = next(fitting, None)
    old_names = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")}
    # MLX has an entry for each module, so a copy of them all would take quadratic time.
    shared = {
        key: settings[key] for key in ("bits", "group_size", "sym", "desc_act", "mode") if key in settings
    }
    return old_names | shared | (own if isinstance(own, dict) else {})


def bits_of(module: Module) -> int:
    allowed = {"gptq": (2, 3, 4, 8), "awq": (4,), "mlx": (2, 3, 4, 5, 6, 8)}
    module.require_method(*allowed)
    return int(module.setting("bits", allowed[str(module.method)], None, _settings(module)))


def shape_of(module: Module) -> Shape:
    """That of the dense matrix, for GPTQ and AWQ."""
    bits, (rows, columns) = bits_of(module), module.need("qweight", ["int32"], rank=2).shape
    return (columns * 32 // bits, rows) if module.method == "awq" else (columns, rows * 32 // bits)


def _gptq_version(module: Module) -> str:
    return str(module.setting("checkpoint_format", _VERSIONS, module.settings.get("format") or "gptq"))


def _codes_and_zeros(module: Module, settings: Mapping[str, Any]) -> tuple[Node, Node, int]:
    """The codes, the zero points of their groups and a group's size. Both have a row for each output."""
    module.require_method("gptq", "awq")
    bits, words = bits_of(module), module.need("qweight", ["int32"], rank=2)
    if module.method == "awq":
        module.setting("zero_point", [True], True)
        # The original AWQ code packs in another order, and a config may show that only here.
        if module.settings.get("backend") == "llm-awq":
            module.setting("backend", ())
        order, codes = "awq", steps.turned(steps.unpacked(words, bits, "awq"))
    else:
        order, codes = "low", steps.unpacked(steps.turned(words), bits)
    rows, columns = codes.shape
    size = max(0, module.setting("group_size", _SIZES, None, settings))
    stored = module.need("qzeros", ["int32"], (groups(columns, size), groups(rows * bits, 32)))
    # The first version stores each zero point less one, so that 0 wraps round. GPTQModel subtracts from whole
    # words, where a 0 also borrows from the next zero point; its 3-bit ones lie across words, and do not.
    is_less_one = module.method == "gptq" and _gptq_version(module) == "gptq"
    if is_less_one and bits != 3 and _is_by_gptqmodel(module):
        ones = sum(1 << place for place in range(0, 32, bits))
        stored, is_less_one = arithmetic.elementwise("add", [stored], as_arguments(ones, 1)), False
    zero = steps.turned(steps.first(steps.unpacked(stored, bits, order), rows))
    return codes, steps.taken(_PLUS_ONE[bits], zero) if is_less_one else steps.floats(zero), size


def _is_by_gptqmodel(module: Module) -> bool:
    meta = module.settings.get("meta")
    return isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")).lower()


def gptq_or_awq(module: Module) -> Node:
    """The values of a matrix stored inputs first. GPTQ packs it down the columns, and AWQ along the rows."""
    settings = _settings(module)
    codes, zero, size = _codes_and_zeros(module, settings)
    scales = steps.floats(steps.turned(module.need("scales", ROUNDED, zero.shape[::-1])))
    if "g_idx" not in module.tensors and not settings.get("desc_act"):
        return steps.scaled(codes, size, scales, zero)
    group_of_column = module.need("g_idx", ["int32", "int64"], codes.shape[1:])
    return steps.scaled(codes, 1, steps.taken(scales, group_of_column), steps.taken(zero, group_of_column))


def _corner(node: Node, columns: int) -> Node:
    return layout.narrow(node, [range(min(node.shape[0], _SAMPLED_ROWS)), range(min(node.shape[1], columns))])


def zero_points_problem(modules: Sequence[Module], read: Reader) -> str | None:
    """Whether a corner of a few layers shows GPTQ's zero points to be stored otherwise than the config says.

    A symmetric layer's are all the middle code. An asymmetric one's lie at the mean of its codes, since
    trained weights average 0; with 8 bits a step is too small for that to show.
    """
    import numpy as np

    if modules[0].method != "gptq":
        return None
    last = len(modules) - 1
    chosen, nodes = [], {}
    for at in sorted({last * step // (_SAMPLED_LAYERS - 1) for step in range(_SAMPLED_LAYERS)}):
        with suppress(PlanError):  # such a layer is refused when its own values are read
            settings = _settings(module := modules[at])
            codes, zero, _ = _codes_and_zeros(module, settings)
            nodes[module.stem + "qzeros"] = _corner(zero, 1)
            if settings.get("sym") is False and bits_of(module) < 8:
                nodes[module.name] = _corner(codes, 32)
            chosen.append(module)
    if not chosen:
        return None
    data, version = read(nodes), _gptq_version(chosen[0])
    other, excess = ("gptq_v2", 1) if version == "gptq" else ("gptq", -1)
    stored_so = (
        f"its zero points are stored as in {other!r}, but the config's checkpoint_format is {version!r}"
    )
    offsets = []
    for module in chosen:
        zeros, middle = np.frombuffer(data[module.stem + "qzeros"], "<f4"), 1 << bits_of(module) - 1
        if module.name in data:
            offsets += list(zeros - np.frombuffer(data[module.name], "u1").reshape(len(zeros), -1).mean(1))
        elif _settings(module).get("sym") is not False and zeros.min() == zeros.max() != middle:
            if zeros[0] == middle + excess:
                return stored_so
            return (
                f"the config says that it is symmetric, but its zero points are {zeros[0]:g} and not {middle}"
            )
    is_sure = len(offsets) > 1 and np.std(offsets) < 0.1 * len(offsets) ** 0.5
    return stored_so if is_sure and abs(np.mean(offsets) - excess) < 0.25 else None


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
