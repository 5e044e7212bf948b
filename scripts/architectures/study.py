"""Finding how a class's tensors depend on its config, by changing one setting at a time.

Doubling a size shows its power in each axis. Other values then test that product, and an axis that fails is
unknown. A tensor that any other setting removes or reshapes is checked only where that setting is as it was.
"""

import inspect
import math
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import cycle, islice
from typing import Any, NamedTuple

from architectures.building import (
    Settings,
    Shape,
    Tensors,
    build,
    locate,
    readers,
    saving_conversions,
    sections,
    spy,
    tensors_of,
)

SPELLINGS = ("memory", "disk")
_NUMBER = re.compile(r"(?:(?<=\.)|(?<=\.expert_))\d+(?=\.|$)")
_COUNT = re.compile(r"\{([^}]+)\}")
_COUNTING = re.compile("layer|expert|depth|block")
_MOST_ALTERNATIVES = 8


class Seen(NamedTuple):
    """The tensors of one pattern in one build."""

    layers: frozenset[int]
    """The places in the outermost list that have all of theirs."""
    shape: Shape | None
    """None if they differ."""


@dataclass
class Rule:
    """What is known of the tensors of one pattern."""

    first: Seen
    axes: list[dict[str, int] | None] | None
    """For each axis, the power of each key."""
    layers: tuple[object, ...] = ()
    """If only some layers have it, which: in the short model, at full depth, and by lists of layer types."""
    siblings: list[tuple[str, str]] = field(default_factory=list)
    """All the patterns that just those layers have."""
    needs: set[str] = field(default_factory=set)
    """The conditions under which it is there."""
    fixes: set[str] = field(default_factory=set)
    """Those under which it has its shape."""


def _lists(names: Iterable[str]) -> dict[str, int]:
    """The length of each numbered list, by its name with # for the numbers in that."""
    lengths: dict[str, int] = defaultdict(int)
    for name in names:
        for match in _NUMBER.finditer(name):
            path = _NUMBER.sub("#", name[: match.start()])
            lengths[path] = max(lengths[path], int(match[0]) + 1)
    return lengths


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_words(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, str) for each in value)


