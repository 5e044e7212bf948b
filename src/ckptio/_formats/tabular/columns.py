"""The chunk schema's columns, as pyarrow reads them from a file that another tool wrote."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ckptio._core.errors import FormatError, quote_list
from ckptio._core.limits import Limits
from ckptio._formats.tabular.assembly import Assembly
from ckptio._formats.tabular.chunking import ChunkRow

_CONTENTS = {
    "name": "text",
    "dtype": "text",
    "shape": "a list of integers",
    "offset": "integers",
    "count": "integers",
    "data": "binary",
}
DESCRIBING = [name for name in _CONTENTS if name != "data"]
"""The columns that listing reads."""
VIEWS = (pa.string_view(), pa.binary_view())
LARGE_STRINGS = (pa.large_string(), pa.large_binary())
_STRINGS = (pa.string(), pa.binary(), *LARGE_STRINGS, *VIEWS)
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def storage_type(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _holds_integers(kind: Any) -> bool:
    # A list that is empty in every row has items of the null type.
    whole_decimals = pa.types.is_decimal(kind) and not kind.scale
    return bool(pa.types.is_integer(kind) or whole_decimals or pa.types.is_null(kind))


def _suits(name: str, kind: Any) -> bool:
    kind = storage_type(kind.value_type if pa.types.is_dictionary(kind) else kind)
    if name == "shape":
        return isinstance(kind, _LISTS) and _holds_integers(kind.value_type)
    return _holds_integers(kind) if name in ("offset", "count") else kind in _STRINGS


def check_schema(schema: Any) -> None:
    if missing := [name for name in _CONTENTS if not schema.get_all_field_indices(name)]:
        raise FormatError(
            f"this table is not a checkpoint: it lacks {quote_list(missing, 6)} among its columns. "
            "Keep all six columns when you rewrite a file that ckptio wrote"
        )
    for name, contents in _CONTENTS.items():
        index, *others = schema.get_all_field_indices(name)
        if others or not _suits(name, schema.field(index).type):
            raise FormatError(
                f"column {name!r} must appear once and hold {contents}: cast it and write it again"
            )


def check_listing_size(nbytes: int, limits: Limits) -> None:
    limits.check("max_header_bytes", nbytes, "the size of the columns other than data")


def null_in(name: str) -> FormatError:
    return FormatError(f"column {name!r} has nulls: remove those rows")


def _values(batch: Any, name: str, limits: Limits) -> Iterator[Any]:
    """Yield a column's values one at a time, since a dictionary can repeat a long one at no cost."""
    for scalar in batch.column(name):
        if name == "shape" and isinstance(scalar, pa.ListScalar) and scalar.is_valid:
            limits.check("max_rank", len(scalar), "the rank of a tensor")
        value = scalar.as_py()
        if value is None or (name == "shape" and None in value):
            raise null_in(name)
        yield value


def read_rows(batch: Any, assembly: Assembly, limits: Limits) -> list[ChunkRow]:
    # pyarrow's readers do not check offsets and indices, and a wrong one would crash the process.
    batch.validate(full=True)
    return [
        assembly.row(name, dtype, tuple(map(int, shape)), int(offset), int(count))
        for name, dtype, shape, offset, count in zip(*(_values(batch, each, limits) for each in DESCRIBING))
    ]
