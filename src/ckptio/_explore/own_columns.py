"""The user's own columns of `stats`: a function of each tensor, on threads and within a memory budget."""

from collections.abc import Callable, Container, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import pyarrow as pa

from ckptio._core.errors import ArgumentError, Error, PlanError, error_prefix, quote
from ckptio._core.nodes import Node
from ckptio._core.progress import Meter
from ckptio._core.workers import CORES, Workers

Measure = Callable[[str], Any]
"""From a tensor's name to its value in a column."""

# A function may hold a tensor as float32, a copy of that in float64, and some scratch.
_BYTES_A_VALUE = 16


def check_names(columns: Mapping[str, Measure], taken: Container[str]) -> None:
    for column in columns:
        if column in taken:
            raise ArgumentError(f"stats has a column {quote(column)} of its own: give yours another name")


def _cell(measure: Measure, name: str, column: str) -> Any:
    subject = f"column {quote(column)} of tensor {quote(name)}"
    try:
        with error_prefix(subject):
            value = measure(name)
            # Arrays, and the scalars of numpy and torch, may be of types that Arrow lacks.
            value = value.tolist() if hasattr(value, "tolist") else value
            pa.scalar(value)
            return value
    except Error:
        raise
    except Exception as error:
        raise PlanError(f"{subject}: {type(error).__name__}: {error}") from error


def measured(
    nodes: Mapping[str, Node], columns: Mapping[str, Measure], memory: int, meter: Meter
) -> dict[str, dict[str, Any]]:
    """Each tensor's cells. Tensors start in order, while they fit in `memory`; a larger one runs alone."""
    rows: dict[str, dict[str, Any]] = {}
    running: dict[Future[dict[str, Any]], str] = {}

    def row(name: str) -> dict[str, Any]:
        return {column: _cell(measure, name, column) for column, measure in columns.items()}

    def is_full(node: Node) -> bool:
        count = node.count + sum(nodes[name].count for name in running.values())
        return len(running) >= CORES or count * _BYTES_A_VALUE > memory

    def collect() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            rows[name := running.pop(future)] = future.result()
            meter.add(nodes[name].nbytes)

    with Workers(CORES) as workers:
        for name, node in nodes.items():
            while running and is_full(node):
                collect()
            running[workers.submit(row, name)] = name
        while running:
            collect()
    return rows


def as_column(column: str, cells: Mapping[str, Any]) -> pa.Array:
    """The cells, which are given by their tensors' names, in the one type that holds them all."""
    try:
        return pa.array(list(cells.values()))
    except (pa.ArrowException, OverflowError):
        kinds = {str(pa.scalar(value).type): name for name, value in cells.items() if value is not None}
        found = ", ".join(f"{kind} for {quote(name)}" for kind, name in list(kinds.items())[:3])
        raise PlanError(f"column {quote(column)} needs values of one type, and has {found}") from None
