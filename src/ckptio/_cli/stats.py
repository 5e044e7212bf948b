"""ckptio stats"""

from contextlib import suppress
from typing import Annotated

import typer

import ckptio
from ckptio._cli import options, output, tables
from ckptio._cli.flags import Flags
from ckptio._cli.ls import Stored
from ckptio._core.sizes import counted, format_size
from ckptio._explore import notable, summaries
from ckptio._explore.columns import position

_NUMBERS = ("min", "max", "mean", "std", "l2", "zeros", "nans", "infs")
_MOST_NANS = 20


def _opened(flags: Flags, url: str, steps: bool) -> "ckptio.Checkpoint | ckptio.Series":
    """The checkpoint at the URL, or else the run."""
    if steps:
        return ckptio.series(url, storage_options=flags.storage, limits=flags.limits)
    try:
        return flags.open(url, False)
    except ckptio.FormatError:
        with suppress(ckptio.FormatError, ckptio.StorageError, ckptio.UnsupportedError):
            return _opened(flags, url, True)
        raise


def _hints(source: "ckptio.Checkpoint | ckptio.Series") -> list[str]:
    """A finished run's folder opens as its final model."""
    from ckptio._api.series import steps_beside

    steps = steps_beside(source) if isinstance(source, ckptio.Checkpoint) else 0
    return [f"the folder also holds {counted(steps, 'step')} of a run: add --steps"] if steps else []


def _print_rows(rows: summaries.Rows, sorted_by: str | None) -> None:
    more = [sorted_by] if sorted_by in ("absmax", "count", "first_nan") else []
    numbers, labels = [*more, *_NUMBERS], ["step"] * any("step" in row for row in rows) + ["name", "dtype"]
    cells = (
        [
            *map(row.get, labels),
            *(output.number(row[key]) for key in numbers),
            (row["hash"] or "sampled")[:12],
        ]
        for row in rows
    )
    tables.table([*labels, *numbers, "hash"], cells, right=["step", *numbers])
    output.line()


def stats(
    flags: Flags,
    url: Annotated[str, typer.Argument(metavar="URL", help="A checkpoint, or the folder of a training run.")],
    globs: options.GlobArguments = None,
    sample: Annotated[
        str | None, options.size("Estimate from this much of each tensor, such as 1MiB.")
    ] = None,
    sort: tables.Sort = None,
    top: tables.Top = None,
    steps: Annotated[
        bool, typer.Option("--steps", help="Measure a run's steps, even if its folder has a final model.")
    ] = False,
    optimizer: Annotated[bool, typer.Option("--optimizer", help="Measure the optimizer's state.")] = False,
    memory: options.MemoryFlag = "512MiB",
    dequantize: options.Dequantize = False,
    stored: Stored = False,
) -> None:
    """Print each tensor's range, moments, counts of odd values and hash, in one streaming pass."""
    import pyarrow as pa

    from ckptio._explore.marking import mark_of
    from ckptio._explore.stats import SCHEMA

    def prepared(checkpoint: ckptio.Checkpoint) -> ckptio.Checkpoint:
        checkpoint = checkpoint.optimizer if optimizer else checkpoint
        checkpoint = checkpoint.dequantize(None) if dequantize else checkpoint
        checkpoint = checkpoint.stored if stored else checkpoint
        return checkpoint.select(*globs) if globs else checkpoint

    source = _opened(flags, url, steps)
    schema = SCHEMA.insert(0, pa.field("step", pa.int64())) if isinstance(source, ckptio.Series) else SCHEMA
    hints = _hints(source)
    try:
        choose = tables.chooser(sort, top, schema, "absmax")
        source = prepared(source) if isinstance(source, ckptio.Checkpoint) else source.map(prepared)
    except ckptio.Error:
        for hint in hints:
            output.warning(hint)
        raise
    if isinstance(source, ckptio.Checkpoint):
        table = source.stats(sample=sample, memory=memory)
        skipped, read = source.skipped, f"; read {format_size(source.traffic.bytes)}"
    else:
        table, skipped, read = source.stats(sample=sample, memory=memory), {}, ""
    listed = choose(rows := table.to_pylist())
    if flags.as_json:
        output.as_json({"tensors": listed, "skipped": skipped})
        return
    _print_rows(listed, sort or (top and "absmax"))
    totals, *remarks = summaries.of_stats(rows, found := notable.findings(rows))
    for line in (totals + read, *remarks, *hints):
        tables.sentence(line)
    tables.name_findings(rows, found)
    shapes = mark_of(table)["shapes"]
    for row in [row for row in listed if row["first_nan"] is not None and row["name"] in shapes][:_MOST_NANS]:
        tables.sentence(
            f"first NaN: {summaries.label(row, str(position(row['first_nan'], shapes[row['name']])))}"
        )
    for name, reason in skipped.items():
        tables.sentence(f"skipped {name}: {reason}")
