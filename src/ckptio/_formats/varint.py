"""The integers of protobuf, Thrift and others: seven bits a byte, the lowest first."""

LONGEST_VARINT = 10


def varint_at(data: bytes | memoryview, at: int = 0) -> tuple[int, int] | None:
    """The number at `at`, and where it ends; None if it is cut off or too long."""
    value = shift = 0
    for byte in data[at : at + LONGEST_VARINT]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, at + shift // 7
    return None
