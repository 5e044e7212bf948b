"""ckptio diff"""

from typing import Annotated

import typer

import ckptio
from ckptio._cli import options, output, tables
from ckptio._cli.flags import Flags
from ckptio._cli.ls import Stored
from ckptio._core.errors import ArgumentError, blaming, quote
from ckptio._explore import notable, summaries


def _as_converted(checkpoint: ckptio.Checkpoint, dtype: str, dequantize: bool) -> ckptio.Checkpoint:
    """What `convert --cast` would write. That rounds only once, and leaves GGUF's blocks as they are."""
    checkpoint = checkpoint.dequantize() if dequantize else checkpoint.stored
    if method := checkpoint.quantization:
        raise ArgumentError(f"the model is quantised with {quote(method)}: add --dequantize to cast it")
    # A conversion follows the config even where that lies beside a file named alone.
    with blaming("cast"):
        return checkpoint.replace(config=checkpoint.config).cast(dtype)


def diff(
    flags: Flags,
    a: Annotated[str, typer.Argument(metavar="A", help="A file, a folder, an index or hf://owner/repo.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any format and any store.")],
    globs: options.GlobArguments = None,
    atol: Annotated[
        float,
        typer.Option(metavar="X", help="Count values this close as equal."),
    ] = 0.0,
    header_only: Annotated[
        bool, typer.Option("--header-only", help="Compare names, shapes and dtypes, and read no data.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="List the equal tensors too.")] = False,
    sort: tables.Sort = None,
    top: tables.Top = None,
    cast: Annotated[str | None, typer.Option(metavar="DTYPE", help="Cast A first, as convert does.")] = None,
    memory: options.MemoryFlag = "512MiB",
    dequantize: options.Dequantize = False,
    stored: Stored = False,
    a_option: options.APairs = None,
    b_option: options.BPairs = None,
) -> None:
    """Compare two checkpoints, streaming. Exits with 1 if they differ, or if a tensor cannot be read."""
    from ckptio._explore.diff import SCHEMA
    from ckptio._explore.marking import mark_of

    choose = tables.chooser(sort, top, SCHEMA, "rel_l2")
    left = flags.open(a, dequantize and not cast, flags.storage_with(a_option, [b]))
    left = _as_converted(left, cast, dequantize) if cast else left
    right = flags.open(b, dequantize, flags.storage_with(b_option, [a]))
    left, right = (left.stored, right.stored) if stored or (cast and not dequantize) else (left, right)
    table = ckptio.diff(left, right, *globs or (), data=not header_only, atol=atol, memory=memory)
    rows = table.to_pylist()
    equal = all(row["status"] == "equal" for row in rows)
    if flags.as_json:
        output.as_json({"equal": equal, "header_only": header_only, "tensors": choose(rows)})
        raise typer.Exit(0 if equal else 1)
    # Four digits would show nearly every cosine as 1.
    digits = {} if header_only else {"max_abs": 4, "rel_l2": 4, "cosine": 7, "differing": 0}
    digits |= {sort: 4} if sort in ("l2", "l2_a") else {}
    shown = choose([row for row in rows if everything or row["status"] != "equal"])
    figures = ([output.number(row[key], count) for key, count in digits.items()] for row in shown)
    if cells := [[row["name"], row["status"], *own, row["note"] or ""] for row, own in zip(shown, figures)]:
        tables.table(["name", "status", *digits, "note"], cells, right=digits)
        output.line()
    for line in summaries.of_diff(rows, found := notable.findings(rows), mark_of(table)):
        tables.sentence(line)
    tables.name_findings(rows, found)
    # These have no measure to be sorted by, so --top would pass over them.
    listed = {row["name"] for row in shown}
    for status in ("shape", "only_a", "only_b", "unread") if top else ():
        for each in notable.named(r for r in rows if r["status"] == status and r["name"] not in listed):
            tables.sentence(f"{status}: {each}")
    raise typer.Exit(0 if equal else 1)
