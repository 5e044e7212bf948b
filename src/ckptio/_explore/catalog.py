"""The catalog view: one row a tensor."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptio._core.dtypes import DType, Shape
from ckptio._core.nodes import Node, first_names, leaves, source_of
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
    tied = first_names(nodes)
    for name, node in nodes.items():
        leaf = next(leaves(node), None)
        source = leaf and source_of(leaf)
        yield CatalogRow(
            name, node.dtype, node.shape, node.nbytes, source.url if source else None, tied.get(name)
        )


def weight_rows(model: Model, listed: Mapping[str, ListedWeight] | None = None) -> Iterator[CatalogRow]:
    """A row for each weight. `nbytes` is that of its values, or if they are `listed` that in the files."""
    if not model.values.is_coded:
        return rows(model.stored)
    weights = listed or model.values.listed
    stored = rows({name: each.codes for name, each in weights.items()})
    return (
        CatalogRow(row.name, dtype, shape, nbytes if listed else dtype.nbytes(shape), row.file, row.alias_of)
        for row, (dtype, shape, nbytes, _, _) in zip(stored, weights.values())
    )


def as_table(records: Iterable[tuple[Any, ...]], schema: "pa.Schema") -> "pa.Table":
    import pyarrow as pa

    columns = list(zip(*records)) or [()] * len(schema)
    return pa.table([pa.array(column, field.type) for column, field in zip(columns, schema)], schema=schema)
