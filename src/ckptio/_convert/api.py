"""`ckptio.plan` and `ckptio.convert`."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any, TypeVar

from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._checkpoint.state import State
from ckptio._convert import records
from ckptio._convert.plan import Plan
from ckptio._convert.planner import Planner, check_ties
from ckptio._convert.report import Report
from ckptio._convert.spec import Settings, writer_for
from ckptio._convert.target import Target, target
from ckptio._edits.edits import Edits
from ckptio._edits.recipes import Recipe
from ckptio._edits.rename import Renaming
from ckptio._model.errors import ArgumentError, error_prefix
from ckptio._model.limits import Limits
from ckptio._model.log import log
from ckptio._model.sizes import KIB, parse_size
from ckptio._repo.opening import open_at
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, Url, locate
from ckptio._stream.progress import Progress

F = TypeVar("F", bound=Callable[..., Any])


def _open_source(location: Location, dest: Target) -> Checkpoint:
    """When writing beside the source, our own earlier output must not be taken for it."""
    claims = records.claims_in(location) if location.identities() & dest.location.identities() else []
    earlier = [claim for claim in claims if claim.beside_source and claim.format == dest.format]
    return open_at(location, hidden={(location / file).path for claim in earlier for file in claim.files})


def plan(
    source: Url | Checkpoint,
    dest: Url,
    *,
    to: str | None = None,
    max_shard_size: int | str = "5GB",
    memory: int | str = "512MiB",
    ties: str = "copy",
    recipe: Recipe | None = None,
    allow_skipped: bool = False,
    server_copy: bool = True,
    fsync: bool = True,
    source_options: Options | None = None,
    dest_options: Options | None = None,
    limits: Limits | None = None,
    subtree: str | None = None,
    select: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    rename: Renaming | None = None,
    dequantize: bool = False,
    cast: Any = None,
    keep: str | Iterable[str] = (),
    adapter: Url | Checkpoint | None = None,
    quantize: str | None = None,
    files_from: Url | None = None,
    strict: bool = False,
) -> Plan:
    """Decide a conversion from headers alone.

    Args:
        source: A URL or a checkpoint.
        dest: One file if it ends in .safetensors, .pt, .pth, .bin, .gguf, .npz, .parquet or .arrow, and
            otherwise a folder.

    Options:
        to: The format to write. By default, that of the extension, or else "safetensors".
        max_shard_size: The most tensor data in a file. A larger tensor gets a file of its own.
        memory: The most tensor data to hold at a time.
        ties: "copy" writes a tied tensor under each of its names, and "drop" only once.
        allow_skipped: Go on without the tensors that cannot be read.
        strict: Refuse a conversion whose result would be in doubt.
        files_from: Another repo, from which to take the config and the tokenizer.
        server_copy: Let S3 copy unchanged bytes by itself.
        fsync: Wait for local files to reach the disk.
        source_options, dest_options: The credentials and settings of each store.
        limits: Caps on what a file or a server may ask of ckptio.

    Edits, which apply in this order:
        subtree: Keep only this module, without its prefix. "auto" finds the model in a training checkpoint.
        select, exclude: Globs of the tensors to keep, and to leave out.
        rename: A mapping, a function, or a list of `(regex, replacement)`.
        dequantize: Write the values of quantised weights.
        adapter: A LoRA adapter to merge, as a URL or a checkpoint.
        recipe: A function from one checkpoint to another, or "mila".
        cast, keep: A dtype for the floating-point tensors, and globs of those to leave as they are.
        quantize: "fp8", "fp8-block", "int8" or "int4".

    >>> plan = ckptio.plan("model", "out", cast="bfloat16")
    >>> [(task.file, task.nbytes) for task in plan.tasks]
    [('model.safetensors', 32792)]
    """
    return plan_of([source], dest, locals())


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Every keyword of `plan`. An unknown one is a `TypeError`."""
    bound = inspect.signature(plan).bind(None, None, **options)
    bound.apply_defaults()
    return bound.arguments


def _checked_edits(options: Mapping[str, Any]) -> Edits:
    edits = Edits(**{field.name: options[field.name] for field in fields(Edits)})
    edits.check()
    check_ties(options["ties"])
    if edits.recipe == "mila" and options["ties"] == "drop":
        raise ArgumentError(
            "Mila needs the head beside the embedding that it is tied to: leave out --ties drop"
        )
    return edits


