"""Choosing tensors by name, and giving them new names."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from ckptio._core.errors import ArgumentError, quote
from ckptio._core.names import matches, matching, nearest
from ckptio._core.options import Renaming
from ckptio._edits.replacing import with_weights
from ckptio._repo.model import Model


def _new_names(names: Iterable[str], new_name: Callable[[str], str | None]) -> dict[str, str]:
    """The old name for each new one, without those whose new name is None."""
    old_names: dict[str, str] = {}
    for old in names:
        new = new_name(old)
        if new is not None and old_names.setdefault(new, old) != old:
            raise ArgumentError(f"both {quote(old_names[new])} and {quote(old)} would be named {quote(new)}")
    return old_names


def _with_names(model: Model, old_names: Mapping[str, str], *, of_weights: bool = False) -> Model:
    """The model with only these tensors. The names are the stored ones, or with `of_weights` the plain."""
    skipped = {new: model.skipped[old] for new, old in old_names.items() if old in model.skipped}
    kept = {new: old for new, old in old_names.items() if new not in skipped} if skipped else old_names
    if of_weights and model.values.has_scales:
        return replace(with_weights(model, kept), skipped=skipped)
    return replace(model, stored={new: model.stored[old] for new, old in kept.items()}, skipped=skipped)


def weights_matching(model: Model, globs: str | Iterable[str]) -> set[str]:
    """The plain names that any glob matches. A glob that matches none is an error."""
    globs, names = [globs] if isinstance(globs, str) else list(globs), model.values.names
    for glob in globs if model.values.has_scales else ():
        if not matches(glob, names) and matches(glob, model.stored):
            raise ArgumentError(
                f"{quote(glob)} matches only codes or scales, which are in `ckpt.stored` (--stored)"
            )
    return matching(globs, names.keys() | model.skipped.keys() if model.skipped else names)


def selected(
    model: Model, globs: Iterable[str] = (), exclude: str | Iterable[str] = (), *, of_weights: bool = False
) -> Model:
    """The tensors that match any of the `globs` (all, if there is none), and none in `exclude`.

    A weight's plain name stands for its codes and scales. Without `of_weights`, a stored name matches too.
    """
    values = model.values
    names = [*(values if of_weights else model.stored), *model.skipped]
    expands = values.has_scales and not of_weights
    known = () if of_weights else dict.fromkeys([*names, *(values if expands else ())])

    def matched(globs: str | Iterable[str]) -> set[str]:
        found = weights_matching(model, globs) if of_weights else matching(globs, known)
        return (
            found.union(*(values.stored_names(name) for name in found if name in values))
            if expands
            else found
        )

    chosen, excluded = matched(globs) if globs else None, matched(exclude)
    kept = {name: name for name in names if (chosen is None or name in chosen) and name not in excluded}
    return _with_names(model, kept, of_weights=of_weights)


def selected_in_each(models: Sequence[Model], globs: Iterable[str]) -> list[Model]:
    """The weights that match any of the `globs`, in each model. A glob must match in one at least."""
    listed = [[*model.values, *model.skipped] for model in models]
    chosen = matching(globs, dict.fromkeys(chain(*listed)))
    return [
        _with_names(model, {name: name for name in names if name in chosen}, of_weights=True)
        for model, names in zip(models, listed)
    ]


def under(model: Model, prefix: str) -> Model:
    """The module called `prefix`, without that in its names. A pipeline's component becomes a repo."""
    prefix = prefix.removesuffix(".")
    start = f"{prefix}."
    names = [*model.starting_with(start), *(name for name in model.skipped if name.startswith(start))]
    below = _with_names(model, {name[len(start) :]: name for name in names})
    if not below.stored and not below.skipped:
        tops = dict.fromkeys(name.rpartition(".")[0] or name for name in model.stored)
        raise ArgumentError(f"no tensor is under {quote(prefix)}{nearest(prefix, tops)}")
    if not (prefix and model.source and prefix in model.components):
        return below
    component = model.components[prefix]
    if model.config.given is not None:
        component = replace(component, config=model.config.after(component.config))
    return replace(below, components={"": component}, source=model.source.component(prefix))


def renamed(model: Model, renaming: Renaming, *, of_weights: bool = False) -> Model:
    """New names from a mapping of those that change, a function of the old name, or pairs for `re.sub`.

    With `of_weights` they are plain names, and scales follow their weight. Otherwise they are the stored
    names, unless that would leave the scales of a renamed weight behind.
    """
    values = model.values
    if isinstance(renaming, Mapping):
        for name in renaming:
            if name not in values and name not in model.skipped and (of_weights or name not in model.stored):
                raise model.key_error(name)
        return renamed(model, lambda name: renaming.get(name, name), of_weights=of_weights)
    if isinstance(renaming, tuple):
        for pattern, replacement in renaming:
            if not any(map((expression := re.compile(pattern)).search, chain(model.stored, model.values))):
                raise ArgumentError(f"the renaming pattern {quote(pattern)} matches no tensor")
            model = renamed(model, partial(expression.sub, replacement))
        return model

    def checked(name: str) -> str:
        if not isinstance(new := renaming(name), str):
            raise TypeError(f"the new name of {quote(name)} is {new!r}; to drop tensors, use select")
        return new

    if values.has_scales and not of_weights:
        moved = (name for name in values if values.stem(name) is not None and checked(name) != name)
        of_weights = any(checked(each) == each for name in moved for each in values.stored_names(name))
    names = [*(values if of_weights else model.stored), *model.skipped]
    return _with_names(model, _new_names(names, checked), of_weights=of_weights)
