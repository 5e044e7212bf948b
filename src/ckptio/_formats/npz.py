"""numpy's .npz file: a zip of .npy files, stored or deflated."""

import re
from collections.abc import Iterator, Sequence

from ckptio._archives import zip_records as records
from ckptio._archives.zip_reader import Archive, Member
from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, PlanError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._formats import npy
from ckptio._formats.base import Contents, Entry, Format, Metadata, Shard, unwritable_dtype
from ckptio._formats.numpy_types import CODES
from ckptio._formats.zip_writer import LONGEST_NAME, NewMember, ZipWriter

_SUFFIX = ".npy"
_LATER_ARRAY = re.compile(rb"PK\x03\x04.{26}[^\0]{1,255}?\.npy", re.DOTALL)
_MOST_AXES = 64
# After a member's name: room for its extra field and an ordinary header, then for the longest of each.
_FIRST_TRY, _SECOND_TRY = 768, 3 * npy.LONGEST_HEADER
_MEMBERS_AT_ONCE = 1024


def _starts(source: Source, members: Sequence[Member], most: int) -> Iterator[tuple[int, bytes]]:
    """Each member's data offset, and the start of its content from about `most` bytes of the file."""
    ranges = [(m.header, min(m.stop - m.header, records.LOCAL.size + m.name_length + most)) for m in members]
    for member, data in zip(members, source.read_many(ranges)):
        offset = member.data_offset(data)
        yield offset, member.plain(data[offset - member.header :][: member.length], min(member.size, most))


def _lacks_header(member: Member, start: bytes) -> bool:
    """Whether `start` is too short to hold the member's npy header."""
    needed = npy.header_length(start) if start.startswith(npy.MAGIC) else 12
    return len(start) < min(needed, member.size)


def _add(
    contents: Contents, source: Source, member: Member, offset: int, start: bytes, limits: Limits
) -> None:
    name = member.name.removesuffix(_SUFFIX)
    if name in contents.tensors or name in contents.skipped:
        raise FormatError(f"the zip has two arrays named {quote(name)}: remove one")
    if start.startswith(npy.MAGIC):
        with error_prefix(f"member {quote(member.name)}"):
            header = npy.parse_header(start)
            header.list_in(contents, name, *member.place(source, offset), member.size, limits)
    elif member.name.endswith(_SUFFIX):
        contents.skipped[name] = "it is named as an array, but is not an npy file"
    else:
        contents.metadata.values[name] = f"<a file of {member.size:,} bytes>"


class NpzWriter(ZipWriter):
    extension = ".npz"
    sharded = False

    def check(self, entry: Entry) -> None:
        if entry.node.dtype not in CODES:
            raise unwritable_dtype(entry, "npz")
        if "\0" in entry.name or len(entry.name.encode()) + len(_SUFFIX) > LONGEST_NAME:
            raise PlanError(f"a zip member cannot be named {quote(entry.name)}: change it with --rename")
        if len(entry.node.shape) > _MOST_AXES:
            raise PlanError(f"tensor {quote(entry.name)} has more axes than numpy allows: use --exclude")

    def members(self, shard: Shard) -> Iterator[NewMember]:
        for entry in shard.entries:
            yield entry.name + _SUFFIX, npy.encode_header(entry.node.dtype, entry.node.shape), entry.node


class NpzFormat(Format):
    name = "npz"
    extensions = (".npz",)
    precedence = 3
    usual_names = ("model.npz",)
    data_extensions = extensions
    checkpoint_pattern = r"(.+)\.npz"
    writer = NpzWriter()

    def sniff(self, source: Source) -> bool:
        head = source.head()
        if not head.startswith(records.LOCAL_MAGIC):
            return head.startswith(records.END_MAGIC)  # no arrays at all
        if records.local_name(head).endswith(_SUFFIX.encode()):
            return True
        return b"data.pkl" not in head and _LATER_ARRAY.search(head) is not None

    def read(self, source: Source, limits: Limits) -> Contents:
        archive = Archive(source, limits)
        members = [member for name, member in archive.members.items() if not name.endswith("/")]
        limits.check("max_file_tensors", len(members), "the number of arrays in the file")
        contents = Contents({}, Metadata({}, "npz"), checksums=archive.checksums)
        for first in range(0, len(members), _MEMBERS_AT_ONCE):
            batch = members[first : first + _MEMBERS_AT_ONCE]
            for member, (offset, start) in zip(batch, _starts(source, batch, _FIRST_TRY)):
                if _lacks_header(member, start):
                    offset, start = next(_starts(source, [member], _SECOND_TRY))
                _add(contents, source, member, offset, start, limits)
        return contents


FORMAT = NpzFormat()
