"""`Checkpoint.stats`: one row a tensor, from one pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from math import sqrt
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ckptio._core.errors import quote_list, warn
from ckptio._core.layer_order import in_layer_order
from ckptio._core.nodes import Node, first_names
from ckptio._core.progress import Progress, metered
from ckptio._core.sizes import parse_size
from ckptio._explore import own_columns
from ckptio._explore.catalog import as_table
from ckptio._explore.layers import layers_and_parts
from ckptio._explore.marking import marked
from ckptio._explore.moments import Moments, measure
from ckptio._explore.sampling import sampled
from ckptio._explore.scan import Scan, Units, is_small, read_whole
from ckptio._explore.values import has_values, reals
from ckptio._repo.model import Model
from ckptio._stream.schema import LAYER_AND_PART

SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("dtype", pa.string()),
        ("count", pa.int64()),
        *((name, pa.float64()) for name in ("min", "max", "mean", "std", "l2")),
        *((name, pa.int64()) for name in ("zeros", "nans", "infs")),
        ("hash", pa.string()),
        ("sampled", pa.bool_()),
        ("first_nan", pa.int64()),
        ("absmax", pa.float64()),
        *LAYER_AND_PART,
    ]
)
_COLUMNS = SCHEMA.names
_MOST_SHAPES = 10_000
_HASH_OF_NOTHING = xxhash.xxh3_128_hexdigest(b"")


def _hashing(windows: Iterable[list[Units]], hashes: dict[str, str]) -> Iterator[list[Units]]:
    """Pass the windows on, and hash each tensor. That must go in order, so the calling thread does it."""
    running = xxhash.xxh3_128()
    for pieces in windows:
        yield pieces
        for name, _, units in pieces:
            if name not in hashes:
                running.reset()
            running.update(units.data)
            hashes[name] = running.hexdigest()


def _row(name: str, node: Node, read: Node, moments: Moments, digest: str) -> tuple[Any, ...]:
    """One tensor's row. `read` is the part that was measured, and a sample's totals are scaled up."""
    size = node.count
    partial = read is not node and read.count < size
    scale = size / read.count if partial else 1
    spread: tuple[float | None, ...] = (None,) * 4
    totals: tuple[float | None, ...] = (None,) * 4
    absmax = None
    if moments.finite:
        spread = moments.low, moments.high, moments.mean, moments.std
        absmax = max(abs(moments.low), abs(moments.high))
    if has_values(node.dtype):
        norm = moments.norm * sqrt(scale) if moments.finite or not size else None
        totals = norm, round(moments.zeros * scale), round(moments.nans * scale), round(moments.infs * scale)
    of_all = (None, True, None) if partial else (digest, False, moments.first_nan)
    return name, node.dtype, size, *spread, *totals, *of_all, absmax


def stats_of_one(model: Model, memory: int) -> dict[str, Any]:
    """The row for a model's only tensor, which has been prepared for reading."""
    ((name, node),) = model.stored.items()
    if node.dtype.block > 1 or not has_values(node.dtype) or not is_small(node, memory):
        return dict(stats(model, {}, None, memory, False).to_pylist()[0])
    piece, moments = Units(name, node.dtype, read_whole(name, node)), Moments()
    with np.errstate(all="ignore"):
        for strip in Scan(memory).strips(piece):
            moments.add(measure(reals(piece.units[strip], node.dtype)))
    row = _row(name, node, node, moments, xxhash.xxh3_128_hexdigest(piece.units.data))
    (layer,), (part,) = layers_and_parts([name])
    return dict(zip(_COLUMNS, (*row, layer, part)), dtype=str(node.dtype))


def stats(
    model: Model,
    columns: Mapping[str, own_columns.Measure],
    sample: int | str | None,
    memory: int | str,
    progress: Progress,
) -> pa.Table:
    """Tensors are read in the files' order, and listed in the layers'."""
    own_columns.check_names(columns, [*_COLUMNS, "note", "step"])
    scan, values = Scan(memory, is_sample=sample is not None), model.values
    nodes, notes = values.readable()
    most = None if sample is None else parse_size(sample)
    first = first_names(nodes)
    coded = {n: values.codes(n) for n, node in nodes.items() if node is not model.stored.get(n)}
    # Blocks are decoded as they are measured, so one pass hashes them too.
    blocks = {name: node for name, node in coded.items() if node.dtype.block > 1}
    wanted = {name: blocks.get(name, node) for name, node in nodes.items() if name not in first}
    if most is not None:
        wanted = {name: sampled(node, most) for name, node in model.with_tensors(wanted).prepared().items()}

    def measured(pieces: list[Units]) -> tuple[int, list[tuple[str, Moments]]]:
        return sum(piece.units.nbytes for piece in pieces), [
            (piece.name, measure(reals(piece.units[strip], piece.dtype)))
            for piece in pieces
            if has_values(piece.dtype)
            for strip in scan.strips(piece)
        ]

    totals: defaultdict[str, Moments] = defaultdict(Moments)
    hashes: dict[str, str] = {}
    asked = {n: node for n, node in nodes.items() if values.get(n) is node} if columns else {}
    nbytes = sum(node.nbytes for each in (asked, wanted) for node in each.values())
    with (
        metered(progress, "stats", nbytes) as meter,
        closing(scan.read(model.with_tensors(wanted))) as windows,
        closing(scan.map(measured, _hashing(windows, hashes))) as results,
    ):
        # The user's functions go first, so that a mistake in one shows at once.
        cells = own_columns.measured(asked, columns, parse_size(memory), meter) if asked else {}
        for nbytes, strips in results:
            for name, moments in strips:
                if (total := totals.setdefault(name, moments)) is not moments:
                    total.add(moments)
            meter.add(nbytes)
    # The hash is of the stored bytes, which takes a pass of its own over weights that were scaled.
    scaled = (name for name in coded if name in wanted and name not in blocks)
    codes = {name: coded[name] for name in scaled if wanted[name].count == nodes[name].count}
    hashes = {name: digest for name, digest in hashes.items() if name not in codes}
    with closing(scan.read(model.with_tensors(codes))) as windows:
        for _ in _hashing(windows, hashes):
            pass
    nodes = {name: nodes[name] for name in in_layer_order(nodes)}
    rows = (
        _row(name, node, wanted[key := first.get(name, name)], totals[key], hashes.get(key, _HASH_OF_NOTHING))
        for name, node in nodes.items()
    )
    table = as_table(rows, SCHEMA)
    for column in columns:
        own = {name: cells[name][column] if name in cells else None for name in nodes}
        table = table.append_column(column, own_columns.as_column(column, own))
    if notes:
        warn(f"the statistics of {quote_list(list(notes), 2)} are of {next(iter(notes.values()))}")
        table = table.append_column("note", pa.array(list(map(notes.get, nodes)), pa.string()))
    # With its shape, a display can spell out where a tensor's first NaN is.
    spoiled = (name for name in nodes if totals[first.get(name, name)].nans)
    shapes = {name: nodes[name].shape for name in islice(spoiled, _MOST_SHAPES)}
    return marked(table, "stats", shapes=shapes, own=list(columns))