def target_of(dest: Url, options: Mapping[str, Any]) -> Target:
    to, storage = options["to"], (options["dest_options"], options["limits"])
    if to or options["recipe"] != "mila":
        return target(dest, to, *storage)
    where = target(dest, "mila", *storage)
    asks_for_another_format = where.is_file and not where.location.name.lower().endswith(".bin")
    return target(dest, None, *storage) if asks_for_another_format else where


def _notes_on(where: Target, nbytes: int, shard_size: int, budget: int) -> Iterator[str]:
    if where.misleads:
        yield f"{where.location.name} will be a {where.format} file, though its name says otherwise"
    if where.is_file and shard_size != parse_size("5GB") and nbytes > shard_size:
        yield "the destination is one file, so the shard size does not apply: end it with '/'"
    if budget < 16 * KIB:
        yield f"a memory of {budget:,} bytes is very slow: give a unit, as in 512MiB"


def plan_of(
    sources: Sequence[Url | Checkpoint],
    dest: Url,
    options: Mapping[str, Any],
    *,
    weights: Sequence[float] = (1,),
    nested: Collection[str] = (),
) -> Plan:
    """`options` has every keyword of `plan`. Several sources are averaged, with these `weights`.

    `nested` are the paths in the repo that other jobs convert.
    """
    edits, limits = _checked_edits(options), options["limits"]
    shard_size, budget = parse_size(options["max_shard_size"]), parse_size(options["memory"])
    where = target_of(dest, options)
    notes: list[str] = []

    def opened(source: Url | Checkpoint) -> State:
        if isinstance(source, Checkpoint):
            state = state_of(source)
            return replace(state, limits=limits or state.limits)
        state = state_of(_open_source(locate(source, options["source_options"], limits), where))
        notes.extend(state.origin.notes if state.origin else ())
        return state

    state, *_ = states = list(map(opened, sources))
    settings = Settings(budget, options["server_copy"], options["fsync"], state.limits, options["strict"])
    with error_prefix(state.url) if state.url else nullcontext():
        edited = edits.apply(list(map(from_state, states)), weights, notes)
        notes += _notes_on(where, edited.nbytes, shard_size, budget)
        planner = Planner(
            state_of(edited), where, settings, shard_size, options["ties"], notes=notes, nested=nested
        )
        # The source is protected whole, even where the edits use only a part of it.
        planner.protected += [
            f.location for each in states for model in each.models.values() for f in model.files
        ]
        log.info("planning %s -> %s", state.url or "tensors", where.location.url)
        return Plan(planner.spec(planner.state.prepared()), where.folder)


def check_options(**options: Any) -> None:
    """Refuse the options of `plan` that would fail whatever the source."""
    given = with_defaults(options)
    _checked_edits(given)
    parse_size(given["max_shard_size"])
    if given["to"]:
        writer_for(given["to"])


def takes_the_options_of_plan(function: F) -> F:
    """Spell out its `**options` in its signature and its docstring, which is where Shift-Tab looks."""
    signature = inspect.signature(function)
    own = {name: each for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD}
    options = inspect.signature(plan).parameters.values()
    added = [each for each in options if each.kind == each.KEYWORD_ONLY and each.name not in own]
    vars(function)["__signature__"] = signature.replace(parameters=[*own.values(), *added])
    if function.__doc__ and plan.__doc__:  # Python's -OO removes them.
        theirs, (head, tail) = (
            inspect.cleandoc(plan.__doc__),
            inspect.cleandoc(function.__doc__).split(">>>", 1),
        )
        function.__doc__ = f"{head}{theirs[theirs.index('Options:') : theirs.index('>>>')]}>>>{tail}"
    return function


@takes_the_options_of_plan
def convert(
    source: Url | Checkpoint,
    dest: Url,
    *,
    overwrite: bool = False,
    update: bool = False,
    progress: Progress = None,
    **options: Any,
) -> Report:
    """Convert a checkpoint or a repo, or resume doing so. It is `plan`, and then `Plan.run`.

    Args:
        source: A URL or a checkpoint.
        dest: One file if it ends in .safetensors, .pt, .pth, .bin, .gguf, .npz, .parquet or .arrow, and
            otherwise a folder.
        overwrite: Replace whatever else is at the destination.
        update: Replace only what ckptio itself wrote there, from another source or with other options.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

    >>> ckptio.convert("model", "out", cast="bfloat16").status
    'converted'
    >>> ckptio.open("out")["embed.weight"].dtype
    bfloat16
    """
    return plan(source, dest, **options).run(overwrite=overwrite, update=update, progress=progress)
