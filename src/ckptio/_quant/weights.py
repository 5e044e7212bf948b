"""Finding the quantised weights among a model's tensors, on first use and from as little as possible."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol

from ckptio._core.caching import cached_attribute
from ckptio._core.dtypes import DTYPES
from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._quant.neighbours import COMPANION, UNUSED, Neighbours
from ckptio._quant.scheme import Scheme

if TYPE_CHECKING:
    from ckptio._quant.module import Module, Reader
    from ckptio._quant.table import Layout

CODE_DTYPES = frozenset(
    name
    for name, dtype in DTYPES.items()
    if dtype.kind in ("int", "uint", "float") and dtype.unit_bytes <= (1 if dtype.kind == "float" else 4)
)
_CODES = re.compile(r"weight|_data|W_q|codes|(_blocks|_proj)$")
_LARGEST_FACT = 4096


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
    check: Callable[[], None] = lambda: None
    """Raises `PlanError` for whatever is unexplained around it. It may read a little data."""

    @cached_attribute
    def values(self) -> Node:
        self.check()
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


class Surroundings(Protocol):
    """What a model says of its codes outside its tensors. Each answer may take requests."""

    def scheme(self) -> Scheme | None:
        """The one that counts."""

    def other_schemes(self) -> Iterable[Scheme]:
        """Those that some loaders read in its place."""

    def file_of_scales(self) -> str | None:
        """The name of a file beside the weights that seems to hold their scales."""


def _refuse(message: str) -> NoReturn:
    raise PlanError(message)


class ModelScales:
    """Implements `Scales` for a whole model. Its config is read only if some tensors look like codes."""

    def __init__(self, tensors: Mapping[str, Node], around: Surroundings, read: "Reader") -> None:
        self._tensors, self._around, self._read = tensors, around, read
        self._problems: dict[Layout, str | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelScales, (self._tensors, self._around, self._read)

    @cached_attribute
    def _scheme(self) -> Scheme | None:
        return self._around.scheme()

    @cached_attribute
    def _file_of_scales(self) -> str | None:
        return self._around.file_of_scales()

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

    @cached_attribute
    def _candidates(self) -> list[str]:
        """The names of the tensors whose dtype and shape could be those of codes."""
        return [
            name
            for name, node in self._tensors.items()
            if (node.dtype in CODE_DTYPES and len(node.shape) > 1 and node.count)
            or (node.shape[1:] == (1,) and f"{name}.absmax" in self._tensors)
        ]

    @cached_attribute
    def _companions(self) -> Mapping[str, dict[str, Node]]:
        """The tensors that are named as scales and the like are, by their module."""
        found: defaultdict[str, dict[str, Node]] = defaultdict(dict)
        for name, node in self._tensors.items():
            module, _, last = name.rpartition(".")
            if COMPANION.search(last):
                found[module][name] = node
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

    @cached_attribute
    def _modules(self) -> "dict[str, tuple[Layout, Module]]":
        """The codes that fit a layout, by their names."""
        from ckptio._quant.module import Module

        modules = {}
        for name in self._candidates:
            if found := self._layout_of(name):
                layout, stem = found
                ends = (end for end in (layout.codes, *layout.parts) if stem + end in self._tensors)
                own = {end: self._tensors[stem + end] for end in ends}
                modules[name] = layout, Module(stem, name, own, self._scheme, self._fact)
        return modules

    @cached_attribute
    def _claimed(self) -> set[str]:
        return {module.stem + end for _, module in self._modules.values() for end in module.tensors}

    @cached_attribute
    def _neighbours(self) -> Neighbours:
        return Neighbours(self._tensors, self._claimed)

    def _problem(self, layout: "Layout") -> str | None:
        """Why no weight of this layout can be read: a setting is unknown, or the data contradicts one."""
        from ckptio._quant.settings import unknown_setting

        method = self._scheme.method if self._scheme else layout.method
        for scheme in filter(None, (self._scheme, *self._around.other_schemes())):
            if problem := unknown_setting(scheme, method):
                return problem
        if layout.problem is None:
            return None
        return layout.problem(
            [module for each, module in self._modules.values() if each is layout], self._read
        )

    def _check(self, layout: "Layout", module: "Module") -> None:
        from ckptio._quant.settings import comfy_marker, unknown_setting

        if layout not in self._problems:
            self._problems[layout] = self._problem(layout)
        problem = self._problems[layout]
        if not problem and (marker := f"{module.stem}comfy_quant") in self._tensors:
            problem = unknown_setting(comfy_marker(marker, self._fact(self._tensors[marker])))
        if problem:
            module.refuse(problem)
        has_vectors = module.method == "compressed-tensors" or len(module.codes.shape) > 2
        module.refuse_others(self._neighbours.unexplained(module.stem, has_vector_scales=has_vectors))
        if module.codes.dtype.kind == "float":
            module.refuse_others(self._neighbours.scales_near(module.name))

    def _known(self, layout: "Layout", module: "Module") -> Quantized:
        return Quantized(
            module.method or layout.method,
            module.codes,
            partial(layout.build, module),
            {module.stem + end: node for end, node in module.tensors.items() if end != layout.codes},
            tuple(self._tensors[name] for name in self._neighbours.unused(module.stem)),
            (layout.codes, layout.dense),
            partial(layout.bits, module),
            module.scheme is not None,
            partial(self._check, layout, module),
        )

    def _unknown(self, name: str) -> Quantized | None:
        """Describe codes that fit no layout; or None, if no config or scale shows them to be codes."""
        (module, _, last), codes, scheme = name.rpartition("."), self._tensors[name], self._scheme
        if COMPANION.search(last):
            return None
        parts = self._companions.get(module, {})
        has_scale = any(node.dtype.kind == "float" for node in parts.values())
        is_weight = last.endswith(("weight", "_blocks", "_proj"))
        # A mask beside a learnt scale is no quantised weight.
        is_codes = (has_scale or is_weight) if scheme else has_scale and _CODES.search(last)
        if not is_codes and codes.dtype.kind == "float":
            parts = {each: self._tensors[each] for each in self._neighbours.scales_near(name)}
            if not parts and self._file_of_scales:
                # No choice of tensors can part the codes from a file, so they stand in for it.
                parts = {self._file_of_scales: codes}
            is_codes = bool(parts)
        if not is_codes:
            return None
        method = scheme.method if scheme else "an unnamed method"
        problem = f"its scale is missing, or ckptio does not read this layout of {quote(method)}"
        problem += f", which has {quote_list(list(islice(parts, 5)))}" if parts else ""
        build = partial(_refuse, f"cannot dequantize tensor {quote(name)}: {problem}")
        return Quantized(method, codes, build, parts, is_described=scheme is not None)

    @cached_attribute
    def weights(self) -> dict[Node, Quantized]:
        if not self._candidates:
            return {}
        known = (self._known(*found) for found in self._modules.values())
        unknown = (self._unknown(name) for name in self._candidates if name not in self._claimed)
        return {weight.codes: weight for weight in (*known, *unknown) if weight}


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
        "act.scales",
        "pre_quant_scale",
    )
    return (name for name in tensors if name.endswith(endings))
