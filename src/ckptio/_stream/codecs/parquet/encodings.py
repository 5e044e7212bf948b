"""Parquet's encodings of integers and byte strings. They are lazy, since a few bytes can mean many values."""

from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any

from ckptio._model.errors import UnsupportedError
from ckptio._stream.codecs.parquet.cursor import Cursor, damaged

PLAIN, PLAIN_DICTIONARY, RLE = 0, 2, 3
DELTA_BINARY_PACKED, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY, RLE_DICTIONARY, BYTE_STREAM_SPLIT = range(
    5, 10
)


def _unpack_bits(data: memoryview, width: int, count: int) -> Iterator[int]:
    """Writers may stop the last group of eight values short of its padding."""
    if count * width > 8 * len(data):
        raise damaged("a page ends inside its values")
    mask = (1 << width) - 1
    for first in range(0, count, 8):
        group = int.from_bytes(data[first // 8 * width : (first // 8 + 1) * width], "little")
        for index in range(min(8, count - first)):
            yield group >> index * width & mask


def hybrid(cursor: Cursor, width: int, count: int) -> Iterator[int]:
    """`count` values of `width` bits, in repeated and bit-packed runs."""
    while count:
        length, packed = divmod(cursor.varint(), 2)
        taken = min(count, 8 * length if packed else length)
        if packed:
            yield from _unpack_bits(cursor.take(min(length * width, cursor.left)), width, taken)
        else:
            yield from repeat(cursor.unsigned(-(-width // 8)), taken)
        count -= taken


def _deltas(cursor: Cursor, bits: int, most: int) -> Iterator[int]:
    block, miniblocks, count, value = cursor.varint(), cursor.varint(), cursor.varint(), cursor.zigzag()
    if not block or not miniblocks or block % (8 * miniblocks) or count > most:
        raise damaged("a delta-encoded page has impossible counts")
    if count:
        yield value
        count -= 1
    each, half = block // miniblocks, 1 << bits - 1
    while count:
        least = cursor.zigzag()
        for width in cursor.take(miniblocks)[: -(-count // each)]:
            taken = min(each, count)
            for delta in _unpack_bits(cursor.take(min(each * width // 8, cursor.left)), width, taken):
                value = (value + least + delta + half) % (2 * half) - half
                yield value
            count -= taken


def _after_lengths(cursor: Cursor, most: int) -> Iterator[memoryview]:
    return map(cursor.take, list(_deltas(cursor, 32, most)))


def _after_prefixes(cursor: Cursor, most: int) -> Iterator[bytes]:
    value = b""
    for shared, suffix in zip(list(_deltas(cursor, 32, most)), _after_lengths(cursor, most)):
        if not 0 <= shared <= len(value):
            raise damaged("a value shares more bytes with the one before it than that has")
        value = value[:shared] + suffix
        yield value


def _looked_up(cursor: Cursor, dictionary: Sequence[Any], most: int) -> Iterator[Any]:
    for index in hybrid(cursor, cursor.byte(), most):
        if index >= len(dictionary):
            raise damaged("a value is not in its column's dictionary")
        yield dictionary[index]


def _plain(cursor: Cursor, width: int) -> Iterator[Any]:
    while cursor.left:
        if width:
            yield int.from_bytes(cursor.take(width), "little", signed=True)
        else:
            yield cursor.take(cursor.unsigned(4))


def values(cursor: Cursor, encoding: int, width: int, most: int, dictionary: Sequence[Any]) -> Iterator[Any]:
    """Up to `most` integers of `width` bytes, or byte strings if `width` is 0."""
    if encoding == PLAIN:
        return islice(_plain(cursor, width), most)
    if encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY):
        return _looked_up(cursor, dictionary, most)
    if width and encoding == DELTA_BINARY_PACKED:
        return _deltas(cursor, 8 * width, most)
    if width and encoding == BYTE_STREAM_SPLIT:
        count = cursor.left // width
        streams = cursor.take(count * width)
        return (int.from_bytes(streams[index::count], "little", signed=True) for index in range(count))
    if not width and encoding == DELTA_LENGTH_BYTE_ARRAY:
        return _after_lengths(cursor, most)
    if not width and encoding == DELTA_BYTE_ARRAY:
        return _after_prefixes(cursor, most)
    raise unknown_encoding(encoding)


def unknown_encoding(encoding: int) -> UnsupportedError:
    return UnsupportedError(
        f"a Parquet page has encoding {encoding}, which ckptio does not read there. "
        "Rewrite the file with pyarrow's default settings"
    )
