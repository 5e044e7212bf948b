"""The tensors that transformers needs for a config, and their names, from `_tables/architectures.zip`."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import islice, product
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from ckptio import _tables
from ckptio._core.caching import cached_attribute
from ckptio._core.nodes import Node
from ckptio._repo.config import Json

Shape = tuple[int | None, ...]
"""None stands for an axis of any length."""
_TABLE = "architectures"
_UNSTATED = object()
_SYMBOL = re.compile(r"\$(\d+)")
_NUMBER = re.compile(r"\$?\b\d+\b")
_ALWAYS_TIED = ("longt5", "mt5", "pop2piano", "t5", "udop", "umt5")
"""Their configs set `tie_word_embeddings` to true, whatever the file says."""


class Group(Struct):
    """Tensors that are there under the same conditions. In its text, `$2` is the value of the third key."""

    tensors: dict[str, str]
    """Each name with its shape, such as `2*$0/$1,?`, or `*` for any. A key in a name counts experts."""
    layers: str = ""
    """The numbered list whose items have these, such as `model.layers.$2`."""
    some: bool = False
    """Whether an item has either all of them or none, as where only some layers have experts."""
    spelling: str = ""
    """Whether the names are those on "disk" or those in "memory", where the two differ."""
    needs: list[str] = []
    """The settings that must have their defaults for them to be there. `key>0` need only be above 0."""
    fixes: list[str] = []
    """Those that must have them for the shapes to hold."""


class Trunk(Struct):
    """The body that some classes share, with the head for the vocabulary of those that have one."""

    groups: list[Group] = []
    prefix: str = ""
    """What transformers adds to a name, or takes from it, as it needs."""
    keys: list[str] = []
    """Dotted paths into the config."""
    aliases: dict[str, list[str]] = {}
    sections: dict[str, str] = {}
    """The inner configs, each with the model type that it must have, if it could have another."""
    defaults: dict[str, Any] = {}
    derived: list[str] = []
    """The settings that are computed from others if a config leaves them out."""
    head: list[str] = []
    is_tied: bool = False
    ties: list[list[str]] = []
    """Names of which any one will do."""
    renames: list[tuple[str, str, str]] = []
    """How transformers reads old names: after this prefix, a regex, and its replacement."""


class ModelType(Struct):
    classes: dict[str, str]
    """The name of each one's body."""
    heads: list[str]
    """The classes that have their body's head."""
    others: frozenset[str]
    """The last two words of the names that some class or setting may add, with # for a number."""
    bodies: dict[str, Trunk]
    base: str = ""
    """The class of a config that names none."""
    labellers: dict[str, list[str]] = {}
    """The classes that give labels, each with its weights outside the trunk. The last has a row a label."""


class Layouts(Struct):
    """How transformers holds weights in memory, where a renaming does not say it."""

    stacks: dict[str, list[list[str]]]
    """For each stack of experts, the sets of layers that one expert's rows may be stored as."""
    chunks: dict[str, list[tuple[str, list[str]]]]
    """By model type, a regex for the tensors that are cut into equal parts, and each part's replacement."""
    turned_on_disk: frozenset[str]
    """The model types whose stacks are transposed as they load, unless they are square."""
    transposed: frozenset[str]
    """Those whose experts tell PEFT that their stacks have the inputs first."""
    conv1d: dict[str, list[str]]
    """By model type, the linear layers that have their inputs first."""


@cache
def layouts() -> Layouts:
    return msgspec.convert(_tables.entry(_TABLE, "_layouts"), Layouts)


class Fit(NamedTuple):
    """How some tensors compare with what their config asks for."""

    missing: list[str]
    misshapen: list[tuple[str, Shape]]
    """Each one's name, and the shape that it should have."""
    found: set[str]


def matches(found: tuple[int, ...], shape: Shape) -> bool:
    return len(found) == len(shape) and all(b is None or a == b for a, b in zip(found, shape))


def is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _leaves(value: Any) -> list[Any]:
    return [leaf for each in value.values() for leaf in _leaves(each)] if type(value) is dict else [value]


