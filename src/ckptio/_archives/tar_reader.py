"""A tar's members, from its headers alone."""

import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from ckptio._core.errors import FormatError
from ckptio._core.limits import Limits
from ckptio._core.range_file import RangeFile

Read = Callable[[int, int], bytes]
"""Gives the bytes at an offset: as many as are asked for, or as many as there are."""

# The size of a compressed tar is unknown, and tarfile does not ask for it.
_ANY_SIZE = 1 << 62


def _opened(read: Read) -> tarfile.TarFile:
    file: Any = RangeFile(read, _ANY_SIZE)
    return tarfile.TarFile(fileobj=file, encoding="utf-8", errors="replace")


def members(read: Read, limits: Limits) -> Iterator[tarfile.TarInfo]:
    """Each member in turn. It is whole: its last byte is there."""

    def checked(offset: int, length: int) -> bytes:
        limits.check("max_header_bytes", length, "the size of a header in the tar")
        return read(offset, length)

    try:
        archive = _opened(checked)
        for count, member in enumerate(archive, 1):
            limits.check("max_zip_members", count, "the number of members in the tar")
            if member.size < 0 or not read(archive.offset - 1, 1):
                raise tarfile.ReadError(f"a member would end at byte {archive.offset:,}")
            yield member
        # tarfile takes any block that is no header for the end.
        if read(archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"byte {archive.offset:,} starts neither a header nor the end")
    except (tarfile.TarError, ValueError, OSError, RecursionError) as error:
        raise FormatError(f"the tar is cut short or damaged ({error}). Download or copy it again") from None


def content(read: Read, member: tarfile.TarInfo) -> IO[bytes]:
    """A stream of the member's bytes, with the holes of a sparse one filled."""
    stream = _opened(read).extractfile(member)
    assert stream is not None
    return stream
