"""Finding the quantised weights among a model's tensors, on first use and from as little as possible."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from ckptio._core.caching import cached_attribute
from ckptio._core.dtypes import DTYPES
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._quant.scheme import Scheme

if TYPE_CHECKING:
    from ckptio._quant.module import Module
    from ckptio._quant.table import Layout

CODE_DTYPES = frozenset(
    name
    for name, dtype in DTYPES.items()
    if dtype.kind in ("int", "uint", "float") and dtype.unit_bytes <= (1 if dtype.kind == "float" else 4)
)
_COMPANION = re.compile(r"scale|zero|absmax|quant|code_?book|g_idx|perm|lut|^SCB$|^s[uv]h?$")
# What the dense model has no use for: the scales of activations and of the KV cache, and tools' markers.
UNUSED = re.compile(
    r"(\w+_)?(input|output|activation)_(global_)?(scale|zero_point)(_ub)?|scale_input|qscale_act"
    r"|([qkv]|kv|prob)_(scale|zero_point)|scaled_fp8|comfy_quant"
)
_LARGEST_FACT = 4096

Reader = Callable[[Mapping[str, Node]], Mapping[str, bytes]]


@dataclass
class Quantized:
    """A tensor of codes, and how to get its values."""

    method: str
    codes: Node
    build: Callable[[], Node]
    """Raises `PlanError` for an unknown scheme or variant, and for a missing or misshapen scale."""
    parts: dict[str, Node] = field(default_factory=dict)
    """Its scales and the like, by their stored names."""
    unused: tuple[Node, ...] = ()
    endings: tuple[str, str] = ("", "")
    """Of the name of the codes, and of the dense weight's."""
    bits: Callable[[], int] = lambda: 8
    is_described: bool = True
    """Whether a config says how it is quantised."""

    @cached_attribute
    def values(self) -> Node:
        return self.build()

    def dense_name(self, name: str) -> str:
        old, new = self.endings
        return name.removesuffix(old) + new if name.endswith(old) else name

    @property
    def count(self) -> int:
        """The dense weight's elements, from headers alone."""
        try:
            return self.codes.nbytes * 8 // self.bits()
        except PlanError:
            return self.codes.count

    def in_place(self) -> Node:
        """The values, if they can stand where the codes do."""
        if self.endings[0] != self.endings[1] or self.count != self.codes.count:
            raise PlanError(
                "its codes are packed, so use --dequantize, or call .dequantize() on the checkpoint"
            )
        return self.values


class Scales(Protocol):
    """Knows which tensors are codes, and where their scales are."""

    @property
    def weights(self) -> Mapping[Node, Quantized]:
        """The quantised weights by their codes, which stay the same node under any name."""


def _refuse(message: str) -> NoReturn:
    raise PlanError(message)


