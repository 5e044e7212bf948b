"""The JSON files that describe an Orbax checkpoint."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, printable
from ckptio._core.json import read_object
from ckptio._core.limits import Limits

T = TypeVar("T")


class _Key(Struct):
    key: str | int


class LeafValue(Struct):
    value_type: str
    skip_deserialize: bool = False
    """Whether it has no Zarr array: it is empty, or lies in the msgpack file."""


class _Leaf(Struct):
    key_metadata: list[_Key]
    value_metadata: LeafValue


class TreeMetadata(Struct):
    """What `_METADATA` says. The defaults are those of a checkpoint from before that file."""

    tree_metadata: dict[str, _Leaf]
    use_ocdbt: bool | None = None
    use_zarr3: bool | None = None
    store_array_data_equal_to_fill_value: bool | None = None
    custom_metadata: Any = None


def convert(value: Any, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"{what} is damaged: {printable(str(error)[:300])}") from None


def item_names(step: Source, limits: Limits) -> list[str]:
    """The items that a step's `_CHECKPOINT_METADATA` names. An early one names none."""
    handlers = read_object(step, limits).get("item_handlers")
    return list(handlers) if isinstance(handlers, dict) else []
