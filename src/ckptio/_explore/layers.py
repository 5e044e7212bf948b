"""A column of a table, arranged by layer and by the part that each tensor plays in it."""

import re
from collections import defaultdict

# A whole component such as the 3 of `layers.3.mlp`; failing that, the 3 of `layer_3/kernel` or `block3.conv`.
_WHOLE = re.compile(r"(?<![^./])[0-9]{1,9}(?![^./])")
_ENDING = re.compile(r"(?<![0-9])[0-9]{1,9}(?=[./])")

Parts = dict[str, dict[int | None, float]]


def _arranged(values: list[tuple[str, float]], merge: bool) -> Parts:
    number = _WHOLE if any(_WHOLE.search(name) for name, _ in values) else _ENDING
    found: defaultdict[str, defaultdict[int | None, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, value in values:
        layer = number.search(name)
        found[number.sub("*", name, count=0 if merge else 1)][int(layer[0]) if layer else None].append(value)
    return {
        part: {layer: sum(each) / len(each) for layer, each in layers.items()}
        for part, layers in found.items()
    }


def by_layer(values: list[tuple[str, float]], most: int) -> Parts:
    """Arrange values by part and layer. A name's first number is its layer, which is None if it has none.

    If that leaves more than `most` parts, as experts do, those that differ only in a number are averaged.
    """
    parts = _arranged(values, merge=False)
    layered = sum(None not in layers for layers in parts.values())
    return parts if layered <= most else _arranged(values, merge=True)
