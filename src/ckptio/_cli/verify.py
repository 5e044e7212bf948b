"""ckptio verify"""

from dataclasses import asdict
from typing import Annotated

import typer

import ckptio
from ckptio._cli import options, output
from ckptio._cli.flags import Flags


def verify(
    flags: Flags,
    url: options.UrlArgument,
    deep: Annotated[
        bool, typer.Option("--deep", help="Also read the data, and check CRCs and receipts.")
    ] = False,
) -> None:
    """Check that a checkpoint is whole. Exits with 1 if it is not."""
    result = ckptio.verify(url, deep=deep, storage_options=flags.storage, limits=flags.limits)
    if flags.as_json:
        output.as_json({"ok": result.ok} | asdict(result))
    else:
        for problem in result.problems:
            output.line(f"problem: {problem}")
        for note in result.unchecked:
            output.line(f"unchecked: {note}")
        output.line(f"{'ok' if result.ok else 'failed'}: {result.url}{'' if deep else ' (headers only)'}")
        output.doubts.extend(result.doubts)
    raise typer.Exit(0 if result.ok else 1)
