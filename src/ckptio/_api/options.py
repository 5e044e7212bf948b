"""The options of a conversion as the keywords of the public functions."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from ckptio._api.checkpoint import Checkpoint, model_of
from ckptio._api.recipes import Recipe
from ckptio._convert.planner import check_options
from ckptio._core.errors import ArgumentError, blaming
from ckptio._core.options import OPTIONS, Options
from ckptio._edits.apply import MILA

F = TypeVar("F", bound=Callable[..., Any])


def parsed(
    keywords: Mapping[str, Any],
    accepted: Collection[str] = OPTIONS,
    base: Options | None = None,
    *,
    in_bulk: bool = False,
) -> Options:
    """The checked options, with a recipe and an adapter as the edits take them."""
    options = (base or Options()).parse(keywords, accepted)
    if isinstance(options.adapter, Checkpoint):
        options = replace(options, adapter=model_of(options.adapter))
    with blaming("recipe"):
        if options.recipe not in (None, MILA):
            options = replace(options, recipe=Recipe(options.recipe))
    with blaming("allow"):
        if not in_bulk and any(":" in each for each in options.allow):
            raise ArgumentError("CODE:GLOB chooses among the repos of a bulk run: give the code alone")
    check_options(options)
    return options


def takes_options(names: Collection[str] = OPTIONS) -> Callable[[F], F]:
    """Spell out a function's `**options` in its signature and its docstring, for Shift-Tab."""

    def spell_out(function: F) -> F:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=OPTIONS[n].default) for n in names
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *added])
        if function.__doc__:  # Python's -OO removes it.
            head, tail = inspect.cleandoc(function.__doc__).split(">>>", 1)
            lines = "".join(f"    {name}: {OPTIONS[name].help}\n" for name in names)
            function.__doc__ = f"{head}Options:\n{lines}\n>>>{tail}"
        return function

    return spell_out
