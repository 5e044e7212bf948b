"""One quantised weight's tensors and settings, with the checks that every layout makes."""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from ckptio._core.dtypes import Shape
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._ops import layout
from ckptio._ops.model_ops import groups
from ckptio._quant import steps
from ckptio._quant.scheme import Scheme

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
SCALES = ("float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e8m0fnu", "uint8")
Block = tuple[int, int]
"""The rows and columns that share a scale, where 0 means all of them."""
Reader = Callable[[Mapping[str, Node]], Mapping[str, bytes]]


@dataclass
class Module:
    stem: str
    """What its tensors' names start with."""
    name: str
    """That of the codes."""
    tensors: Mapping[str, Node]
    """By what follows the stem."""
    scheme: Scheme | None
    read: Callable[[Node], bytes]
    widths: Callable[[], Container[int]]
    """Those that the config names."""
    used: set[str] = field(default_factory=set)
    """The tensors that the layout has asked for."""

    @property
    def codes(self) -> Node:
        return self.tensors[self.name.removeprefix(self.stem)]

    @property
    def method(self) -> str | None:
        return self.scheme and self.scheme.method

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.scheme.settings if self.scheme else {}

    def refuse(self, problem: str) -> NoReturn:
        raise PlanError(f"cannot dequantize tensor {quote(self.name)}: {problem}")

    def refuse_others(self, names: list[str]) -> None:
        if names:
            self.refuse(f"ckptio does not read the variant that also has {quote_list(names)}")

    def require_method(self, *methods: str | None) -> None:
        if self.method is None and None not in methods:
            self.refuse("no readable config.json beside it says how it is quantised")
        if self.method not in methods:
            self.refuse(f"ckptio does not read this layout of the method {quote(str(self.method))}")

    def setting(self, key: str, allowed: Collection[Any], default: Any = None, within: Any = None) -> Any:
        """A setting's value, refused unless it is `allowed`. `within` is a part of the settings to use."""
        value = (self.settings if within is None else within).get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        # A range would compare a stranger's text with each of its members in turn.
        if (isinstance(allowed, range) and type(value) is not int) or value not in allowed:
            self.refuse(f"ckptio does not read the variant with {key} = {str(value)[:80]!r}")
        return value

    def need(self, suffix: str, dtypes: Collection[str], shape: Shape | None = None, rank: int = 0) -> Node:
        """One of the module's tensors, refused if it is missing, empty or of another dtype or shape."""
        name, node = self.stem + suffix, self.tensors.get(suffix)
        self.used.add(suffix)
        if node is None:
            self.refuse(f"{quote(name)} is missing")
        if node.dtype not in dtypes:
            self.refuse(f"{quote(name)} is {node.dtype}, and this layout has {' or '.join(dtypes)}")
        if not node.count or shape not in (None, node.shape) or rank not in (0, len(node.shape)):
            wanted = list(shape) if shape is not None else f"{rank or 'its'} axes, with values"
            self.refuse(f"{quote(name)} has the shape {list(node.shape)}, and should have {wanted}")
        return node

    def scalar(self, suffix: str) -> Node:
        if self.need(suffix, SCALES).count != 1:
            self.need(suffix, SCALES, ())
        return layout.reshape(steps.floats(self.tensors[suffix]), (1,))

    def grid(self, suffix: str, shape: Shape, block: Block) -> Node:
        """The scales of a matrix or a stack of them, in float32, with a row for each row or one for all."""
        *outer, rows, columns = shape
        wanted = (*outer, groups(rows, block[0]), groups(columns, block[1]))
        node = self.need(suffix, SCALES)
        # Libraries differ in whether they store the axes of length 1.
        stored, needed = ([extent for extent in each if extent != 1] for each in (node.shape, wanted))
        if stored != needed or (len(node.shape) == len(wanted) and node.shape != wanted):
            self.need(suffix, SCALES, wanted)
        scales = steps.factors(layout.reshape(node, wanted))
        return steps.repeated(scales, len(outer), block[0], rows) if wanted[-2] > 1 else scales