class Architecture:
    """One class of the table, with one config. It is false if the table's entry is not for such a config."""

    def __init__(self, kind: ModelType, name: str, config: Json, *, needs_head: bool) -> None:
        self.kind, self.name, self._config = kind, name, config
        self.body = kind.bodies[kind.classes[name]]
        self._has_head = needs_head and name in kind.heads
        self._sizes = [value if is_count(value := self._stated(key)) else None for key in self.body.keys]

    def __bool__(self) -> bool:
        for path, wanted in self.body.sections.items():
            if (section := self._section(path)) is None:
                return False
            if wanted and section is not self._config and section.get("model_type", wanted) != wanted:
                return False
        return all(map(is_count, self._of_single_layers))

    @cached_attribute
    def _of_single_layers(self) -> list[Any]:
        """The settings that some layers have for themselves. Sizes leave the names as they are."""
        sections = (self._section(path) or {} for path in ("", *self.body.sections))
        return [value for each in sections for value in _leaves(each.get("per_layer_config") or {})]

    def _section(self, path: str) -> Json | None:
        section: Any = self._config
        for key in filter(None, path.split(".")):
            # Older configs have the text model's keys at the top.
            section = section.get(key, section if key == "text_config" else None)
            if not isinstance(section, dict):
                return None
        return section  # type: ignore[no-any-return]

    def _stated(self, path: str) -> Any:
        above, _, key = path.rpartition(".")
        section = self._section(above) or {}
        # transformers sets the aliases last.
        return next(
            (section[each] for each in (*self.body.aliases.get(path, ()), key) if each in section), _UNSTATED
        )

    def _holds(self, condition: str) -> bool:
        if condition == "head":
            return self._has_head
        path, _, least = condition.partition(">")
        if (value := self._stated(path)) is _UNSTATED:
            return path not in self.body.derived
        return is_count(value) and value > int(least) if least else bool(value == self.body.defaults[path])

    def _length(self, axis: str) -> int | None:
        def factor(word: str) -> int:
            return (self._sizes[int(word[1:])] or 0) if word[0] == "$" else int(word)

        above, *below = axis.replace("?", "0").split("/")
        top, bottom = math.prod(map(factor, above.split("*"))), math.prod(map(factor, below))
        return top // bottom if top and bottom and top % bottom == 0 else None

    def _expanded(self, pattern: str, most: int) -> list[str]:
        """The names that a pattern stands for. There are none if the config does not say how many."""
        counts = [range(min(self._sizes[int(key)] or 0, most)) for key in _SYMBOL.findall(pattern)]
        template = _SYMBOL.sub("{}", pattern)
        return [template.format(*numbers) for numbers in islice(product(*counts), most)]

    def _wanted(self, group: Group, most: int) -> Iterator[tuple[list[str], Shape | None]]:
        is_fixed = all(map(self._holds, group.fixes)) and not (group.layers and self._of_single_layers)
        for pattern, text in group.tensors.items():
            shape = (
                tuple(map(self._length, filter(None, text.split(",")))) if is_fixed and text != "*" else None
            )
            yield self._expanded(pattern, most), shape

    @property
    def ties(self) -> list[list[str]]:
        """The sets of names that the config makes one tensor."""
        paths = ("", *self.body.sections)
        stated = [
            each for path in paths if (each := self._stated(f"{path}.tie_word_embeddings")) is not _UNSTATED
        ]
        is_tied = any(stated) if stated else self.body.is_tied
        return [[name for name in names if is_tied or name not in self.body.head] for names in self.body.ties]

    @property
    def ties_nothing(self) -> bool:
        """Whether transformers 5 wants a tensor under every name of a tie. Version 4 untied only the head."""
        if self.body.sections or not self.body.is_tied or self._config.get("model_type") in _ALWAYS_TIED:
            return False
        return self._config.get("tie_word_embeddings") is False

    def _fit(self, nodes: Mapping[str, Node], spelling: str, plain: Callable[[str], str] | None) -> Fit:
        """`plain` gives the form in which a name of the table and a stored one are the same."""
        fit, most = Fit([], [], set()), len(nodes) + 1
        stand_ins = {} if self.ties_nothing else {name: names for names in self.ties for name in names}
        stored = {plain(name): name for name in nodes} if plain else {}
        stored_as: Callable[[str], str] = (lambda name: stored.get(plain(name), name)) if plain else str
        for group in self.body.groups:
            if group.spelling not in ("", spelling) or not all(map(self._holds, group.needs)):
                continue
            wanted = list(self._wanted(group, most))
            for start in (
                [f"{each}." for each in self._expanded(group.layers, most)] if group.layers else [""]
            ):
                if "" in group.tensors:
                    layer = plain(start) if plain else start
                    is_there = any(name.startswith(layer) for name in stored or nodes)
                    fit.missing.extend(() if is_there else [f"{start}*"])
                elif not group.some or any(stored_as(start + ends[0]) in nodes for ends, _ in wanted if ends):
                    for endings, shape in wanted:
                        _look_for([start + each for each in endings], shape, nodes, stored_as, fit)
                if len(fit.missing) > most + 1000:  # The config may ask for any number.
                    break
        # The groups leave out a head's bias. Once it is untied, its other name no longer gives it a value.
        for names in self.body.ties if self._has_head and self.ties_nothing else ():
            if any(stored_as(name) in nodes for name in names):
                biases = (name for name in names if f"{name.removesuffix('bias')}weight" in self.body.head)
                fit.missing.extend(n for n in biases if stored_as(n) not in nodes and n not in fit.missing)
        missing = [
            n for n in fit.missing if not any(stored_as(each) in nodes for each in stand_ins.get(n, ()))
        ]
        return fit._replace(missing=missing)

    def stripped(self, name: str) -> str:
        """The name without the trunk's prefix."""
        prefix = f"{self.body.prefix}."
        return name.removeprefix(prefix).removeprefix(prefix)

    @cached_attribute
    def _renames(self) -> list[tuple[str, re.Pattern[str], str]]:
        every = [*self.body.renames, *(_tables.entry(_TABLE, "_about") or {})["renames"]]
        return [(scope, re.compile(regex), new) for scope, regex, new in every]

    def in_memory(self, name: str) -> str:
        """What transformers calls a stored tensor once it has loaded it."""
        for scope, regex, new in self._renames:
            top = (
                next((each for each in (f"{self.body.prefix}.{scope}", scope) if name.startswith(each)), None)
                if scope
                else ""
            )
            if top is not None and (match := regex.search(rest := name[len(top) :])):
                name = top + rest.replace(match[0], new.replace(r"\1", (match.groups("") or ("",))[0]), 1)
        return name

    def _renamed(self, name: str) -> str:
        return self.stripped(self.in_memory(name))

    def outline(self, name: str) -> str:
        """The `stripped` name, with `#` for each number."""
        return self.stripped(_NUMBER.sub("#", name))

    def _patterns(self, *spellings: str) -> dict[str, str]:
        groups = (group for group in self.body.groups if group.spelling in spellings)
        return {f"{g.layers}.{name}".lstrip("."): shape for g in groups for name, shape in g.tensors.items()}

    def rebuilt(self, names: Iterable[str]) -> set[str]:
        """The stored tensors that transformers cuts, joins or rearranges as it loads them."""
        on_disk = set(map(self.outline, self._patterns("disk")))
        loaded = set(map(self.outline, self._patterns("", "memory")))
        stays = cache(lambda outline: self.outline(self.in_memory(outline.replace("#", "0"))) in loaded)
        outlines = ((name, _NUMBER.sub("#", name)) for name in (names if on_disk else ()))
        return {name for name, each in outlines if self.stripped(each) in on_disk and not stays(each)}

    def built(self, names: Collection[str]) -> Iterator[str]:
        """The matrices that a loaded model may have, and that none of these becomes by a renaming."""
        outlines = {_NUMBER.sub("0", name) for name in names}
        taken = {self.outline(self.in_memory(name)) for name in outlines}
        for pattern, shape in self._patterns("memory").items():
            if shape.count(",") == 1 and self.outline(pattern) not in taken:
                yield from self._expanded(pattern, len(names))

    def may_use(self, name: str) -> bool:
        """Whether some class or setting of this model type has a tensor with such a name."""

        def is_other(name: str) -> bool:
            return _NUMBER.sub("#", ".".join(name.rsplit(".", 2)[-2:])) in self.kind.others

        return is_other(name) or is_other(self._renamed(name))

    def fit(self, nodes: Mapping[str, Node]) -> Fit:
        """The comparison under that one of transformers' ways of reading names which finds the most."""
        spellings = ("disk", "memory") if any(group.spelling for group in self.body.groups) else ("disk",)
        tried = []
        for plain, spelling in product((None, self.stripped, self._renamed), spellings):
            tried.append(fit := self._fit(nodes, spelling, plain))
            if not fit.missing and 10 * len(fit.found) >= 9 * len(nodes):
                return fit
        return max(tried, key=lambda fit: (len(fit.found), -len(fit.missing)))


