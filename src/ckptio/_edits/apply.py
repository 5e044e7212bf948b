"""Applying a conversion's edits to its sources, in their fixed order."""

from collections.abc import Sequence

from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import ArgumentError, PlanError, blaming, quote, quote_list
from ckptio._core.names import matches
from ckptio._core.notes import noted
from ckptio._core.options import Options
from ckptio._edits import borrowing, naming, recipes
from ckptio._edits.cast import cast
from ckptio._edits.dequantize import dequantized, restacked
from ckptio._edits.llama_cpp import FORMAT as LLAMA_CPP
from ckptio._edits.subtree import subtree
from ckptio._edits.translate import TRANSFORMERS, for_transformers
from ckptio._formats import registry
from ckptio._formats.base import RankFormat
from ckptio._ops.model_ops import ROUNDED
from ckptio._repo.model import Model
from ckptio._storage.store import Location
from ckptio._storage.urls import locate

MILA = "mila"
"""A recipe that is built in, as `TRANSFORMERS` is."""


def check_edits(options: Options) -> None:
    """Refuse the edits that would suit no checkpoint."""
    if options.keep and options.cast is None and options.quantize is None:
        raise ArgumentError(
            "--keep names the tensors that --cast or --quantize leaves alone: give --cast too"
        )
    if options.recipe == MILA and options.ties == "drop":
        raise ArgumentError(
            "Mila needs the head beside the embedding that it is tied to: leave out --ties drop"
        )
    if options.group_size is not None and options.quantize != "int4":
        raise ArgumentError("--group-size is for --quantize int4: no other scheme has groups")
    if options.quantize is not None:
        from ckptio._edits.quantize import scheme_named

        with blaming("quantize"):
            scheme_named(options.quantize)
        if options.cast is not None and options.cast not in ROUNDED:
            raise ArgumentError(
                f"--quantize takes weights in one of {', '.join(ROUNDED)}, and not {options.cast}"
            )


def _without_skipped(model: Model, options: Options) -> Model:
    if not model.skipped:
        return model
    problem = f"{quote_list(list(model.skipped))} cannot be read ({next(iter(model.skipped.values()))})"
    if not options.allow_skipped:
        raise PlanError(f"{problem}: convert the rest with --allow-skipped (allow_skipped=True)")
    return model.with_notes(noted("skipped-tensors", f"left out: {problem}", model.skipped))


def _is_lora_run(model: Model) -> bool:
    """Whether these are ranks that hold a whole model inside PEFT's wrappers, just as they were saved."""
    are_ranks = isinstance(registry.named(model.format or registry.DEFAULT), RankFormat)
    return are_ranks and not model.unedited and any(".base_layer." in name for name in model.stored)


def _before_cast(model: Model, options: Options, lender: Location | None) -> Model:
    with blaming("subtree"):
        model = subtree(model, options.subtree) if options.subtree else model
    if options.select or options.exclude or options.rename:
        model = model.for_user()
    with blaming("select"):
        chosen = naming.selected(model, options.select) if options.select else model
    with blaming("exclude"):  # Its globs need match only in the whole model.
        model = naming.selected(model, options.select, options.exclude) if options.exclude else chosen
    model = _without_skipped(model, options)
    with blaming("rename"):
        model = naming.renamed(model, options.rename)
    if lender:  # It comes first, since the other edits read and change the config.
        model = borrowing.with_files_from(model, lender)
    if options.dequantize:  # A cast then rounds only once, and so does a merge.
        model = dequantized(model, FLOAT32 if options.cast else None, may_unround=options.adapter is not None)
    # The user's own recipe gets the names that `ckptio.open` gives, unless an adapter needs transformers'.
    if options.adapter is not None or not callable(options.recipe):
        model = for_transformers(model, is_asked=options.recipe == TRANSFORMERS)
    is_plain = options.recipe in (None, TRANSFORMERS)
    if (adapter := options.adapter) is not None or (is_plain and _is_lora_run(model)):
        from ckptio._edits.adapter.merge import merged

        is_open = adapter is None or isinstance(adapter, Model)
        model = merged(model, adapter if is_open else locate(adapter, options.source_options, model.limits))
    if options.recipe == MILA:
        from ckptio._edits.mila import to_mila

        return to_mila(model.for_user(), options.cast)
    return model if is_plain else for_transformers(recipes.applied(options.recipe, model))


def edited(sources: Sequence[Model], weights: Sequence[float], options: Options, *, is_job: bool) -> Model:
    """The model to write. Several sources are each edited and then averaged, before any cast or quantising.

    A job shares its `keep` with many others, so there a glob that matches nothing is only a note.
    """
    url, limits = options.files_from, sources[0].limits
    lender = locate(url, options.source_options, limits) if url else None
    model, *others = (_before_cast(each, options, lender) for each in sources)
    if others:
        from ckptio._edits.average import averaged

        model = averaged([model, *others], weights)
    model = restacked(model)
    model = model.with_notes(*borrowing.differences(model, lender)) if lender else model
    unmatched = [glob for glob in options.keep if is_job and not matches(glob, model.stored)]
    for glob in unmatched:
        model = model.with_notes(noted("keep-unmatched", f"no tensor matches --keep {quote(glob)}", [glob]))
    keep = [glob for glob in options.keep if glob not in unmatched]
    with blaming("keep"):
        if options.cast is not None:  # With --quantize, a kept tensor still takes the type of the rest.
            model = cast(model, options.cast, () if options.quantize else keep)
        if options.quantize is not None:
            from ckptio._edits.quantize import quantized

            model = quantized(model, options.quantize, keep, options.group_size)
    return model


def check_format(format: str, options: Options) -> None:
    """Refuse a scheme that the loaders of this format do not read."""
    if options.quantize is not None:
        from ckptio._edits.quantize import IN_BLOCKS

        if (options.quantize.lower() == IN_BLOCKS) != (format == LLAMA_CPP):
            raise ArgumentError(
                f"{options.quantize} does not suit a {format} file: {IN_BLOCKS} is the one scheme of "
                f"{LLAMA_CPP} files, and is for no others"
            )


def for_format(model: Model, format: str) -> Model:
    """The edited model as this format's own loader wants it, where that is not as transformers does."""
    if format != LLAMA_CPP or model.is_pipeline or not registry.writer_for(format).unloadable(model.metadata):
        return model
    from ckptio._edits.llama_cpp.model import for_llama_cpp

    return for_llama_cpp(model, model.config.readable or {})
