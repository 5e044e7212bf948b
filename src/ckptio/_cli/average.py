"""ckptio average"""

from typing import Annotated, Any

import typer

from ckptio._cli import options
from ckptio._cli.conversion_options import DryRun, Overwrite, Update, with_plan_options
from ckptio._cli.convert import carry_out
from ckptio._model.errors import ArgumentError, error_prefix


@with_plan_options
def average(
    plan_options: dict[str, Any],
    places: Annotated[
        list[str],
        typer.Argument(metavar="SRC SRC... DEST", help="Two or more checkpoints, and where to write."),
    ],
    weights: Annotated[
        str | None, typer.Option(metavar="1,2,1", help="One for each source. They are normalised.")
    ] = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    update: Update = False,
    as_json: options.Json = False,
    verbose: options.Verbose = 0,
) -> None:
    """Average checkpoints, streaming. The first one's config and other files are carried over."""
    from ckptio._convert.api import plan_of, with_defaults
    from ckptio._edits.average import checked_weights

    *sources, dest = places
    if len(sources) < 2:
        raise ArgumentError("give two or more sources, and then the destination")
    with error_prefix("--weights"):
        numbers = checked_weights(None if weights is None else weights.split(","), len(sources))
    plan = plan_of(sources, dest, with_defaults(plan_options), weights=numbers)
    carry_out(plan, dry_run=dry_run, overwrite=overwrite, update=update, as_json=as_json)
