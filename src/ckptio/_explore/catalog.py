"""The catalog view: one row a tensor."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptio._core.dtypes import DType, Shape
from ckptio._core.nodes import Node, first_names, leaves, source_of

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


def as_table(records: Iterable[tuple[Any, ...]], schema: "pa.Schema") -> "pa.Table":
    import pyarrow as pa

    columns = list(zip(*records)) or [()] * len(schema)
    return pa.table([pa.array(column, field.type) for column, field in zip(columns, schema)], schema=schema)
