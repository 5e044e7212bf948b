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
from ckptio._edits.translate import TRANSFORMERS
from ckptio._storage.urls import or_filesystem

F = TypeVar("F", bound=Callable[..., Any])

# Only Python can give one. It travels as the storage options of its side.
_FILESYSTEMS = {"source_options": "source_filesystem", "dest_options": "dest_filesystem"}


def parsed(
    keywords: Mapping[str, Any],
    accepted: Collection[str] = OPTIONS,
    base: Options | None = None,
    *,
    in_bulk: bool = False,
) -> Options:
    """The checked options, with a recipe and an adapter as the edits take them."""
    keywords = dict(keywords)
    for side, name in _FILESYSTEMS.items():
        if side in accepted and (filesystem := keywords.pop(name, None)) is not None:
            with blaming(name):
                keywords[side] = or_filesystem(keywords.get(side), filesystem)
    options = (base or Options()).parse(keywords, accepted)
    if isinstance(options.adapter, Checkpoint):
        options = replace(options, adapter=model_of(options.adapter))
    with blaming("recipe"):
        if options.recipe not in (None, MILA, TRANSFORMERS):
            options = replace(options, recipe=Recipe(options.recipe))
    with blaming("allow"):
        if not in_bulk and any(":" in each for each in options.allow):
            raise ArgumentError("CODE:GLOB chooses among the repos of a bulk run: give the code alone")
    check_options(options)
    return options


def takes_options(names: Collection[str] = OPTIONS) -> Callable[[F], F]:
    """Spell out a function's `**options` in its signature and its docstring, for Shift-Tab."""

    options = {name: OPTIONS[name] for name in names}
    for side in filter(options.__contains__, _FILESYSTEMS):
        options[_FILESYSTEMS[side]] = options[side]._replace(
            help=f"An fsspec or pyarrow filesystem, in place of `{side}`."
        )

    def spell_out(function: F) -> F:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [
            inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=o.default)
            for n, o in options.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *added])
        if function.__doc__:  # Python's -OO removes it.
            head, tail = inspect.cleandoc(function.__doc__).split(">>>", 1)
            lines = "".join(f"    {name}: {each.help}\n" for name, each in options.items())
            function.__doc__ = f"{head}Options:\n{lines}\n>>>{tail}"
        return function

    return spell_out