class ModelScales:
    """Implements `Scales` for a whole model. Its config is read only if some tensors look like codes."""

    def __init__(
        self, tensors: Mapping[str, Node], scheme: Callable[[], Scheme | None], read: Reader
    ) -> None:
        self._tensors, self._scheme, self._read = tensors, scheme, read

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelScales, (self._tensors, self._scheme, self._read)

    @cached_attribute
    def _facts(self) -> dict[Node, bytes]:
        """Read all the small tensors that describe shapes in one go, as each may cost a round trip."""
        from ckptio._quant.table import SMALL_FACTS

        small = {
            n: t for n, t in self._tensors.items() if n.endswith(SMALL_FACTS) and t.nbytes <= _LARGEST_FACT
        }
        return {small[name]: data for name, data in self._read(small).items()}

    def _fact(self, node: Node) -> bytes:
        return self._facts.get(node, b"too large")

    def _candidates(self) -> list[str]:
        """The names of the tensors whose dtype and shape could be those of codes."""
        return [
            name
            for name, node in self._tensors.items()
            if (node.dtype in CODE_DTYPES and len(node.shape) > 1 and node.count)
            or (node.shape[1:] == (1,) and f"{name}.absmax" in self._tensors)
        ]

    @cached_attribute
    def _siblings(self) -> Mapping[str, list[str]]:
        """The last words of the names, by what comes before them."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for name in self._tensors:
            stem, dot, last = name.rpartition(".")
            found[stem + dot].append(last)
        return found

    def _layout_of(self, name: str) -> "tuple[Layout, str] | None":
        """The first layout that these codes fit, and the stem of their name."""
        from ckptio._quant.table import LAYOUTS

        for layout in LAYOUTS:
            stem = name.removesuffix(layout.codes)
            is_named_so = name.endswith(layout.codes) and (not layout.dense or stem[-1:] in ("", "."))
            has_sign = not layout.signs or any(stem + sign in self._tensors for sign in layout.signs)
            if is_named_so and has_sign and (not layout.dtypes or self._tensors[name].dtype in layout.dtypes):
                return layout, stem
        return None

    def _known(self, name: str, layout: "Layout", stem: str, scheme: Scheme | None) -> Quantized:
        from ckptio._quant.module import Module

        own = {
            end: self._tensors[stem + end]
            for end in (layout.codes, *layout.parts)
            if stem + end in self._tensors
        }
        module = Module(stem, name, own, scheme, self._fact)
        others = [last for last in self._siblings.get(stem, ()) if last not in own]
        odd = [stem + last for last in others if _COMPANION.search(last) and not UNUSED.fullmatch(last)]
        return Quantized(
            scheme.method if scheme else layout.method,
            module.codes,
            partial(_odd_variant, module, odd) if odd else partial(layout.values, module),
            {stem + end: node for end, node in own.items() if end != layout.codes},
            tuple(self._tensors[stem + last] for last in others if UNUSED.fullmatch(last)),
            (layout.codes, layout.dense),
            partial(layout.bits, module),
            scheme is not None,
        )

    def _unknown(self, name: str, scheme: Scheme | None) -> Quantized | None:
        """Describe codes that fit no layout; or None, if no config or scale shows them to be codes."""
        stem, dot, last = name.rpartition(".")
        beside = [stem + dot + each for each in self._siblings[stem + dot] if each != last]
        parts = {
            each: self._tensors[each] for each in beside if _COMPANION.search(each.removeprefix(stem + dot))
        }
        is_weight = last.endswith(("weight", "_blocks", "_proj"))
        has_scale = any(node.dtype.kind == "float" for node in parts.values())
        if _COMPANION.search(last) or not (has_scale or (is_weight and scheme)):
            return None
        # A mask beside a learnt scale is no quantised weight.
        if scheme is None and not is_weight and not re.search("weight|_data|W_q|codes", last):
            return None
        method = scheme.method if scheme else "an unnamed method"
        problem = f"its scale is missing, or ckptio does not read this layout of {quote(method)}"
        build = partial(_refuse, f"cannot dequantize tensor {quote(name)}: {problem}")
        return Quantized(method, self._tensors[name], build, parts, is_described=scheme is not None)

    @cached_attribute
    def weights(self) -> dict[Node, Quantized]:
        if not (names := self._candidates()):
            return {}
        scheme, layouts = self._scheme(), {name: self._layout_of(name) for name in names}
        known = [self._known(name, *found, scheme) for name, found in layouts.items() if found]
        claimed = {name for weight in known for name in weight.parts}
        unknown = (self._unknown(name, scheme) for name in names if not layouts[name] and name not in claimed)
        return {weight.codes: weight for weight in (*known, *unknown) if weight}


def _odd_variant(module: "Module", names: list[str]) -> NoReturn:
    module.refuse(f"ckptio does not read the variant that also has {quote_list(names)}")


class MovedScales:
    """Implements `Scales` for a slice, a transpose or a reshape of a tensor that may be codes."""

    def __init__(self, scales: Iterable[Scales], old: Node, new: Node, move: Callable[[Node], Node]) -> None:
        self._scales, self._old, self._new, self._move = tuple(scales), old, new, move

    @property
    def weights(self) -> dict[Node, Quantized]:
        if (whole := weight_of(self._old, self._scales)) is None:
            return {}
        return {
            self._new: Quantized(whole.method, self._new, lambda: self._move(whole.in_place()), whole.parts)
        }


class UnappliedScales(NamedTuple):
    """Implements `Scales` for the `result` of a cast or of arithmetic on a tensor that may be `codes`."""

    scales: tuple[Scales, ...]
    codes: Node
    result: Node

    @property
    def weights(self) -> dict[Node, Quantized]:
        if (weight := weight_of(self.codes, self.scales)) is None:
            return {}
        refuse = partial(_refuse, "it was computed without the scales, so start from weight.dequantize()")
        bits = 8 * self.result.dtype.unit_bytes
        return {self.result: Quantized(weight.method, self.result, refuse, weight.parts, bits=lambda: bits)}


def _better(first: Quantized | None, later: Quantized) -> Quantized:
    """Choose between two accounts of a weight: the first, unless it lacks a config and has no other parts.

    Tensors that were taken from a repo without its config thus still know what that said of the same parts.

    """
    if first is None:
        return later
    return later if not first.is_described and {*first.parts.values()} <= {*later.parts.values()} else first


def weight_of(codes: Node, scales: Iterable[Scales]) -> Quantized | None:
    found = None
    for each in scales:
        if weight := each.weights.get(codes):
            found = _better(found, weight)
    return found


def all_weights(scales: Iterable[Scales]) -> dict[Node, Quantized]:
    found: dict[Node, Quantized] = {}
    for each in scales:
        for codes, weight in each.weights.items():
            found[codes] = _better(found.get(codes), weight)
    return found


def is_unused(name: str, node: Node, schemes: Iterable[Scheme]) -> bool:
    """Whether this is a marker, or a scale of the KV cache. A learnt vector may have such a name."""
    is_expected = any(node.count == 1 or each.settings.get("kv_cache_scheme") for each in schemes)
    return name == "scaled_fp8" or (is_expected and UNUSED.fullmatch(name.rpartition(".")[2]) is not None)


def stray_scales(tensors: Mapping[str, Node]) -> Iterator[str]:
    """Names that only a quantised weight's companions have."""
    endings = (
        "weight_scale",
        "_scale_inv",
        "weight_scale_2",
        "weight_zero_point",
        ".qzeros",
        ".absmax",
        ".SCB",
    )
    return (name for name in tensors if name.endswith(endings))
