"""Recipes: functions from one `Checkpoint` to another, run at planning time."""

import os
import sys
from collections.abc import Callable
from importlib import import_module

from ckptio._checkpoint.checkpoint import Checkpoint
from ckptio._model.dtypes import DType
from ckptio._model.errors import Error, PlanError

Function = Callable[[Checkpoint], Checkpoint]
Recipe = str | Function


def load(name: str) -> Function:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise PlanError(f"{name!r} is not a recipe: give 'mila', or your own as package.module:function")
    # The ckptio script, unlike python -m, does not look in the current folder.
    sys.path.append(os.getcwd())
    try:
        function: Function = getattr(import_module(module), attribute)
    except Exception as error:
        raise PlanError(f"cannot load the recipe {name!r}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(os.getcwd())
    return function


def apply(recipe: Recipe, checkpoint: Checkpoint, cast: DType | None, notes: list[str]) -> Checkpoint:
    """`cast` is the cast that will follow, if any."""
    if recipe == "mila":
        from ckptio._edits.mila import to_mila

        return to_mila(checkpoint, cast, notes)
    name = recipe if isinstance(recipe, str) else getattr(recipe, "__name__", "function")
    try:
        result: object = (load(recipe) if isinstance(recipe, str) else recipe)(checkpoint)
    except Error:
        raise
    except Exception as error:
        raise PlanError(f"the recipe {name!r} failed: {type(error).__name__}: {error}") from error
    if not isinstance(result, Checkpoint):
        raise PlanError(f"the recipe {name!r} returned a {type(result).__name__}, not a ckptio.Checkpoint")
    if result._origin is None:  # built from a plain dict, it is still the same repo
        result = result._derive(result._nodes)
        result._origin, result._cast_to = checkpoint._origin, checkpoint._cast_to
    return result
