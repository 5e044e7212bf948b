"""The table of layouts. Which tensors exist decides, since configs' lists of modules are often wrong."""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from ckptio._core.dtypes import Shape
from ckptio._core.nodes import Node
from ckptio._quant import bitsandbytes, compressed_tensors, floats, integers
from ckptio._quant.module import FLOAT8, Module, Reader


class Layout(NamedTuple):
    method: str
    """What to call it where no config does."""
    codes: str
    """How the name of the tensor of codes ends. The other names are what takes the place of that."""
    signs: tuple[str, ...]
    """The layout applies if one of these exists, or if there are none."""
    others: tuple[str, ...]
    values: Callable[[Module], Node]
    bits: Callable[[Module], int] = lambda module: 8
    """For one value."""
    dense: str = "weight"
    dtypes: tuple[str, ...] = ()
    """Those that the codes must have for it to apply, if it is only some."""
    problem: Callable[[Sequence[Module], Reader], str | None] | None = None
    """Checks the settings against a little data, once for all the modules that have the layout."""
    own_shape: Callable[[Module], Shape] | None = None
    """For codes that are not simply packed along the rows."""

    @property
    def parts(self) -> tuple[str, ...]:
        return self.signs + self.others

    def shape(self, module: Module) -> Shape:
        """That of the module's values. A listing asks this, since making their node takes far longer."""
        if self.own_shape:
            return self.own_shape(module)
        *outer, words = module.codes.shape
        return *outer, words * module.codes.dtype.unit_bytes * 8 // self.bits(module)

    def build(self, module: Module) -> Node:
        """The module's values. A tensor that has no part in them would be lost, so it is refused."""
        values, spare = self.values(module), (self.codes, "weight_shape", "weight_format")
        module.refuse_others(
            [module.stem + end for end in module.tensors if end not in (*module.used, *spare)]
        )
        return values


def _four(module: Module) -> int:
    return 4


def _byte_or_pair(module: Module) -> int:
    return 4 if (module.method, module.codes.dtype) in (("fp8", "int8"), ("modelopt", "uint8")) else 8


_BNB = ("weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")
_CT = ("weight_zero_point", "weight_g_idx", "weight_shape")
_BYTES = (*FLOAT8, "int8", "uint8")

LAYOUTS = (
    Layout(
        "bitsandbytes",
        "weight",
        ("weight.absmax", *bitsandbytes.STATES),
        _BNB,
        bitsandbytes.four_bit,
        _four,
        own_shape=bitsandbytes.shape_of,
    ),
    Layout("bitsandbytes", "weight", ("SCB",), ("weight_format",), bitsandbytes.eight_bit),
    Layout(
        "gptq",
        "qweight",
        (),
        ("scales", "qzeros", "g_idx"),
        integers.gptq_or_awq,
        integers.bits_of,
        problem=integers.zero_points_problem,
        own_shape=integers.shape_of,
    ),
    Layout(
        "compressed-tensors",
        "weight_packed",
        (),
        ("weight_scale", "weight_global_scale", *_CT),
        compressed_tensors.packed,
        compressed_tensors.bits_of,
        own_shape=compressed_tensors.shape_of,
    ),
    Layout("modelopt", "weight", ("weight_scale_2",), ("weight_scale",), floats.nvfp4, _four),
    Layout("mlx", "weight", ("scales", "biases"), (), integers.mlx, integers.bits_of, dtypes=("uint32",)),
    Layout("fp8", "weight", floats.SCALE_NAMES, _CT, floats.with_scale, _byte_or_pair, dtypes=_BYTES),
    Layout("mxfp4", "_blocks", ("_scales",), (), floats.gpt_oss, _four, "", own_shape=floats.gpt_oss_shape),
    Layout("fp8", "", floats.FUSED_SCALE_NAMES, (), floats.with_scale, dense="", dtypes=FLOAT8),
)
SMALL_FACTS = ("weight_shape", "weight_format", "comfy_quant", *bitsandbytes.STATES)
"""The tensors whose data may have to be read, to know a shape or a variant."""


def has_parts_in(names: Set[str], name: str) -> bool:
    """Whether `names` has what some layout would take for the scales of codes called `name`."""
    fitting = (layout for layout in LAYOUTS if name.endswith(layout.codes))
    return any(name.removesuffix(each.codes) + part in names for each in fitting for part in each.parts)


class PossibleLayout(NamedTuple):
    """A layout, with only those of its signs and parts that a certain model may have."""

    layout: Layout
    endings: tuple[str, str]
    signs: list[str]
    ends: list[str]


def layouts_for(lasts: Set[str], last: str, dtype: str) -> list[PossibleLayout]:
    """The layouts that codes may have, by their dtype and the `last` part of their name, among `lasts`."""
    found = []
    for layout in LAYOUTS:
        is_named_so = last == layout.codes if layout.dense else last.endswith(layout.codes)
        start = last.removesuffix(layout.codes)
        ends = [end for end in layout.parts if (start + end).rpartition(".")[2] in lasts]
        signs = [sign for sign in layout.signs if sign in ends]
        if is_named_so and (signs or not layout.signs) and (not layout.dtypes or dtype in layout.dtypes):
            found.append(PossibleLayout(layout, (layout.codes, layout.dense), signs, ends))
    return found
