"""A zip file's directory, and where the bytes of its members are."""

import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from msgspec import Struct

from ckptio._archives import zip_records as records
from ckptio._archives.zip_records import DEFLATED, LOCAL, OVERFLOW, STORED
from ckptio._core.blobs import Blob, Encoded, Source
from ckptio._core.errors import FormatError, UnsupportedError, crc_failure, quote, quote_list
from ckptio._core.limits import Limits
from ckptio._core.nodes import Checksum, Stored, byte_range, source_of
from ckptio._core.prefetch import Prefetched
from ckptio._core.sizes import KIB

_TAIL_BYTES = 256 * KIB
_DEFLATE_CEILING = 1032
# Of a directory entry: magic, flags, method, CRC, stored size, size, three lengths, header offset.
_CENTRAL = struct.Struct("<4s4x2H4x3I3H8xI")


class Member(Struct, gc=False):
    name: str
    header: int
    """The offset of its local header."""
    stop: int
    """The offset of whatever follows it."""
    length: int
    """Its size in the file."""
    size: int
    method: int
    crc32: int = 0
    flags: int = 0
    name_length: int = 0

    def data_offset(self, local_header: bytes) -> int:
        """Where in the file its data starts, by its local header."""
        start = records.data_start(local_header)
        if start is None:
            raise _damaged(f"member {quote(self.name)} is not where the directory says")
        # No CRC covers a name, but the zip has each twice.
        if 0 < self.name_length <= len(local_header) - LOCAL.size:
            name = records.local_name(local_header).decode("utf-8", "replace")
            if name != self.name:
                raise _damaged(f"its directory has the name {quote(self.name)} for member {quote(name)}")
        if self.header + start + self.length > self.stop:
            raise _damaged(f"member {quote(self.name)} overlaps what follows it")
        return self.header + start

    def place(self, source: Source, offset: int) -> tuple[Blob, int]:
        """The blob that holds its plain bytes, and where in it they start."""
        if self.method == STORED:
            return source, offset
        return Encoded(source, offset, self.length, self.size, "deflate"), 0

    def plain(self, data: bytes, most: int) -> bytes:
        """Up to `most` bytes of its content, from the first of the bytes that the file has for it."""
        if self.method == STORED or not most:
            return data[:most]
        try:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, most)
        except zlib.error as error:
            raise _damaged(f"member {quote(self.name)} does not inflate ({error})") from None


class NoDirectory(FormatError):
    """The file has lost its end."""


def _damaged(how: str) -> FormatError:
    return FormatError(f"the zip is damaged: {how}. Download or copy it again")


def refuse_unclaimed(members: Iterable[Member]) -> None:
    """Refuse storages that no list of tensors names. Without them, a part would pass for the whole."""
    if names := [member.name for member in members if member.size]:
        raise _damaged(f"it holds {quote_list(names, 3)}, which none of its tensors uses")


def data_offsets(source: Source, members: Sequence[Member]) -> list[int]:
    """Where each member's data starts, which only its local header says."""
    headers = source.read_many([(member.header, LOCAL.size) for member in members])
    return [member.data_offset(header) for member, header in zip(members, headers)]


class Archive:
    """The members of a zip, in file order, checked to be distinct and apart."""

    def __init__(self, source: Source, limits: Limits, *, strict: bool = True) -> None:
        """A zip that is itself a checkpoint is `strict`. Any other may have odd members, and a preamble."""
        self.source = source
        self._file = Prefetched(source)
        count, start, length, preamble = self._find_directory(strict)
        limits.check("max_zip_members", count, "the number of members in the zip")
        limits.check("max_header_bytes", length, "the size of the zip's directory")
        try:
            listed = sorted(_entries(self._file.read(start, length), count), key=attrgetter("header"))
        except struct.error:
            raise _damaged("its directory ends inside an entry") from None
        for member in reversed(listed):
            member.header += preamble
            if strict:
                check_encoding(member)
            if member.header + LOCAL.size + member.length > start:
                raise _damaged(f"member {quote(member.name)} overlaps what follows it")
            member.stop, start = start, member.header
        self.members = {member.name: member for member in listed}
        has_twins = len(self.members) < len(listed)
        self._twins = (
            [each.name for each in listed if self.members[each.name] is not each] if has_twins else []
        )
        if strict and has_twins:
            self.check_single(self._twins[0])
        source.checksums_of = partial(_checksums_of, listed)

    def check_single(self, name: str) -> None:
        if name in self._twins:
            raise FormatError(f"the zip has two members named {quote(name)}: remove one")

    def hold(self, start: int, stop: int) -> None:
        """Fetch a range in one request, for the reads that will follow."""
        self._file.fetch([(start, stop - start)])

    def _find_directory(self, strict: bool) -> tuple[int, int, int, int]:
        """The directory's entry count, offset and size, and how many bytes stand before the zip."""
        tail = self._file.tail(_TAIL_BYTES)
        first = self.source.size - len(tail)
        at = tail.rfind(records.END_MAGIC, 0, max(0, len(tail) - records.END.size + 4))
        if at >= 0:
            *_, count, length, start, _ = records.END.unpack_from(tail, at)
            stop = first + at
            locator = tail[max(0, at - records.LOCATOR.size) : at]
            if len(locator) == records.LOCATOR.size and locator.startswith(records.LOCATOR_MAGIC):
                stop = records.LOCATOR.unpack(locator)[2]
                if stop + records.END64.size > first + at:
                    raise _damaged("its end record points outside the file")
                end = self._file.read(stop, records.END64.size)
                magic, *_, count, length, start = records.END64.unpack(end)
                if magic != records.END64_MAGIC:
                    raise _damaged("its end record is not where it should be")
            # Otherwise the magic is only part of some member's data.
            if (preamble := stop - length - start) == 0 or (preamble > 0 and not strict):
                return count, start + preamble, length, preamble
        raise NoDirectory(
            f"the file is cut short or damaged: it starts as a zip, but its {self.source.size:,} bytes "
            "do not end with a zip's directory. Download or copy it again"
        )

    def read(self, member: Member) -> bytes:
        """The content of a member, whose `size` the caller has checked."""
        header_size = min(LOCAL.size + member.name_length, member.stop - member.header)
        start = member.data_offset(self._file.read(member.header, header_size))
        content = member.plain(self._file.read(start, member.length), member.size)
        if len(content) < member.size:
            raise _damaged(f"member {quote(member.name)} is shorter than the directory says")
        if member.crc32 and zlib.crc32(content) != member.crc32:
            raise crc_failure(self.source.url, f"zip member {quote(member.name)}")
        return content

    def checksums(self) -> list[Checksum]:
        # PyTorch can be told to leave every CRC at zero.
        members = [member for member in self.members.values() if member.crc32]
        return list(map(partial(_checksum, self.source), members, data_offsets(self.source, members)))


