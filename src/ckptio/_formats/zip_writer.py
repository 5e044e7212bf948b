"""Zip files written in one pass: stored, aligned and laid out as PyTorch lays them out."""

import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from zlib_ng import zlib_ng

from ckptio._archives import zip_records as records
from ckptio._archives.zip_records import OVERFLOW
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._formats.base import Metadata, Piece, Shard, StreamWriter, worth_reporting

Data = bytes | memoryview
NewMember = tuple[str, bytes, Node | None]
"""A member's name, the bytes that it starts with, and the tensor whose data follows them, if any."""

LONGEST_NAME = 0xFFFF
_VERSION, _VERSION_64 = 20, 45
_DATE = 0x21  # 1 January 1980, the earliest there is, so that output never varies
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_MOST_FRAMING = 150  # a member's local header, extra fields, padding and descriptor


class ZipWriter(StreamWriter):
    """Writes a zip that holds tensors and no metadata."""

    @abstractmethod
    def members(self, shard: Shard) -> Iterator[NewMember]: ...

    def carry(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        return Metadata(), worth_reporting(metadata)

    def check_header(self, shard: Shard, limits: Limits) -> None:
        check_directory(list(self.members(shard)), limits)

    def encode(self, shard: Shard, pieces: Iterator[Piece]) -> Iterator[Data]:
        return encode_zip(
            (name, _size(start, node), _member_data(start, pieces) if node else [start])
            for name, start, node in self.members(shard)
        )


def _size(start: bytes, node: Node | None) -> int:
    return len(start) + (node.nbytes if node else 0)


def _member_data(start: bytes, pieces: Iterator[Piece]) -> Iterator[Data]:
    """`start`, and then the bytes of the entry whose pieces come next."""
    if start:
        yield start
    for piece in pieces:
        yield piece.data
        if piece.offset + piece.count == piece.entry.node.count:
            return


def check_directory(members: Sequence[NewMember], limits: Limits) -> None:
    """Raise `LimitError` if the reader would refuse the directory of a zip of these members."""
    limits.check("max_zip_members", len(members), "the number of members in the zip")
    length = at = 0
    for text, start, node in members:
        name_length, size = len(text.encode()), _size(start, node)
        wide = records.wide_fields(size, at)
        length += _CENTRAL.size + name_length + (4 + 8 * len(wide) if wide else 0)
        at += _MOST_FRAMING + name_length + size
    limits.check("max_header_bytes", length, "the size of the zip's directory")


def encode_zip(members: Iterable[tuple[str, int, Iterable[Data]]]) -> Iterator[Data]:
    """A zip of each (name, size, content)."""
    directory, at = [], 0
    for text, size, content in members:
        name, header = text.encode(), at
        wide = records.wide_fields(size, header)
        extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
        version = _VERSION_64 if wide else _VERSION
        flags = records.UTF8_NAME | (records.HAS_DESCRIPTOR if size else 0)
        common = (version, flags, records.STORED, 0, _DATE)
        gap = -(header + records.LOCAL.size + len(name) + len(extra) + 4) % records.ALIGNMENT
        padded = extra + records.PADDING_MAGIC + struct.pack("<H", gap) + b"Z" * gap
        local = records.LOCAL.pack(records.LOCAL_MAGIC, *common, 0, 0, 0, len(name), len(padded))
        yield local + name + padded
        crc32 = 0
        for data in content:
            crc32 = zlib_ng.crc32(data, crc32)
            yield data
        at += len(local) + len(name) + len(padded) + size
        if size:
            descriptor = struct.pack(
                "<4sI2Q" if wide else "<4s3I", records.DESCRIPTOR_MAGIC, crc32, size, size
            )
            at += len(descriptor)
            yield descriptor
        short = min(size, OVERFLOW)
        sizes = (crc32, short, short, len(name), len(extra))
        entry = _CENTRAL.pack(
            records.CENTRAL_MAGIC, version, *common, *sizes, 0, 0, 0, 0, min(header, OVERFLOW)
        )
        directory.append(entry + name + extra)
    yield _ending(b"".join(directory), len(directory), at)


def _ending(directory: bytes, count: int, start: int) -> bytes:
    size, few = len(directory), min(count, 0xFFFF)
    rest = records.END64.size - 12
    return b"".join(
        [
            directory,
            records.END64.pack(
                records.END64_MAGIC, rest, _VERSION_64, _VERSION_64, 0, 0, count, count, size, start
            ),
            records.LOCATOR.pack(records.LOCATOR_MAGIC, 0, start + size, 1),
            records.END.pack(records.END_MAGIC, 0, 0, few, few, min(size, OVERFLOW), min(start, OVERFLOW), 0),
        ]
    )
