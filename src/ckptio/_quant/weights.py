"""Finding the quantised weights among a model's tensors, on first use and from as little as possible."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ckptio._core.caching import cached_attribute
from ckptio._core.collector import collector_paused
from ckptio._core.dtypes import DTYPES, FLOAT32, DType, Shape
from ckptio._core.errors import FormatError, LimitError, PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._quant.neighbours import COMPANION, UNUSED, Neighbours
from ckptio._quant.scheme import Scheme, dtype_in, widths_in

if TYPE_CHECKING:
    from ckptio._quant.module import Module, Reader
    from ckptio._quant.table import Layout, PossibleLayout

Q = TypeVar("Q", bound="Quantized")
CODE_DTYPES = frozenset(
    name
    for name, dtype in DTYPES.items()
    if dtype.kind in ("int", "uint", "float") and dtype.unit_bytes <= (1 if dtype.kind == "float" else 4)
)
_CODES = re.compile(r"weight|_data|W_q|codes|(_blocks|_proj)$")
_FLOAT8 = frozenset(name for name in CODE_DTYPES if name.startswith("float8"))
_HALVES = frozenset({"bfloat16", "float16"})
_LARGEST_FACT = 4096


class Quantized:
    """A tensor of codes that fits no layout, so that it has no values. `Paired` is one that does."""

    endings = ("", "")
    """Of the name of the codes, and of the dense weight's."""

    def __init__(self, owner: "Scales", name: str, parts: dict[str, Node]) -> None:
        self._owner, self.name, self.codes = owner, name, owner.tensors[name]
        self.parts = parts
        """Its scales and the like, by their stored names."""

    @property
    def is_described(self) -> bool:
        """Whether a config says how it is quantised."""
        return self._owner.scheme is not None

    @property
    def method(self) -> str:
        return self._owner.scheme.method if self._owner.scheme else "an unnamed method"

    def described(self, may_guess: bool = True) -> tuple[DType, Shape]:
        """The dtype and the shape of its values. A listing `may_guess` a width that the config names."""
        return self.codes.dtype, self.codes.shape

    def build(self) -> Node:
        """Its values, not yet rounded to its dtype. It raises `PlanError` if they are in doubt."""
        problem = f"its scale is missing, or ckptio does not read this layout of {quote(self.method)}"
        problem += f", which has {quote_list(list(islice(self.parts, 5)))}" if self.parts else ""
        raise PlanError(f"cannot dequantize tensor {quote(self.name)}: {problem}")

    @cached_attribute
    def exact(self) -> Node:
        return self.build()

    def dense_name(self, name: str) -> str:
        old, new = self.endings
        return name.removesuffix(old) + new if old != new and name.endswith(old) else name


class Paired(Quantized):
    """Codes and scales whose names and types fit a layout. Finding that out takes no config."""

    def __init__(self, owner: "Scales", name: str, codes: Node, fit: "PossibleLayout") -> None:
        self._owner, self.name, self.codes = owner, name, codes
        self.layout, self.endings, _, self._ends = fit

    @cached_attribute
    def parts(self) -> dict[str, Node]:
        tensors, stem = self._owner.tensors, self.name.removesuffix(self.layout.codes)
        return {each: tensors[each] for end in self._ends if (each := stem + end) in tensors}

    @cached_attribute
    def module(self) -> "Module":
        from ckptio._quant.module import Module

        stem = self.name.removesuffix(self.layout.codes)
        own = {name[len(stem) :]: node for name, node in self.parts.items()}
        own[self.layout.codes] = self.codes
        return Module(stem, self.name, own, self._owner.scheme, self._owner.fact, lambda: self._owner.widths)

    @property
    def method(self) -> str:
        return self._owner.scheme.method if self._owner.scheme else self.layout.method

    @property
    def count(self) -> int:
        """The dense weight's elements, with no read of data."""
        try:
            return self.codes.nbytes * 8 // self.layout.bits(self.module)
        except PlanError:
            return self.codes.count

    def shape(self, may_guess: bool = True) -> Shape:
        """That of its values. It raises `PlanError` if the settings do not tell."""
        if self.codes.dtype in _FLOAT8:  # These are never packed, and the largest models have them.
            return self.codes.shape
        return self.layout.shape(self.module if may_guess else replace(self.module, widths=set))

    def described(self, may_guess: bool = True) -> tuple[DType, Shape]:
        try:
            return self._owner.dtype, self.shape(may_guess)
        except (PlanError, FormatError, LimitError):
            return super().described()

    def build(self) -> Node:
        _ = self._owner.dtype  # A damaged config is the cause to name.
        self._owner.check(self.layout, self.module)
        return self.layout.build(self.module)


