"""A model's weights under their plain names and as their values, however they are stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

from ckptio._core.caching import cached_attribute
from ckptio._core.collector import collector_paused
from ckptio._core.dtypes import FLOAT32, DType, Shape
from ckptio._core.errors import FormatError, LimitError, PlanError, UnsupportedError, quote
from ckptio._core.nodes import Map, Node
from ckptio._ops import casting
from ckptio._quant.neighbours import UNUSED
from ckptio._quant.scheme import Scheme
from ckptio._quant.weights import CODE_DTYPES, Paired, Quantized, Scales, best, is_plain, is_unused

UNREADABLE = "unreadable"
"""The operation of a node that lists, and whose one argument says why it cannot be read."""
_REFUSALS = (PlanError, UnsupportedError, FormatError, LimitError)


class ListedWeight(NamedTuple):
    """What a listing shows of a weight."""

    dtype: DType
    shape: Shape
    nbytes: int
    """In the files, with its scales."""
    codes: Node
    """The stored tensor, which for a plain weight is all there is."""
    coding: str = ""
    """How the files hold it, if not in its dtype: "Q4_K", or "4-bit"."""


def unreadable(codes: Node, dtype: DType, shape: Shape, why: str) -> Node:
    return Map(dtype, shape, UNREADABLE, (codes,), (why,))


def why_unreadable(node: Node) -> str | None:
    return str(node.args[0]) if type(node) is Map and node.op == UNREADABLE else None


class Values(Mapping[str, Node]):
    """The node of each weight's values, made on first use. The names take only the headers."""

    def __init__(
        self, stored: dict[str, Node], scales: Sequence[Scales], schemes: Callable[[], list[Scheme]]
    ) -> None:
        self._stored, self._scales, self._schemes = stored, scales, schemes
        self._made: dict[str, Node] = {}

    @cached_attribute
    def paired(self) -> dict[str, Paired]:
        """The codes that fit a layout, by their stored names."""
        known = [each.paired for each in self._scales if each.paired]
        if len(known) < 2:
            nodes = self._stored.items()
            return {name: found for each in known for name, node in nodes if (found := each.get(node))}
        accounts = ((name, best(each.get(node) for each in known)) for name, node in self._stored.items())
        return {name: found for name, found in accounts if found}

    @cached_attribute
    def _dtypes(self) -> set[DType]:
        return {node.dtype for node in self._stored.values()}

    @property
    def is_coded(self) -> bool:
        """Whether a listing of the weights differs from one of the stored tensors."""
        return self.has_scales or any(dtype.kind == "quantized" for dtype in self._dtypes)

    @cached_attribute
    @collector_paused()
    def _names(self) -> dict[str, str] | None:
        """The stored name of each weight; or None, if the weights are just the stored tensors."""
        spent = [each.spent for each in self._scales if each.paired]
        if not spent:
            return None
        stored, paired, names = self._stored, self.paired, {}
        hidden = (
            spent[0] if len(spent) == 1 else {n for n in stored.values() if any(n in each for each in spent)}
        )
        for name, node in stored.items():
            if name in paired:
                old, new = (weight := paired[name]).endings
                plain = name if old == new else weight.dense_name(name)
                names[name if plain in stored or plain in names else plain] = name
            elif not (node in hidden or self._is_marker(name, node)):
                names[name] = name
        return names

    def _is_marker(self, name: str, node: Node) -> bool:
        """Only a name like that of a KV cache's scale is worth a request for the config."""
        return bool(UNUSED.fullmatch(name.rpartition(".")[2])) and is_unused(name, node, self._schemes())

    @property
    def has_scales(self) -> bool:
        """Whether some stored tensors may be no weights, or have other names than their weights."""
        return self._names is not None

    @cached_attribute
    def names(self) -> Mapping[str, object]:
        """A dict with the weights' names as its keys."""
        return self._stored if self._names is None else self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def stored_name(self, name: str) -> str:
        return name if self._names is None else self._names[name]

    def codes(self, name: str) -> Node:
        """The stored tensor, which for a plain weight is all there is."""
        return self._stored[self.stored_name(name)]

    def weight(self, name: str) -> Quantized | None:
        """Its scales, if it has any of its own. For codes that fit no layout, this may take the config."""
        if paired := self.paired.get(stored := self.stored_name(name)):
            return paired
        node = self._stored[stored]
        return best(each.weights.get(node) for each in self._scales) if node.dtype in CODE_DTYPES else None

    def plain(self, name: object) -> Node | None:
        """The stored tensor, if it is known to be the weight of this name with no search for scales."""
        node = self._stored.get(name)  # type: ignore[call-overload]
        if node is None:
            return None
        is_as_found = len(self._scales) == 1 and self._scales[0].tensors is self._stored
        return node if (is_as_found and is_plain(str(name), node)) or self.are_plain else None

    @cached_attribute
    def are_plain(self) -> bool:
        """Whether the dtypes alone show that the weights are just the stored tensors."""
        return not self.is_coded and CODE_DTYPES.isdisjoint(self._dtypes)

    def exact(self, name: str) -> Node:
        """Its values before they are rounded to its dtype. It raises for codes that ckptio cannot read."""
        if (weight := self.weight(name)) is None:
            return casting.dequantized(name, self.codes(name), FLOAT32)
        if (plain := weight.dense_name(stored := self.stored_name(name))) != name:
            raise PlanError(f"cannot dequantize tensor {quote(stored)}: there is a {quote(plain)} too")
        return weight.exact

    def is_decoded(self, name: str) -> bool:
        """Whether the weight's values are other than its stored tensor."""
        return self.weight(name) is not None or self.codes(name).dtype.kind == "quantized"

    def described(self, name: str, may_guess: bool = True) -> tuple[DType, Shape]:
        """The dtype and the shape of the weight's values, with no node made."""
        if weight := self.paired.get(stored := self.stored_name(name)):
            return weight.described(may_guess)
        codes = self._stored[stored]
        return FLOAT32 if codes.dtype.kind == "quantized" else codes.dtype, codes.shape

    def __getitem__(self, name: str) -> Node:
        if (made := self._made.get(name)) is not None:
            return made
        if not self.is_decoded(name):
            return self.codes(name)
        codes, (dtype, shape) = self.codes(name), self.described(name)
        try:
            made = casting.cast(name, self.exact(name), dtype)
        except _REFUSALS as error:
            why = f"{error}. `ckpt.stored` (--stored) has the tensors as the files hold them"
            made = unreadable(codes, dtype, shape, why)
        self._made[name] = made
        return made

    def nodes(self) -> dict[str, Node]:
        """Those of all the weights. It is shared, so it must not be changed."""
        if self.are_plain:
            return self._stored
        with collector_paused():
            nodes = {name: self[name] for name in self}
        return nodes if self.has_scales or self._made else self._stored

    @cached_attribute
    @collector_paused()
    def listed(self) -> dict[str, ListedWeight]:
        """The weights as a listing shows them, with no node made."""
        found, stored = {}, self._stored
        sizes = dict.fromkeys(self.names, 0)
        for each, name in self.owners.items():
            sizes[name] += stored[each].nbytes
        for name, nbytes in sizes.items():
            codes, (dtype, shape) = self.codes(name), self.described(name)
            is_packed = dtype is not codes.dtype and codes.dtype.kind != "quantized"
            coding = f"{codes.nbytes * 8 // prod(shape)}-bit" if is_packed else codes.dtype
            found[name] = ListedWeight(dtype, shape, nbytes, codes, "" if dtype is codes.dtype else coding)
        return found

    def stem(self, name: str) -> str | None:
        """What the names of a paired weight's stored tensors start with."""
        weight = self.paired.get(stored := self.stored_name(name))
        return stored.removesuffix(weight.endings[0]) if weight else None

    @cached_attribute
    @collector_paused()
    def owners(self) -> dict[str, str]:
        """In the order of the files, the weight that each stored tensor is, or belongs to."""
        if self._names is None:
            return {name: name for name in self._stored}
        paired, plain = self.paired, {stored: name for name, stored in self._names.items()}
        stems = {name.removesuffix(weight.endings[0]): plain[name] for name, weight in paired.items()}
        has_stacks = not all(weight.endings[1] for weight in paired.values())

        def owner(name: str) -> str | None:
            cut = len(name)
            while cut > 0:  # A stack's scale adds "_scale" to its name.
                cut = max(name.rfind("_", 0, cut) if has_stacks else 0, name.rfind(".", 0, cut - 1) + 1)
                if name[:cut] in stems:
                    return stems[name[:cut]]
            return None

        beside = {} if has_stacks else stems
        return {
            name: found
            for name in self._stored
            if (found := plain.get(name) or beside.get(name[: name.rfind(".") + 1]) or owner(name))
        }

    @cached_attribute
    def shared(self) -> dict[str, list[str]]:
        """By their module, the stored tensors that belong to no weight, such as the scales of a KV cache."""
        found: dict[str, list[str]] = {}
        for name in self._stored if self.has_scales and len(self.owners) < len(self._stored) else ():
            if name not in self.owners:
                found.setdefault(name[: name.rfind(".") + 1], []).append(name)
        return found

    @cached_attribute
    def _parts(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for each, name in self.owners.items() if self.has_scales else ():
            if each != self.stored_name(name):
                found.setdefault(name, []).append(each)
        return found

    def stored_names(self, name: str) -> list[str]:
        """Those of a weight's codes and all that goes with them."""
        return [self.stored_name(name), *self._parts.get(name, ())]

    def readable(self) -> tuple[dict[str, Node], dict[str, str]]:
        """The values, with the stored tensors in the place of any that have none; and a note on each such."""
        if (values := self.nodes()) is self._stored:
            return values, {}
        nodes, notes = {}, {}
        for name, node in values.items():
            if (why := why_unreadable(node)) is None:
                nodes[name] = node
                continue
            nodes |= {each: self._stored[each] for each in self.stored_names(name)}
            if weight := self.weight(name):
                notes[self.stored_name(name)] = f"{weight.method} codes, not values: {why}"
        return nodes, notes


class AsStored(Values):
    """Takes each stored tensor for a weight, whatever it holds."""

    def __init__(self, stored: dict[str, Node]) -> None:
        super().__init__(stored, (), list)

    @property
    def is_coded(self) -> bool:
        return False

    def is_decoded(self, name: str) -> bool:
        return False
