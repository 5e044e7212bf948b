"""A user's recipe, wrapped as the function of models that the edits expect."""

import os
import sys
from collections.abc import Callable
from importlib import import_module

from ckptio._api.checkpoint import Checkpoint, model_of, result_of
from ckptio._core.errors import ArgumentError, Error, PlanError
from ckptio._repo.model import Model

Function = Callable[[Checkpoint], Checkpoint]


def _load(name: str) -> Function:
    module, _, attribute = name.partition(":")
    if not module or not attribute:
        raise ArgumentError(
            f"{name!r} is not a recipe: give 'transformers', 'mila', or your own as package.module:function"
        )
    # The ckptio script, unlike python -m, does not look in the current folder.
    folder = os.getcwd()
    is_added = folder not in sys.path
    if is_added:
        sys.path.append(folder)
    try:
        function: Function = getattr(import_module(module), attribute)
    except Exception as error:
        raise ArgumentError(f"cannot load the recipe {name!r}: {type(error).__name__}: {error}") from error
    finally:
        if is_added and folder in sys.path:
            sys.path.remove(folder)
    return function


class Recipe:
    """A function, or its name, by which each worker of a bulk run imports it for itself."""

    def __init__(self, recipe: str | Function) -> None:
        self._recipe = recipe
        if isinstance(recipe, str):
            _load(recipe)

    def __call__(self, model: Model) -> Model:
        recipe = self._recipe
        name = recipe if isinstance(recipe, str) else getattr(recipe, "__name__", "function")
        try:
            result: object = result_of(_load(recipe) if isinstance(recipe, str) else recipe, model)
        except Error:
            raise
        except Exception as error:
            raise PlanError(f"the recipe {name!r} failed: {type(error).__name__}: {error}") from error
        if not isinstance(result, Checkpoint):
            raise PlanError(
                f"the recipe {name!r} returned a {type(result).__name__}, not a ckptio.Checkpoint"
            )
        return model_of(result)
