"""What our own files keep in the footer, and the seal that shows it to be still true.

Tools copy a footer's keys to files that they filter or sort, so the keys alone prove nothing. The seal is a
hash of the catalog and of where each group ends. It lies just before the footer, where no tool looks.
"""

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec

from ckptio._core.blobs import Source
from ckptio._core.dtypes import Shape
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.json import parse_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.prefetch import Prefetched
from ckptio._core.sizes import KIB
from ckptio._formats.base import Entry, Metadata
from ckptio._formats.tabular.assembly import Assembly, checked_dtype
from ckptio._formats.tabular.chunking import Framing, groups

Keys = Mapping[bytes, bytes]

VERSION_KEY, METADATA_KEY, CATALOG_KEY = OUR_KEYS = b"ckptio.version", b"ckptio.metadata", b"ckptio.catalog"
_VERSION = b"1"
_SEAL_BYTES = 16
_LIKELY_BYTES = 64 * KIB


class Tail(NamedTuple):
    seal: bytes
    footer: memoryview
    body_end: int
    """Where the footer starts."""


def read_tail(file: Prefetched, magic: bytes, limits: Limits) -> Tail:
    """Read the seal and the footer. Both formats end with the footer, its 4-byte length, and the magic."""
    size, trailer = file.source.size, 4 + len(magic)
    data = file.tail(_LIKELY_BYTES)
    length = int.from_bytes(data[-trailer : -len(magic)], "little")
    if not data.endswith(magic) or len(magic) + length + trailer > size:
        raise FormatError(
            f"the file is cut short or damaged: its {size:,} bytes do not end with a footer. "
            "Download or copy it again"
        )
    limits.check("max_header_bytes", length, "the size of the footer")
    data = file.tail(_SEAL_BYTES + length + trailer)
    start = len(data) - trailer - length
    seal = data[max(0, start - _SEAL_BYTES) : start]
    return Tail(seal, memoryview(data)[start:-trailer], size - trailer - length)


def _dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


@contextmanager
def _parsing(key: bytes) -> Iterator[None]:
    with error_prefix(f"the footer's {key.decode()}"):
        try:
            yield
        except (msgspec.DecodeError, UnicodeError) as error:
            raise FormatError(f"it is damaged ({error})") from None


def metadata_keys(metadata: Metadata) -> dict[bytes, bytes]:
    return {VERSION_KEY: _VERSION, METADATA_KEY: _dump(msgspec.structs.asdict(metadata))}


def catalog(entries: Sequence[Entry]) -> bytes:
    return _dump([(entry.name, entry.node.dtype, entry.node.shape) for entry in entries])


def seal(catalog: bytes, ends: Sequence[int]) -> bytes:
    import xxhash

    return xxhash.xxh3_128_digest(catalog + struct.pack(f"<{len(ends)}Q", *ends))


def read_metadata(keys: Keys, limits: Limits) -> Metadata:
    if (version := keys.get(VERSION_KEY, _VERSION)) != _VERSION:
        raise UnsupportedError(
            f"the file has version {quote(version.decode(errors='replace'))} of ckptio's layout, and this "
            f"ckptio reads version {_VERSION.decode()}. Upgrade ckptio"
        )
    with _parsing(METADATA_KEY):
        return msgspec.convert(parse_object(keys.get(METADATA_KEY, b"{}"), limits), Metadata)


def read_sealed(
    source: Source, tail: Tail, keys: Keys, ends: Sequence[int], framing: Framing, limits: Limits
) -> dict[str, Node] | None:
    """The tensors of a file that is as we wrote it, or None. `ends` are where its groups end."""
    if CATALOG_KEY not in keys or tail.seal != seal(keys[CATALOG_KEY], ends):
        return None
    with _parsing(CATALOG_KEY):
        listed = msgspec.json.decode(keys[CATALOG_KEY], type=list[tuple[str, str, Shape]])
    limits.check("max_file_tensors", len(listed), "the number of tensors")
    tensors = ((name, checked_dtype(name, dtype, shape, limits), shape) for name, dtype, shape in listed)
    assembly, position = Assembly(limits), 0
    for rows, end in zip_longest(groups(tensors), ends):
        starts = framing.starts(rows, end) if rows and end else [-1]
        if not position <= starts[0] <= end <= tail.body_end:
            raise FormatError("the catalog in the footer does not match the data: the file is damaged")
        for row, start in zip(rows, starts):
            assembly.place(row, Stored(row.dtype, (row.length,), source, start))
        position = end
    return assembly.finish()
