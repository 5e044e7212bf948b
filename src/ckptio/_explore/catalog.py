"""The catalog view: one row a tensor."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptio._core.collector import collector_paused
from ckptio._core.dtypes import DType, Shape
from ckptio._core.nodes import Node, Stored, first_names, leaves, source_of
from ckptio._explore.layers import layers_and_parts
from ckptio._quant.values import ListedWeight
from ckptio._repo.model import Model

if TYPE_CHECKING:
    import pyarrow as pa


class CatalogRow(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    file: str | None
    alias_of: str | None


def rows(nodes: Mapping[str, Node]) -> Iterator[CatalogRow]:
    return _rows(nodes, ((node.dtype, node.shape, node.nbytes) for node in nodes.values()))


def _rows(nodes: Mapping[str, Node], facts: Iterable[tuple[DType, Shape, int]]) -> Iterator[CatalogRow]:
    tied = first_names(nodes)
    for (name, node), (dtype, shape, nbytes) in zip(nodes.items(), facts):
        leaf = node if type(node) is Stored else next(leaves(node), None)
        source = leaf and source_of(leaf)
        yield CatalogRow(name, dtype, shape, nbytes, source.url if source else None, tied.get(name))


def weight_rows(model: Model, listed: Mapping[str, ListedWeight] | None = None) -> Iterator[CatalogRow]:
    """A row for each weight. `nbytes` is that of its values, or if they are `listed` that in the files."""
    values = model.values
    if not values.is_coded:
        return rows(model.stored)
    codes = {name: values.codes(name) for name in values}
    if listed:
        return _rows(codes, (each[:3] for each in listed.values()))
    return _rows(
        codes, ((dtype, shape, dtype.nbytes(shape)) for dtype, shape in map(values.described, codes))
    )


def as_table(records: Iterable[tuple[Any, ...]], schema: "pa.Schema") -> "pa.Table":
    """Each record starts with a tensor's name, from which the columns `layer` and `part` are filled in."""
    import pyarrow as pa

    with collector_paused():
        columns: list[Any] = list(zip(*records)) or [()] * len(schema)
        columns += layers_and_parts(columns[0]) if schema.names[-1] == "part" else ()
    return pa.table([pa.array(column, field.type) for column, field in zip(columns, schema)], schema=schema)
