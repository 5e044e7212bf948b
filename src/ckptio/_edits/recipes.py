"""Recipes: functions from one `Checkpoint` to another, run at planning time."""

import os
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module

from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._checkpoint.state import State
from ckptio._edits.cast import implied_cast
from ckptio._model.dtypes import DType
from ckptio._model.errors import Error, PlanError

Function = Callable[[Checkpoint], Checkpoint]
Recipe = str | Function


def load(name: str) -> Function:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise PlanError(f"{name!r} is not a recipe: give 'mila', or your own as package.module:function")
    # The ckptio script, unlike python -m, does not look in the current folder.
    folder = os.getcwd()
    is_added = folder not in sys.path
    if is_added:
        sys.path.append(folder)
    try:
        function: Function = getattr(import_module(module), attribute)
    except Exception as error:
        raise PlanError(f"cannot load the recipe {name!r}: {type(error).__name__}: {error}") from error
    finally:
        if is_added and folder in sys.path:
            sys.path.remove(folder)
    return function


def _inherit(result: State, source: State) -> State:
    """A checkpoint built from a plain dict is still the same repo, in all that it does not set."""
    cast_to = result.cast_to if result.cast_to is not source.cast_to or result.origin is None else None
    has_own_config = result.own_config not in (None, source.own_config)
    if result.origin is None:
        result = replace(
            result,
            origin=source.origin,
            own_metadata=result.own_metadata or source.own_metadata,
            own_config=source.own_config if result.own_config is None else result.own_config,
            cast_to=source.cast_to,
            is_dequantized=result.is_dequantized or source.is_dequantized,
            borrowed=(*source.borrowed, *result.borrowed),
            dropped_files=source.dropped_files | result.dropped_files,
            notes=(*source.notes, *result.notes),
            scales=(*result.scales, *source.scales),
        )
    cast_to = cast_to or implied_cast(source.nodes, result)
    if cast_to is None:
        return result
    # A config that the recipe set is written as it is.
    return replace(result, cast_to=cast_to) if has_own_config else result.after_cast(cast_to)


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
    return from_state(_inherit(state_of(result), state_of(checkpoint)))
