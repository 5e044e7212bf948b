"""The layer that each tensor is in, and the part that it plays there."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, partial

# The 3 of `layers.3.mlp`, and that of `layer_3/kernel` or `block3.conv`.
_WHOLE = re.compile(r"[0-9](?<![^./].)[0-9]{0,8}(?![^./])")
_ENDING = re.compile(r"(?<![0-9])[0-9]{1,9}(?=[./])")
_NUMBER = re.compile(f"(?=[0-9])(?:({_WHOLE.pattern})|{_ENDING.pattern})")
_LAYER_WORD = re.compile(r"(layer|block)s?[-_]?$", re.IGNORECASE)
_WHOLE_STAR = re.compile(r"(?<![^./])\*")

Parts = dict[str, dict[int | None, float]]


def _counting(names: Sequence[str]) -> set[str]:
    """The starts of names that go on with one number here and another there."""
    starts = {(name[: at.start()], at[0]) for name in names for at in _ENDING.finditer(name)}
    return {start for start, count in Counter(start for start, _ in starts).items() if count > 1}


def layers_and_parts(names: Sequence[str]) -> tuple[list[int | None], list[str]]:
    """Each name's layer or None, and the name with `*` for that.

    The layer is the first number that is a level of its own, or that ends one and counts. That of `layer4` or
    `h7` does, and that of `gpt2` or a lone `conv1` does not.
    """
    counting = cache(partial(_counting, names))

    def is_layer(at: re.Match[str]) -> object:
        return at[1] or _LAYER_WORD.search(start := at.string[: at.start()]) or start in counting()

    layers: list[int | None] = []
    parts: list[str] = []
    layer, head, starred = None, "", ""
    for name in names:
        # Neighbours are mostly of one layer.
        if not (head and name.startswith(head)):
            at = next(filter(is_layer, _NUMBER.finditer(name)), None)
            layer, head, starred = None, "", ""
            if at:
                layer, head = int(at[0]), name[: at.end() + 1]
                starred = f"{name[: at.start()]}*{head[at.end() :]}"
        layers.append(layer)
        parts.append(starred + name.removeprefix(head))
        if head == name:  # `w.1` is no start of `w.10`.
            head = ""
    return layers, parts


def _arranged(values: list[tuple[str, float]], merge: bool) -> Parts:
    found: defaultdict[str, defaultdict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    for layer, part, (_, value) in zip(*layers_and_parts([name for name, _ in values]), values):
        if merge and layer is not None:
            part = (_WHOLE if _WHOLE_STAR.search(part) else _NUMBER).sub("*", part)
        found[part][layer].append(value)
    return {
        part: {layer: sum(each) / len(each) for layer, each in layers.items()}
        for part, layers in found.items()
    }


def by_layer(values: list[tuple[str, float]], most: int) -> Parts:
    """Arrange values by part and layer.

    If that leaves more than `most` parts, as experts do, those that differ only in a number are averaged.
    """
    parts = _arranged(values, merge=False)
    layered = sum(None not in layers for layers in parts.values())
    return parts if layered <= most else _arranged(values, merge=True)
