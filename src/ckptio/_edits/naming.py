"""Choosing tensors by name, and giving them new names."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from ckptio._core.errors import ArgumentError, quote
from ckptio._core.names import matching, missing, nearest
from ckptio._core.options import Renaming
from ckptio._repo.model import Model


def _with_names(model: Model, new_name: Callable[[str], str | None]) -> Model:
    """The model with each tensor under its new name, and without those whose new name is None."""
    old_names: dict[str, str] = {}
    for old in [*model.stored, *model.skipped]:
        new = new_name(old)
        if new is not None and old_names.setdefault(new, old) != old:
            raise ArgumentError(f"both {quote(old_names[new])} and {quote(old)} would be named {quote(new)}")
    return replace(
        model,
        stored={new: model.stored[old] for new, old in old_names.items() if old in model.stored},
        skipped={new: model.skipped[old] for new, old in old_names.items() if old in model.skipped},
    )


def selected(model: Model, globs: Iterable[str] = (), exclude: str | Iterable[str] = ()) -> Model:
    """The tensors that match any of the `globs` (all, if there is none), and none in `exclude`."""
    names = model.stored.keys() | model.skipped.keys() if model.skipped else model.stored.keys()
    chosen = (matching(globs, names) if globs else set(names)) - matching(exclude, names)
    return _with_names(model, lambda name: name if name in chosen else None)


def under(model: Model, prefix: str) -> Model:
    """The module called `prefix`, without that in its names. A pipeline's component becomes a repo."""
    prefix = prefix.removesuffix(".")
    start = f"{prefix}."
    below = _with_names(model, lambda name: name.removeprefix(start) if name.startswith(start) else None)
    if not below.stored and not below.skipped:
        tops = dict.fromkeys(name.rpartition(".")[0] or name for name in model.stored)
        raise ArgumentError(f"no tensor is under {quote(prefix)}{nearest(prefix, tops)}")
    if not (prefix and model.source and prefix in model.components):
        return below
    component = model.components[prefix]
    if model.config.given is not None:
        component = replace(component, config=model.config.after(component.config))
    return replace(below, components={"": component}, source=model.source.component(prefix))


def renamed(model: Model, renaming: Renaming) -> Model:
    """New names from a mapping of those that change, a function of the old name, or pairs for `re.sub`."""
    if isinstance(renaming, Mapping):
        for name in renaming.keys() - model.stored.keys() - model.skipped.keys():
            raise KeyError(missing(str(name), model.stored))
        return renamed(model, lambda name: renaming.get(name, name))
    if isinstance(renaming, tuple):
        for pattern, replacement in renaming:
            if not any(map((expression := re.compile(pattern)).search, model.stored)):
                raise ArgumentError(f"the renaming pattern {quote(pattern)} matches no tensor")
            model = _with_names(model, partial(expression.sub, replacement))
        return model

    def checked(name: str) -> str:
        if not isinstance(new := renaming(name), str):
            raise TypeError(f"the new name of {quote(name)} is {new!r}; to drop tensors, use select")
        return new

    return _with_names(model, checked)
