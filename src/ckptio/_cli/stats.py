"""ckptio stats"""

from typing import Annotated

from ckptio._cli import options, output
from ckptio._cli.flags import Flags
from ckptio._cli.ls import Stored
from ckptio._core.sizes import format_size
from ckptio._explore import summaries
from ckptio._explore.columns import position

_NUMBERS = ("min", "max", "mean", "std", "l2", "zeros", "nans", "infs")


def stats(
    flags: Flags,
    url: options.UrlArgument,
    globs: options.GlobArguments = None,
    sample: Annotated[
        str | None, options.size("Estimate from this much of each tensor, such as 1MiB.")
    ] = None,
    memory: options.MemoryFlag = "512MiB",
    dequantize: options.Dequantize = False,
    stored: Stored = False,
) -> None:
    """Print each tensor's range, moments, counts of odd values and hash, in one streaming pass."""
    checkpoint = flags.open(url, dequantize)
    checkpoint = checkpoint.stored if stored else checkpoint
    checkpoint = checkpoint.select(*globs) if globs else checkpoint
    rows = checkpoint.stats(sample=sample, memory=memory).to_pylist()
    if flags.as_json:
        output.as_json({"tensors": rows, "skipped": checkpoint.skipped})
        return
    numbers = ([output.number(row[key]) for key in _NUMBERS] for row in rows)
    cells = ([r["name"], r["dtype"], *own, (r["hash"] or "sampled")[:12]] for r, own in zip(rows, numbers))
    output.table(["name", "dtype", *_NUMBERS, "hash"], cells, right=_NUMBERS)
    output.line()
    totals, *remarks = summaries.of_stats(rows)
    output.line(f"{totals}; read {format_size(checkpoint.traffic.bytes)}")
    for remark in remarks:
        output.line(remark)
    for row in rows:
        if row["first_nan"] is not None:
            is_stored = row.get("note") or row["name"] not in checkpoint
            shape = (checkpoint.stored if is_stored else checkpoint)[row["name"]].shape
            output.line(f"first NaN: {row['name']}{position(row['first_nan'], shape)}")
    for name, reason in checkpoint.skipped.items():
        output.line(f"skipped {name}: {reason}")
