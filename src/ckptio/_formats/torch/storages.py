"""Storages: the runs of bytes that a pickle's tensors are views of."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ckptio._archives.zip_reader import Member
from ckptio._core.blobs import Blob
from ckptio._core.dtypes import DType
from ckptio._core.errors import FormatError, UnsupportedError, quote
from ckptio._core.nodes import Checksum, Deferred
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.values import Global, malformed as malformed
from ckptio._formats.torch.dtypes import BY_STORAGE_CLASS

Place = tuple[Blob | Deferred, int, int]
"""What holds a storage, the offset at which it starts there, and its size in bytes."""

Finder = Callable[[str], Place | None]
"""A container's answer to where the storage with this key is."""


class Saved(NamedTuple):
    """What `torch.save` was given, still as the pickle has it, and by key the storages that it uses."""

    root: Any
    machine: Machine
    places: dict[str, Place]
    members: Mapping[str, Member] = {}
    """Empty unless the container is a zip."""
    big_endian: bool = False
    constants: Any = None
    """TorchScript's second pickle."""
    checksums: Callable[[], Sequence[Checksum]] = tuple


class Unreadable(UnsupportedError):
    """A tensor cannot be read. It goes to `skipped`, with this as the reason."""


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


@lru_cache(maxsize=64)
def element_type(storage_class: Global) -> DType:
    dtype = BY_STORAGE_CLASS.get(storage_class.rpartition(".")[2])
    if dtype is None:
        raise Unreadable(f"the storage class {quote(storage_class)} is unknown to ckptio")
    return dtype


def is_storage(identity: Any) -> bool:
    """Whether a persistent id stands for a storage."""
    return type(identity) is tuple and len(identity) > 4 and identity[0] == "storage"


def describe(identity: Any) -> tuple[DType, str, int]:
    """The element type, key and size in bytes that a storage's persistent id gives."""
    if type(identity) is tuple and len(identity) > 4:
        kind, key, count = identity[1], identity[2], identity[4]
        if type(kind) is Global and type(key) is str and type(count) is int and 0 <= count < 1 << 63:
            dtype = element_type(kind)
            return dtype, key, count * dtype.unit_bytes
    raise malformed("storage")


def resolve(identity: Any, find: Finder) -> tuple[DType, Blob | Deferred, int, int]:
    """A storage's element type and `Place`."""
    dtype, key, size = describe(identity)
    place = find(key)
    if place is None:
        raise FormatError(f"the file lacks storage {quote(key)}, which its pickle uses. Copy it again")
    holder, start, held = place
    if held < size:
        raise FormatError(
            f"storage {quote(key)} should have {size:,} bytes but has {held:,}. Copy the file again"
        )
    if len(identity) > 5 and identity[5] is not None:
        # Before PyTorch 0.4 a storage could be a window on another.
        match identity[5]:
            case (_, first, count) if is_count(first) and is_count(count):
                if (first + count) * dtype.unit_bytes <= size:
                    return dtype, holder, start + first * dtype.unit_bytes, count * dtype.unit_bytes
        raise malformed("view of a storage")
    return dtype, holder, start, size


def sizes_by_key(identities: list[Any]) -> dict[str, int]:
    """The size in bytes of each storage that these persistent ids name."""
    sizes: dict[str, int] = {}
    for identity in identities:
        if is_storage(identity):
            _, key, size = describe(identity)
            if sizes.setdefault(key, size) != size:
                raise FormatError(f"the pickle is damaged: it gives two sizes for storage {quote(key)}")
    return sizes
