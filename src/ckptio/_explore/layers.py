"""The layer that each tensor is in, and the part that it plays there."""

import re
from collections import defaultdict
from collections.abc import Sequence

# A whole component such as the 3 of `layers.3.mlp`; failing that, the 3 of `layer_3/kernel` or `block3.conv`.
_WHOLE = re.compile(r"[0-9](?<![^./].)[0-9]{0,8}(?![^./])")
_ENDING = re.compile(r"(?<![0-9])[0-9]{1,9}(?=[./])")

Parts = dict[str, dict[int | None, float]]


def _number_in(names: Sequence[str]) -> re.Pattern[str]:
    return _WHOLE if any(map(_WHOLE.search, names)) else _ENDING


def layers_and_parts(names: Sequence[str]) -> tuple[list[int | None], list[str]]:
    """Each name's layer, which is its first number or None, and the name with `*` for that."""
    found = list(map(_number_in(names).search, names))
    parts = [f"{name[: at.start()]}*{name[at.end() :]}" if at else name for name, at in zip(names, found)]
    return [int(at[0]) if at else None for at in found], parts


def _arranged(values: list[tuple[str, float]], merge: bool) -> Parts:
    number = _number_in([name for name, _ in values])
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
