"""Applying a recipe, which is a function from one model to another."""

from collections.abc import Callable
from dataclasses import replace

from ckptio._edits.cast import declaring, implied_cast
from ckptio._edits.dequantize import without_schemes
from ckptio._edits.replacing import with_tensors_of
from ckptio._repo.model import NO_METADATA, Model


def _inheriting(result: Model, source: Model) -> Model:
    """A model that was built from a plain dict is still the same repo, in all that it does not set."""
    own = result.config
    if own.given is None and not (result.as_stored or source.as_stored or result.values.has_scales):
        source = with_tensors_of(source, result)
        result = result.with_tensors(source.stored).with_notes(*source.notes)
    elif source.quantized and {each.codes for each in source.quantized.values()}.isdisjoint(
        result.stored.values()
    ):
        source = without_schemes(source)
    components = {
        name: replace(each, config=own.after(each.config)) if not name or own.given is None else each
        for name, each in source.components.items()
    }
    return replace(
        result,
        source=source.source,
        components=components,
        metadata=source.metadata if result.metadata is NO_METADATA else result.metadata,
        files=result.files.after(source.files),
        scales=(*result.scales, *source.scales),
        dtype=result.dtype or source.dtype,
    )


def applied(recipe: Callable[[Model], Model], source: Model) -> Model:
    """The recipe's result, with a config that follows any cast that it made."""
    result = recipe(source)
    result = (result if result.source else _inheriting(result, source)).drawing_on(source)
    result = replace(result, unedited=source.unedited or source.stored)
    dtype = implied_cast(source.stored, result) if result.dtype in (None, source.dtype) else None
    if dtype is None:
        return result
    # A config that the recipe set is written as it is.
    is_own = result.config.given not in (None, source.config.given)
    return replace(result, dtype=dtype) if is_own else declaring(result, dtype)