class Surroundings(Protocol):
    """What a model says of its codes outside its tensors. Each answer may take requests."""

    def scheme(self) -> Scheme | None:
        """The one that counts."""

    def config(self) -> Mapping[str, Any] | None:
        """A damaged one raises here, since no value can be trusted without it."""

    def other_schemes(self) -> Iterable[Scheme]:
        """Those that some loaders read in its place."""

    def file_of_scales(self) -> str | None:
        """The name of a file beside the weights that seems to hold their scales."""


class Scales:
    """Knows which of a model's tensors are codes, and where their scales are.

    It knows them by their nodes, which stay the same under any name.
    """

    def __init__(self, tensors: Mapping[str, Node], around: Surroundings, read: "Reader") -> None:
        self.tensors, self._around, self._read = tensors, around, read
        self._problems: dict[Layout, str | None] = {}
        self._facts: dict[Node, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Scales, (self.tensors, self._around, self._read)

    @cached_attribute
    def scheme(self) -> Scheme | None:
        return self._around.scheme()

    @cached_attribute
    def dtype(self) -> DType:
        """That of the weights' values: the type that the config names, or else that of most other tensors."""
        if named := dtype_in(self._around.config()):
            return DTYPES[named]
        others = Counter(node.dtype for node in self.tensors.values() if node.dtype in _HALVES)
        return max(others, key=others.__getitem__, default=FLOAT32)

    @cached_attribute
    def widths(self) -> set[int]:
        return widths_in(self._around.config())

    @cached_attribute
    def _file_of_scales(self) -> str | None:
        return self._around.file_of_scales()

    def fact(self, node: Node) -> bytes:
        """The data of a small tensor that describes a shape or a variant.

        Each may cost a round trip. So the first is read alone, and then all the others in one go.
        """
        from ckptio._quant.table import SMALL_FACTS

        if node.nbytes > _LARGEST_FACT:
            return b"too large"
        if node not in self._facts:
            named = self.tensors.items() if self._facts else ()
            nodes = {n: t for n, t in named if n.endswith(SMALL_FACTS) and t.nbytes <= _LARGEST_FACT} or {
                "shape": node
            }
            self._facts = self._facts | {nodes[name]: data for name, data in self._read(nodes).items()}
        return self._facts[node]

    @cached_attribute
    def _candidates(self) -> list[str]:
        """The names of the tensors whose dtype and shape could be those of codes."""
        tensors = self.tensors
        return [
            name
            for name, node in tensors.items()
            if len(shape := node.shape) > 1
            and (
                0 not in shape if node.dtype in CODE_DTYPES else shape[1] == 1 and f"{name}.absmax" in tensors
            )
        ]

    @cached_attribute
    def _companions(self) -> Mapping[str, dict[str, Node]]:
        """The tensors that are named as scales and the like are, by their module."""
        found: defaultdict[str, dict[str, Node]] = defaultdict(dict)
        for name, node in self.tensors.items():
            module, _, last = name.rpartition(".")
            if COMPANION.search(last):
                found[module][name] = node
        return found

    @cached_attribute
    def _pairing(self) -> tuple[dict[Node, Paired], list[str], list[str]]:
        """The codes, each in the first layout that it fits; their names; and those of their parts."""
        if not self._candidates:
            return {}, [], []
        from ckptio._quant.table import layouts_for

        tensors, paired, names, parts = self.tensors, {}, [], []
        fits = cache(partial(layouts_for, {name.rpartition(".")[2] for name in tensors}))
        with collector_paused():
            for name in self._candidates:
                codes = tensors[name]
                for fit in fits(name.rpartition(".")[2], codes.dtype):
                    stem, is_signed = name.removesuffix(fit.endings[0]), not fit.signs
                    for end in fit.ends:  # The signs come first.
                        if (is_signed or end in fit.signs) and (part := stem + end) in tensors:
                            is_signed = True
                            parts.append(part)
                    if is_signed:
                        paired[codes] = Paired(self, name, codes, fit)
                        names.append(name)
                        break
        return paired, names, parts

    @property
    def paired(self) -> dict[Node, Paired]:
        """The codes that fit a layout. The names of a model's weights follow from these alone."""
        return self._pairing[0]

    @cached_attribute
    def _claimed(self) -> set[str]:
        return {*self._pairing[1], *self._pairing[2]}

    @cached_attribute
    def spent(self) -> set[Node]:
        """The tensors of the paired weights' layers that the dense model does without."""
        paired, names, parts = self._pairing
        spent = set(map(self.tensors.__getitem__, parts))
        for name in names if self._neighbours.has_unused else ():
            stem = name.removesuffix(paired[self.tensors[name]].layout.codes)
            spent.update(self.tensors[each] for each in self._neighbours.unused(stem))
        return spent

    @cached_attribute
    def _neighbours(self) -> Neighbours:
        return Neighbours(self.tensors, self._claimed)

    def _problem(self, layout: "Layout") -> str | None:
        """Why no weight of this layout can be read: a setting is unknown, or the data contradicts one."""
        from ckptio._quant.settings import unknown_setting

        method = self.scheme.method if self.scheme else layout.method
        for scheme in filter(None, (self.scheme, *self._around.other_schemes())):
            if problem := unknown_setting(scheme, method):
                return problem
        if layout.problem is None:
            return None
        modules = [weight.module for weight in self.paired.values() if weight.layout is layout]
        return layout.problem(modules, self._read)

    def check(self, layout: "Layout", module: "Module") -> None:
        """Raise `PlanError` for whatever is unexplained around a weight. It may read a little data."""
        from ckptio._quant.settings import comfy_marker, unknown_setting

        if layout not in self._problems:
            self._problems[layout] = self._problem(layout)
        problem = self._problems[layout]
        if not problem and (marker := f"{module.stem}comfy_quant") in self.tensors:
            problem = unknown_setting(comfy_marker(marker, self.fact(self.tensors[marker])))
        if problem:
            module.refuse(problem)
        has_vectors = module.method == "compressed-tensors" or len(module.codes.shape) > 2
        module.refuse_others(self._neighbours.unexplained(module.stem, has_vector_scales=has_vectors))
        if module.codes.dtype.kind == "float":
            module.refuse_others(self._neighbours.scales_near(module.name))

    def _unknown(self, name: str) -> Quantized | None:
        """Describe codes that fit no layout; or None, if no config or scale shows them to be codes."""
        (module, _, last), codes = name.rpartition("."), self.tensors[name]
        if COMPANION.search(last):
            return None
        parts = self._companions.get(module, {})
        has_scale = any(node.dtype.kind == "float" for node in parts.values())
        may_be_codes = has_scale or last.endswith(("weight", "_blocks", "_proj"))
        # A mask beside a learnt scale is no quantised weight.
        is_codes = may_be_codes and bool(self.scheme or (has_scale and _CODES.search(last)))
        if not is_codes and codes.dtype.kind == "float":
            parts = {each: self.tensors[each] for each in self._neighbours.scales_near(name)}
            if not parts and self._file_of_scales:
                # No choice of tensors can part the codes from a file, so they stand in for it.
                parts = {self._file_of_scales: codes}
            is_codes = bool(parts)
        return Quantized(self, name, parts) if is_codes else None

    @cached_attribute
    def weights(self) -> dict[Node, Quantized]:
        """All the codes, with those that fit no layout. Telling those may take the config."""
        unknown = (self._unknown(name) for name in self._candidates if name not in self._claimed)
        return {**self.paired, **{weight.codes: weight for weight in unknown if weight}}


def _is_better(later: Quantized, first: Quantized) -> bool:
    """Whether an account of a weight knows more than one that has no config and no other parts."""
    if first.is_described or not {*first.parts.values()} <= {*later.parts.values()}:
        return False
    mine, theirs = ((each.is_described, type(each) is Paired, len(each.parts)) for each in (later, first))
    return mine > theirs


def best(accounts: Iterable[Q | None]) -> Q | None:
    """Of the accounts that a model and those that it was made from give of some codes, the one to go by."""
    found = None
    for each in filter(None, accounts):
        found = each if found is None or _is_better(each, found) else found
    return found


def is_unused(name: str, node: Node, schemes: Iterable[Scheme]) -> bool:
    """Whether this is a marker, or a scale of the KV cache. A learnt vector may have such a name."""
    is_expected = any(node.count == 1 or each.settings.get("kv_cache_scheme") for each in schemes)
    return name == "scaled_fp8" or (is_expected and UNUSED.fullmatch(name.rpartition(".")[2]) is not None)


def is_plain(name: str, node: Node) -> bool:
    """Whether a tensor's own header shows that it is a weight as it is, and no part of another."""
    is_float = node.dtype.kind == "float" and node.dtype not in CODE_DTYPES
    return is_float and name.endswith((".weight", ".bias")) and node.shape[1:] != (1,)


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
