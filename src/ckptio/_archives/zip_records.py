"""The fixed parts of a zip file, and the way PyTorch lays its members out."""

from struct import Struct

LOCAL_MAGIC, DESCRIPTOR_MAGIC, CENTRAL_MAGIC = b"PK\3\4", b"PK\7\x08", b"PK\1\2"
END_MAGIC, END64_MAGIC, LOCATOR_MAGIC = b"PK\5\6", b"PK\6\6", b"PK\6\7"

# Magic, version needed, flags, method, time, date, CRC, stored size, size, lengths of name and extra.
LOCAL = Struct("<4s5H3I2H")
# Magic, disk numbers, entry counts, the directory's size and offset, length of the comment.
END = Struct("<4s4H2IH")
# Magic, size of the rest, versions, disk numbers, entry counts, the directory's size and offset.
END64 = Struct("<4sQ2H2I4Q")
# Magic, disk number, offset of the zip64 end, disk count.
LOCATOR = Struct("<4sIQI")

STORED, DEFLATED = 0, 8
ENCRYPTED, HAS_DESCRIPTOR, UTF8_NAME = 0x1, 0x8, 0x800
OVERFLOW = 0xFFFFFFFF
"""In a 32-bit field: the true value is in the zip64 extra field."""

ALIGNMENT = 64
PADDING_MAGIC = b"FB"


def wide_fields(size: int, header: int) -> list[int]:
    """What a stored member's zip64 extra field holds."""
    return [size, size] * (size >= OVERFLOW) + [header] * (header >= OVERFLOW)


def data_start(header: bytes) -> int | None:
    """How far a member's data is from the start of this local header; None if it is not one."""
    if len(header) < LOCAL.size or not header.startswith(LOCAL_MAGIC):
        return None
    *_, name_length, extra_length = LOCAL.unpack_from(header)
    return int(LOCAL.size + name_length + extra_length)


def local_name(header: bytes) -> bytes:
    return header[LOCAL.size : LOCAL.size + int.from_bytes(header[26:28], "little")]