def _checksum(source: Source, member: Member, offset: int) -> Checksum:
    node = byte_range(*member.place(source, offset), member.size)
    return Checksum(f"zip member {quote(member.name)}", node, member.crc32)


def _checksums_of(members: Sequence[Member], tensors: Sequence[Stored]) -> list[Checksum]:
    """The CRCs of these tensors' members. One that a tensor fills or ends is located with no request."""
    source, headers = source_of(tensors[0]), [member.header for member in members]
    assert source is not None
    offsets: dict[int, int | None] = {}
    for tensor in tensors:
        at = tensor.blob.offset if isinstance(tensor.blob, Encoded) else tensor.offset
        member = members[number := bisect_right(headers, at) - 1]
        is_dense = tensor.strides is None
        if member.method != STORED or (is_dense and tensor.nbytes == member.size):
            offsets[number] = at
        elif is_dense and at + tensor.nbytes == member.stop:
            offsets[number] = member.stop - member.size
        else:
            offsets.setdefault(number, None)
    unknown = [number for number, offset in offsets.items() if offset is None and members[number].crc32]
    offsets |= zip(unknown, data_offsets(source, [members[number] for number in unknown]))
    return [
        _checksum(source, members[number], offset)
        for number, offset in offsets.items()
        if offset is not None and members[number].crc32
    ]


def _entries(directory: bytes, count: int) -> Iterator[Member]:
    at, unpack, fixed = 0, _CENTRAL.unpack_from, _CENTRAL.size
    for _ in range(count):
        magic, flags, method, crc32, length, size, name_length, extra, comment, header = unpack(directory, at)
        if magic != records.CENTRAL_MAGIC:
            raise _damaged("its directory holds something that is not an entry")
        at += fixed + name_length
        name = directory[at - name_length : at].decode("utf-8", "replace")
        if extra:
            size, length, header = _widened(directory[at : at + extra], size, length, header)
        at += extra + comment
        yield Member(name, header, 0, length, size, method, crc32, flags, name_length)
    if at != len(directory):
        raise _damaged(f"its directory does not hold the {count:,} entries that it claims")


def _widened(extra: bytes, *fields: int) -> Sequence[int]:
    """`fields`, with each that overflowed taken from the zip64 extra field."""
    at = 0
    while OVERFLOW in fields and at + 4 <= len(extra):
        kind, length = struct.unpack_from("<2H", extra, at)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{fields.count(OVERFLOW)}Q", extra, at + 4))
            return [next(wide) if field == OVERFLOW else field for field in fields]
        at += 4 + length
    return fields


def check_encoding(member: Member) -> None:
    if not (member.method or member.size != member.length or member.flags & records.ENCRYPTED):
        return
    name = quote(member.name)
    if member.flags & records.ENCRYPTED:
        raise UnsupportedError(f"zip member {name} is encrypted. Unzip the file, and zip it with no password")
    if member.method not in (STORED, DEFLATED):
        raise UnsupportedError(
            f"zip member {name} uses compression method {member.method}. Zip it again, stored or deflated"
        )
    if member.method == STORED or member.size > member.length * _DEFLATE_CEILING:
        raise _damaged(f"member {name} cannot hold {member.size:,} bytes in {member.length:,}")
