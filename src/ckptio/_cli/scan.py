"""ckptio scan"""

from collections import Counter
from typing import Annotated, Any

import typer

import ckptio
from ckptio._cli import options, output
from ckptio._cli.flags import Flags
from ckptio._core.errors import quote_list
from ckptio._core.sizes import counted, format_size
from ckptio._explore.overview import refusals, short_count

Row = dict[str, Any]


def _totals(rows: list[Row]) -> dict[str, Any]:
    """A repo counts under the dtype that most of its bytes have."""
    keys = {
        "format": [row["format"] for row in rows],
        "dtype": [row["dtypes"] and row["dtypes"][0] for row in rows],
        "status": [row["status"] for row in rows],
    }

    def sums(some: list[Row]) -> dict[str, int]:
        figures = {name: sum(row[name] or 0 for row in some) for name in ("parameters", "bytes")}
        return {"repos": len(some)} | figures

    return sums(rows) | {
        name: {
            value: sums([row for row, own in zip(rows, values) if own == value])
            for value, _ in Counter(filter(None, values)).most_common()
        }
        for name, values in keys.items()
    }


def _cells(row: Row) -> list[str]:
    return [
        row["source"],
        row["kind"] or "-",
        " ".join(filter(None, [row["format"], row["quantization"]])) or "-",
        row["architecture"] or "-",
        "-" if row["parameters"] is None else short_count(row["parameters"]),
        ", ".join(row["dtypes"] or "-"),
        "-" if row["bytes"] is None else format_size(row["bytes"]),
        row["status"],
    ]


def _print(rows: list[Row]) -> None:
    header = ["source", "kind", "format", "architecture", "parameters", "dtypes", "size", "status"]
    output.table(header, map(_cells, rows), right=["parameters", "size"])
    output.line()
    for row in rows:
        if row["error"]:
            output.line(f"{row['status']}: {output.about(row['source'], row['error'])}")
    for row in rows:
        if row["pickles"]:
            output.line(f"pickles: {row['source']}: {quote_list(row['pickles'])}")
        for line in refusals(row["refused_imports"] or []):
            output.line(f"  {line}" if row["pickles"] else f"{row['source']}: {line}")
    totals = _totals(rows)
    for name in ("format", "dtype", "status"):
        parts = [
            f"{each['repos']:,} {value}" + (f" ({format_size(each['bytes'])})" if each["bytes"] else "")
            for value, each in totals[name].items()
        ]
        output.line(f"by {name}: {', '.join(parts) or 'none'}")
    pickled = sum(bool(row["pickles"]) for row in rows)
    output.line(f"{counted(len(rows), 'repo')}, {format_size(totals['bytes'])}; {pickled:,} with pickles")


def scan(
    flags: Flags,
    prefix: Annotated[
        str, typer.Argument(metavar="PREFIX", help="Where to look for repos and lone checkpoints.")
    ],
    only: options.Only = None,
    skip: options.Skip = None,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write one row a repo, to a .jsonl or .parquet file.")
    ] = None,
) -> None:
    """List every repo under a prefix, from listings and headers alone."""
    access: dict[str, Any] = {"storage_options": flags.storage, "limits": flags.limits}
    found = ckptio.scan(prefix, only=only or (), skip=skip or (), report=report, **access).to_pylist()
    if flags.as_json:
        pickled = [row["source"] for row in found if row["pickles"]]
        output.as_json({"repos": found, "totals": _totals(found), "with_pickles": pickled})
    else:
        _print(found)
