"""ckptio verify"""

from typing import Annotated

import typer

import ckptio
from ckptio._cli import output
from ckptio._cli.flags import Flags
from ckptio._core.sizes import counted
from ckptio._explore.overview import refusals


def _fields(result: "ckptio.Verification", *more: str) -> dict[str, object]:
    names = ("ok", "url", "problems", "unchecked", "doubts", "refused_imports", *more)
    return {name: getattr(result, name) for name in names}


def _print(result: "ckptio.Verification", deep: bool) -> None:
    for label, texts in (
        ("problem", result.problems),
        ("error", result.errors),
        ("unchecked", result.unchecked),
    ):
        for text in texts:
            output.line(f"{label}: {text}")
    for repo in result.repos or [result]:
        for line in refusals(repo.refused_imports):
            output.line(f"{repo.url}: {line}")
    failed = [repo.url for repo in result.repos if not repo.ok]
    for url in failed:
        output.line(f"failed: {url}")
    counts = f", {counted(len(result.repos), 'repo')}, {len(failed):,} failed" if result.repos else ""
    output.line(f"{'ok' if result.ok else 'failed'}: {result.url}{counts}{'' if deep else ' (headers only)'}")
    output.doubts.extend(result.doubts)


def verify(
    flags: Flags,
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A file, a folder, an index, hf://owner/repo or a prefix.")
    ],
    deep: Annotated[
        bool, typer.Option("--deep", help="Also read the data, and check CRCs and receipts.")
    ] = False,
) -> None:
    """Check that a checkpoint, or every repo under a prefix, is whole. Exits with 1 if it is not."""
    result = ckptio.verify(url, deep=deep, storage_options=flags.storage, limits=flags.limits)
    if not flags.as_json:
        _print(result, deep)
    elif result.repos:
        output.as_json(
            _fields(result, "errors") | {"repos": [_fields(each, "errors") for each in result.repos]}
        )
    else:
        output.as_json(_fields(result))
    raise typer.Exit(1 if result.problems else 2 if result.errors else 0)