def _look_for(
    names: list[str],
    shape: Shape | None,
    nodes: Mapping[str, Node],
    stored_as: Callable[[str], str],
    fit: Fit,
) -> None:
    stored = names if stored_as is str else list(map(stored_as, names))
    shapes = {None if node is None else node.shape for node in map(nodes.get, stored)}
    if None in shapes:
        fit.missing.extend(name for name, each in zip(names, stored) if each not in nodes)
        stored = [each for each in stored if each in nodes]
    fit.found.update(stored)
    if shape is not None and not all(each is None or matches(each, shape) for each in shapes):
        fit.misshapen.extend((each, shape) for each in stored if not matches(nodes[each].shape, shape))


def model_type(name: str) -> ModelType | None:
    entry = _tables.entry(_TABLE, name) or {}
    return msgspec.convert(entry, ModelType) if "classes" in entry else None


def architecture_of(config: Json, *, needs_head: bool, takes_any_class: bool) -> Architecture | None:
    """None for an unknown model type, and for an unknown class unless it `takes_any_class`."""
    if (kind := model_type(str(config.get("model_type")))) is None:
        return None
    named = config.get("architectures")
    name = str(named[0]) if named and isinstance(named, list) else kind.base
    name = kind.base if name not in kind.classes and takes_any_class else name
    return Architecture(kind, name, config, needs_head=needs_head) if name in kind.classes else None