class Study:
    def __init__(self, model_class: Any, config: Any, model: Any) -> None:
        self.model_class, self.config, self.conversions = model_class, config, saving_conversions(model)
        self.readers = readers(model_class, config, {})
        self.defaults = {path: self._default(path) for path in self.readers}
        self.small: dict[str, Any] = {}
        self.counts: dict[str, str] = {}
        """The key that gives the length of each numbered list."""
        self.others: set[str] = set()
        self.rules: dict[tuple[str, str], Rule] = {}
        self._shorten_lists(list(model.state_dict()))

    def _default(self, path: str) -> Any:
        section, key = locate(self.config, path)
        return vars(section).get(key)

    def value(self, path: str, settings: Settings | None = None) -> Any:
        return {**self.small, **(settings or {})}.get(path, self.defaults[path])

    def tensors(self, settings: Settings) -> Tensors | None:
        model = build(self.model_class, self.config, {**self.small, **settings})
        return tensors_of(model, self.conversions) if model else None

    def _resized(self, path: str, count: int) -> dict[str, Any]:
        """The settings for another count, with the lists that have a value for each layer."""
        (section, key), old = locate(self.config, path), self.defaults[path]
        lists = {
            path.removesuffix(key) + name: list(islice(cycle(value), count))
            for name, value in vars(section).items()
            if isinstance(value, list | tuple) and len(value) == old and (old > 4 or _is_words(value))
        }
        return {path: count, **lists}

    def _lengths(self, settings: Settings, spelling: str) -> dict[str, int]:
        model = build(self.model_class, self.config, {**self.small, **settings})
        found = tensors_of(model, self.conversions * (spelling == "disk")) if model else None
        return _lists([*found.disk, *found.others] if found else [])

    def _shorten_lists(self, names: list[str]) -> None:
        """Find the keys that count layers and experts, and make those few, so that building is quick."""
        for spelling in SPELLINGS:
            if spelling == "disk":
                names = list(found.disk) if (found := self.tensors({})) else []
            for path in (path for path, value in self.defaults.items() if _is_size(value)):
                old = self.value(path)
                if not (lists := [each for each, n in _lists(names).items() if n == old]):
                    continue
                kinds = {_NUMBER.sub("#", name): name for name in reversed(names)}.values()
                below = (name for name in kinds if _NUMBER.sub("#", name).startswith(tuple(lists)))
                least = max(2, *(n for each, n in _lists(below).items() if each in lists))
                for count in [least] * (least < old) + [old + 1]:
                    settings = self._resized(path, count)
                    lengths = self._lengths(settings, spelling)
                    following = [each for each in lists if lengths[each] == count]
                    # A size may equal a list's length by chance, while something else sets that length.
                    if following and not _COUNTING.search(path.rpartition(".")[2]):
                        lengths = self._lengths({k: v for k, v in settings.items() if k != path}, spelling)
                        following = [each for each in following if lengths[each] != count]
                    if following:
                        self.counts |= dict.fromkeys(following, path)
                        self.small |= settings if count < old else {}
                        break

    def pattern(self, name: str) -> tuple[str, tuple[int, ...]]:
        """The name with `{key}` for each number that a key counts, and those numbers."""
        numbers = []

        def counted(match: re.Match[str]) -> str:
            if key := self.counts.get(_NUMBER.sub("#", name[: match.start()])):
                numbers.append(int(match[0]))
            return f"{{{key}}}" if key else match[0]

        return _NUMBER.sub(counted, name), tuple(numbers)

    def observe(self, settings: Settings) -> dict[tuple[str, str], Seen] | None:
        """Each pattern of each spelling. That of a list itself ends with its count."""
        if (found := self.tensors(settings)) is None:
            return None
        self.others |= found.others
        shapes: dict[tuple[str, str], dict[tuple[int, ...], Shape | None]] = defaultdict(dict)
        for spelling in SPELLINGS:
            for name, shape in getattr(found, spelling).items():
                pattern, numbers = self.pattern(name)
                shapes[spelling, pattern][numbers or (0,)] = shape
                if numbers:
                    shapes[spelling, pattern[: pattern.index("}") + 1]][numbers[:1]] = None
        seen = {}
        for each, by_number in shapes.items():
            inner = math.prod(self.value(key, settings) or 0 for key in _COUNT.findall(each[1])[1:])
            outer = [numbers[0] for numbers in by_number]
            layers = frozenset(number for number in set(outer) if outer.count(number) == inner)
            seen[each] = Seen(
                layers, distinct.pop() if len(distinct := set(by_number.values())) == 1 else None
            )
            if self.rules and each not in self.rules:
                self.others.add(each[1])
        return seen

    def _all_layers(self, pattern: str, settings: Settings) -> frozenset[int]:
        key = _COUNT.search(pattern)
        return frozenset(range((self.value(key[1], settings) or 0) if key else 1))

    def _removed(self, seen: dict[tuple[str, str], Seen], settings: Settings) -> Iterator[Rule]:
        for each, rule in self.rules.items():
            layers = [
                seen[other].layers if other in seen else frozenset() for other in (each, *rule.siblings)
            ]
            wanted = frozenset().union(*layers) if rule.siblings else self._all_layers(each[1], settings)
            if not layers[0] >= wanted:
                yield rule

    def _start(self) -> bool:
        """Make a rule of each pattern. Only the full depth shows which of them every layer has."""
        first = self.observe({})
        outer = {key for path, key in self.counts.items() if "#" not in path}
        full = {k: v for key in outer for k, v in self._resized(key, self.defaults[key]).items()}
        if not first or not (deep := self.observe(full)):
            return False
        kinds = defaultdict(list)
        for each, seen in first.items():
            later = deep.get(each, Seen(frozenset(), None))
            axes: Any = [{} for _ in seen.shape] if seen.shape is not None and later.shape else None
            self.rules[each] = rule = Rule(seen, axes)
            if (seen.layers, later.layers) != (
                self._all_layers(each[1], {}),
                self._all_layers(each[1], full),
            ):
                rule.layers = seen.layers, later.layers
                rule.siblings = kinds[each[0], each[1].partition("}")[0], rule.layers]
                rule.siblings.append(each)
        self._deep = deep, full
        return True

    def _wrong_axes(self, rule: Rule, seen: Seen | None, settings: Settings) -> list[int]:
        """The axes that the rule gets wrong. As in ckptio, a product that is no whole number says nothing."""
        if seen is None or not rule.axes or not rule.first.shape:
            return []
        if seen.shape is None or len(seen.shape) != len(rule.axes):
            return list(range(len(rule.axes)))
        wrong = []
        for at, powers in enumerate(rule.axes):
            if powers is not None and all(_is_size(self.value(key, settings)) for key in powers):
                ratios = (Fraction(self.value(k, settings), self.value(k)) ** n for k, n in powers.items())
                length = math.prod(ratios, start=Fraction(rule.first.shape[at]))
                wrong += [at] if length.denominator == 1 and length != seen.shape[at] else []
        return wrong

    def _forget_wrong_axes(self, seen: dict[tuple[str, str], Seen], settings: Settings) -> None:
        for each, rule in self.rules.items():
            for at in self._wrong_axes(rule, seen.get(each), settings):
                rule.axes[at] = None  # type: ignore[index]

    def _below_readers(self, path: str) -> Iterator[Rule]:
        """The rules that a key may bear on. The modules that read it are known only by names in memory."""
        tops = tuple(_NUMBER.sub("#", f"{name}.").lstrip(".") for name in self.readers[path])
        inside = {e for e in self.rules if _NUMBER.sub("#", _COUNT.sub("#", e[1])).startswith(tops)}
        renamed = {each for each in self.rules if ("memory", each[1]) not in self.rules}
        is_any_renamed = any(("disk", pattern) not in self.rules for _, pattern in inside)
        return (self.rules[each] for each in inside | (renamed if is_any_renamed else set()))

    def _vary_size(self, path: str) -> None:
        old, is_fitted = self.value(path), False
        # A width must stay a multiple of the number of heads.
        divisors = (self.value(key) for key in self.defaults if re.search("head|group", key) and key != path)
        step = math.lcm(*(each for each in divisors if _is_size(each) and each < old and old % each == 0))
        values = [2 * old, *[old // 2] * (old % 2 == 0 and old > 2), *[old + step] * ("head" not in path)]
        for new in dict.fromkeys(values):
            settings = self._resized(path, new) if path in self.counts.values() else {path: new}
            if (seen := self.observe(settings)) is None:
                continue
            for each, rule in self.rules.items() if not is_fitted else ():
                shape = seen[each].shape if each in seen else None
                for powers, before, after in zip(rule.axes or (), rule.first.shape or (), shape or ()):
                    fits = (n for n in (1, -1, 2, -2, 3) if before * Fraction(new, old) ** n == after)
                    if powers is not None and before != after:
                        powers[path] = next(fits, 1)
            is_fitted = True
            self._forget_wrong_axes(seen, settings)
            for rule in self._removed(seen, settings):
                rule.needs.add(path)
        # A size that cannot be changed alone may yet count the items of a list.
        may_count = not is_fitted and old in _lists(pattern for _, pattern in self.rules).values()
        for rule in () if is_fitted else self._below_readers(path):
            (rule.needs if may_count else rule.fixes).add(path)

    def _is_per_layer(self, path: str) -> bool:
        old, above = self.defaults[path], path.rpartition(".")[0]
        counts = (self.defaults[key] for key in self.counts.values() if key.rpartition(".")[0] == above)
        return isinstance(old, list | tuple) and len(old) in counts and (len(old) > 4 or _is_words(old))

    def _is_tried_list(self, path: str) -> bool:
        """Whether it is a list of numbers for which a few trials do. Others lay out a network's stages."""
        old = self.value(path)
        kinds = set(map(type, old)) if isinstance(old, list | tuple) else {None}
        return kinds == {float} or (kinds <= {int, float, bool} and self._is_per_layer(path))

    def _alternatives(self, path: str, compared: list[Any]) -> list[Any]:
        """The other values at which the model's code may take another way."""
        (section, key), old = locate(self.config, path), self.value(path)
        declared = getattr(section, "__dataclass_fields__", {}).get(key)
        found: list[Any] = [None] if declared and "None" in str(declared.type) and old is not None else []
        if isinstance(old, bool):
            found = [not old]
        elif old is None or old in ([], ()):
            found = [True, 48, [0], [1]]
        elif isinstance(old, str) or _is_words(old):
            own = {old} if isinstance(old, str) else set(old)
            module = sys.modules[self.model_class.__module__]
            tables = [each for each in vars(module).values() if type(each) is dict and own & each.keys()]
            words = {each for each in (*compared, *(key for each in tables for key in each)) if each}
            words = sorted({each for each in words if isinstance(each, str)} - own) + ["?"] * bool(words)
            found += words if isinstance(old, str) else [[word] * len(old) for word in [*words, *sorted(own)]]
            # A list of layers' kinds that no key counts may itself say how many there are.
            found = [old[:1]] * (_is_words(old) and not self._is_per_layer(path)) + found
        elif self._is_tried_list(path):
            found += [[0] * len(old), [2 * each + 1 for each in old], []]
        elif isinstance(old, float) or (isinstance(old, int) and old <= 0):
            found += [] if re.search("drop|eps|initializer", key) and not compared else [old * 2 or 1, 2, 0]
        elif isinstance(old, int) and (limits := sorted({n for n in compared if type(n) is int} - {old})):
            found += [0, 1, *limits[:2], *limits[-1:]]
        unique = {repr(each): each for each in found if each != old}
        return list(unique.values())[:_MOST_ALTERNATIVES]

    def _try(self, settings: Settings, conditions: set[str]) -> bool | None:
        """Put the conditions on each rule that fails, and has none of them yet. True if anything changed."""
        if (seen := self.observe(settings)) is None:
            return None
        is_per_layer = len(settings) == 1 and all(map(self._is_per_layer, settings))
        in_layers = {id(rule) for (_, pattern), rule in self.rules.items() if "{" in pattern}
        for rule in list(self._removed(seen, settings)):
            if is_per_layer and id(rule) in in_layers:
                rule.layers += (repr(settings),)
            elif rule.needs.isdisjoint(settings):
                rule.needs |= conditions
        for each, rule in self.rules.items():
            if self._wrong_axes(rule, seen.get(each), settings) and rule.fixes.isdisjoint(settings):
                rule.fixes |= conditions
        return seen != {each: rule.first for each, rule in self.rules.items()}

    def _vary_settings(self) -> None:
        compared: dict[str, list[Any]] = {path: [] for path in self.defaults}
        spies = {path: spy(self.value(path), compared[path]) for path in self.defaults}
        build(self.model_class, self.config, self.small | {k: v for k, v in spies.items() if v is not None})
        telling = {}
        for path in self.defaults:
            old = self.value(path)
            if (
                old
                and isinstance(old, list | tuple | dict)
                and not (_is_words(old) or self._is_tried_list(path))
            ):
                for rule in self._below_readers(path):
                    rule.needs.add(path)
            for new in self._alternatives(path, compared[path]):
                # Often 0 or None turns off what a size measures.
                is_off = _is_size(old) and (new or 0) < min(old, 2)
                if self._try({path: new}, {f"{path}>{new or 0}" if is_off else path}) and not (
                    _is_size(old) or self._is_per_layer(path)
                ):
                    telling[path] = new
        chance = random.Random(0)
        for share in (1, 0.5, 0.5, 0.5) if len(telling) > 1 else ():
            some = {path: new for path, new in telling.items() if chance.random() < share}
            self._try(some, set(some))

    def run(self) -> bool:
        """False if transformers cannot build or save the model."""
        if not self._start():
            return False
        for path in self.defaults:
            if _is_size(self.value(path)):
                self._vary_size(path)
        self._forget_wrong_axes(*self._deep)
        labels = {f"{prefix}id2label": dict(enumerate("abcdefg")) for prefix in sections(self.config)}
        self._forget_wrong_axes(self.observe(labels) or {}, {})
        self._vary_settings()
        return True

    def is_derived(self, path: str) -> bool:
        """Whether a config that leaves the key out gets a value that is computed from others."""
        section, key = locate(self.config, path)
        declared = inspect.signature(type(section)).parameters.get(key)
        default = declared.default if declared else None
        plain = (list(each) if isinstance(each, tuple) else each for each in (default, self.defaults[path]))
        return next(plain) != next(plain)

    @property
    def sections(self) -> dict[str, Any]:
        """The inner configs that the model reads."""
        inner = sections(self.config).items()
        return {p[:-1]: each for p, each in inner if p and any(key.startswith(p) for key in self.defaults)}
