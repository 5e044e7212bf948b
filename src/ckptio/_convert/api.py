"""`ckptio.plan` and `ckptio.convert`."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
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


def _open_source(location: Location, dest: Target) -> Checkpoint:
    """When writing beside the source, our own earlier output must not be taken for it."""
    claims = records.claims_in(location) if location.identities() & dest.location.identities() else []
    earlier = [claim for claim in claims if claim.beside_source and claim.format == dest.format]
    return open_at(location, hidden={(location / file).path for claim in earlier for file in claim.files})


def _check(edits: Edits, ties: str) -> None:
    edits.check()
    check_ties(ties)
    if edits.recipe == "mila" and ties == "drop":
        raise ArgumentError(
            "Mila needs the head beside the embedding that it is tied to: leave out --ties drop"
        )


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
) -> Plan:
    """Decide a conversion from headers alone.

    The edits apply in this order: subtree, select and exclude, rename, dequantize, recipe, cast.
    """
    edits = Edits(subtree, select, exclude, rename, recipe, dequantize, cast, keep, allow_skipped)
    _check(edits, ties)
    shard_size, budget = parse_size(max_shard_size), parse_size(memory)
    where = target(dest, to or ("mila" if recipe == "mila" else None), dest_options, limits)
    if recipe == "mila" and where.is_file and not where.location.name.lower().endswith(".bin"):
        where = target(dest, to, dest_options, limits)  # the name asks for another format
    notes: list[str] = []
    if isinstance(source, Checkpoint):
        state = state_of(source)
        state = replace(state, limits=limits or state.limits)
    else:
        state = state_of(_open_source(locate(source, source_options, limits), where))
        notes += state.origin.notes if state.origin else []
    settings = Settings(budget, server_copy, fsync, state.limits)
    with error_prefix(state.url) if state.url else nullcontext():
        edited = edits.apply(from_state(state), notes)
        if where.misleads:
            notes.append(
                f"{where.location.name} will be a {where.format} file, though its name says otherwise"
            )
        if where.is_file and shard_size != parse_size("5GB") and edited.nbytes > shard_size:
            notes.append("the destination is one file, so the shard size does not apply: end it with '/'")
        if budget < 16 * KIB:
            notes.append(f"a memory of {budget:,} bytes is very slow: give a unit, as in 512MiB")
        planner = Planner(state_of(edited), where, settings, shard_size, ties, notes=notes)
        # The source is protected whole, even where the edits use only a part of it.
        planner.protected += [file.location for model in state.models.values() for file in model.files]
        log.info("planning %s -> %s", state.url or "tensors", where.location.url)
        return Plan(planner.spec(planner.state.prepared()), where.folder)


def check_options(**options: Any) -> None:
    """Refuse the options of `plan` that would fail whatever the source."""
    bound = inspect.signature(plan).bind(None, None, **options)
    bound.apply_defaults()
    given = bound.arguments
    _check(Edits(**{field.name: given[field.name] for field in fields(Edits)}), given["ties"])
    parse_size(given["max_shard_size"])
    if given["to"]:
        writer_for(given["to"])


def convert(
    source: Url | Checkpoint, dest: Url, *, overwrite: bool = False, progress: Progress = None, **options: Any
) -> Report:
    """`plan`, then `Plan.run`. It takes the options of both."""
    return plan(source, dest, **options).run(overwrite=overwrite, progress=progress)
