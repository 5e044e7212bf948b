"""LevelDB's sorted table, which holds a bundle's index and all of a checkpoint in the first format."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptio._core.blobs import Source
from ckptio._core.crc32c import crc32c
from ckptio._core.errors import FormatError, NotFoundError, UnsupportedError, crc_failure
from ckptio._core.limits import Limits
from ckptio._core.prefetch import Prefetched
from ckptio._formats.protobuf import varint, varints
from ckptio._formats.tally import Tally

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES, _TRAILER_BYTES, _LONGEST_ENTRY_HEAD = 48, 5, 15
_PLAIN, _SNAPPY = 0, 1


class Block(NamedTuple):
    """Where a block lies. It is followed by a byte that says how it is compressed, and by a CRC of both."""

    offset: int
    size: int

    @property
    def stop(self) -> int:
        return self.offset + self.size

    @property
    def label(self) -> str:
        return f"the block at byte {self.offset:,}"


def damaged(how: str) -> FormatError:
    return FormatError(f"the TensorFlow checkpoint is damaged: {how}. Download or copy the file again")


def beside(source: Source, name: str) -> Source | None:
    """The file of that name in the same folder, if there is one."""
    with suppress(NotFoundError):
        (file := source.sibling(name)).head()
        return file
    return None


def unmasked(crc: int) -> int:
    """The CRC-32C that a stored one stands for."""
    rotated = (crc - 0xA282EAD8) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def _varints(data: bytes, count: int) -> list[int]:
    try:
        return varints(data, 0, count)[0]
    except IndexError:
        raise damaged("a block's place or size is unreadable") from None


def entries(
    read: Callable[[int, int], bytes], at: int, stop: int, taken: Tally
) -> Iterator[tuple[bytes, int, int]]:
    """Each key in a range of a block, with where its value starts and stops. No value is read."""
    key = b""
    while at < stop:
        try:
            shared, end = varint(head := read(at, _LONGEST_ENTRY_HEAD), 0)
            fresh, end = varint(head, end)
            length, end = varint(head, end)
        except IndexError:
            raise damaged("an entry's lengths are unreadable") from None
        start = at + end + fresh
        if shared > len(key) or (at := start + length) > stop:
            raise damaged("an entry does not fit its block")
        taken.add(shared + fresh)
        key = key[:shared] + read(start - fresh, fresh)
        yield key, start, at


def key_tally(limits: Limits) -> Tally:
    """Keys share their beginnings, so a small block can spell out gigabytes."""
    return Tally(limits, "max_header_bytes", "the size of the names in the table")


class SortedTable:
    def __init__(self, source: Source, limits: Limits, tail: int) -> None:
        """Find the blocks. The last `tail` bytes of the file are fetched in one request."""
        self._file, self._keys = Prefetched(source), key_tally(limits)
        self._taken = Tally(limits, "max_header_bytes", "the size of the table")
        footer = self._file.tail(max(tail, _FOOTER_BYTES))[-_FOOTER_BYTES:]
        if len(footer) < _FOOTER_BYTES or not footer.endswith(_MAGIC):
            raise FormatError(
                f"the file is cut short or damaged: it starts as a TensorFlow checkpoint, but its "
                f"{source.size:,} bytes do not end as one. Download or copy it again"
            )
        index = Block(*_varints(footer, 4)[2:])
        if index.stop + _TRAILER_BYTES + _FOOTER_BYTES > source.size:
            raise damaged("its footer points outside the file")
        self.blocks: list[Block] = []
        self.last_keys: list[bytes] = []
        """For each block, a key that none of its own comes after, and all of the next one's do."""
        free = 0
        for key, place in self.items(index):
            block = Block(*_varints(place, 2))
            if block.offset < free or (free := block.stop + _TRAILER_BYTES) > index.offset:
                raise damaged("its blocks overlap")
            self.blocks.append(block)
            self.last_keys.append(key)
            limits.check("max_file_tensors", len(self.blocks) - 1, "the number of blocks in the table")
        if not self.blocks:
            raise damaged("its table is empty")

    def content(self, block: Block) -> bytes:
        """A block's bytes, checked and decompressed."""
        self._taken.add(block.size)
        stored = self._file.read(block.offset, block.size + _TRAILER_BYTES)
        if crc32c(stored[:-4]) != unmasked(int.from_bytes(stored[-4:], "little")):
            raise crc_failure(self._file.source.url, block.label)
        data, compression = stored[: block.size], stored[block.size]
        if compression == _PLAIN:
            return data
        if compression != _SNAPPY:
            raise UnsupportedError(f"{block.label} has compression {compression}, which ckptio does not know")
        import pyarrow as pa

        from ckptio._stream.codecs.arrow_io import pyarrow_errors

        (size,) = _varints(data, 1)
        self._taken.add(size)
        with pyarrow_errors("Snappy data"):
            return bytes(pa.decompress(data, size, "snappy", asbytes=True))

    def items(self, block: Block) -> Iterator[tuple[bytes, bytes]]:
        """A block's keys and values."""
        data = self.content(block)
        # It ends with the places at which a search may start, and their count.
        if (stop := len(data) - 4 - 4 * int.from_bytes(data[-4:], "little")) < 0:
            raise damaged(f"{block.label} has no room for its entries")
        for key, start, end in entries(lambda at, length: data[at : at + length], 0, stop, self._keys):
            yield key, data[start:end]
