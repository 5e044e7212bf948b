"""What the lister's process and its parent say to each other. Offsets count from the superblock."""

from typing import IO, Any

from msgspec import Struct, msgpack

from ckptio._core.errors import FormatError
from ckptio._core.limits import Limits


class StoredChunk(Struct, array_like=True, gc=False):
    origin: tuple[int, ...]
    filter_mask: int
    """Has a bit set for each filter that this chunk did not go through."""
    offset: int
    length: int


class Hdf5Group(Struct, tag=True):
    attributes: dict[str, Any]
    links: dict[bytes, int | bytes]
    """The address that each hard link leads to, and the path of each soft one."""


class Dataset(Struct, tag=True):
    """Its values are `inline`, or in `chunks`. Contiguous storage is one chunk, with no filters."""

    attributes: dict[str, Any]
    dtype: str
    big_endian: bool
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunks: list[StoredChunk] = []
    filters: list[tuple[str, int]] = []
    """In the order of writing, each with the size of a value where that matters."""
    fill: bytes = b""
    """The value wherever no chunk was written, unless that is zero."""
    inline: bytes | None = None


class UndecodedDataset(Struct, tag=True):
    """A dataset of numbers that are not decoded here."""

    reason: str


class Other(Struct, tag=True):
    """Something that is no tensor, such as text."""

    attributes: dict[str, Any]
    value: Any


Object = Hdf5Group | Dataset | UndecodedDataset | Other


class ListRequest(Struct):
    size: int
    remote: bool
    limits: Limits


class WantedRanges(Struct, tag=True):
    """Ranges, as offsets and lengths. The answer is a list of their bytes."""

    ranges: list[tuple[int, int]]


class Hdf5Listing(Struct, tag=True):
    objects: dict[int, Object]
    """By address, with the root group first."""


class ListFailure(Struct, tag=True):
    kind: str
    text: str


def send(pipe: IO[bytes], message: object) -> None:
    data = msgpack.encode(message)
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def receive(pipe: IO[bytes], kind: Any) -> Any:
    length = int.from_bytes(pipe.read(8), "little")
    if not length or len(data := pipe.read(length)) < length:
        raise EOFError
    return msgpack.decode(data, type=kind)


def text_of(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def damaged(how: str) -> FormatError:
    return FormatError(f"the HDF5 file is damaged: {how}. Download or copy it again")
