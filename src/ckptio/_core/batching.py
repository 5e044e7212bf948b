"""Grouping neighbours by size. Stored Parquet and Arrow files depend on where the cuts fall."""

from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Item = TypeVar("_Item", bound=_Sized)


def batched(items: Iterable[_Item], most_bytes: int, most_items: int | None = None) -> Iterator[list[_Item]]:
    """In order, each batch as full as it may be. An item larger than `most_bytes` goes alone."""
    batch: list[_Item] = []
    held = 0
    for item in items:
        if batch and (held + item.nbytes > most_bytes or len(batch) == most_items):
            yield batch
            batch, held = [], 0
        batch.append(item)
        held += item.nbytes
    if batch:
        yield batch
