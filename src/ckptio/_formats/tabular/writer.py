"""Drives one of pyarrow's writers a group at a time, and seals what it wrote."""

from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import accumulate
from typing import Any

from msgspec.structs import astuple

from ckptio._core.errors import PlanError, UnsupportedError, quote
from ckptio._core.json import parse_object
from ckptio._core.limits import Limits
from ckptio._formats.base import Entry, Metadata, Piece, Shard, StreamWriter
from ckptio._formats.tabular import footer
from ckptio._formats.tabular.chunking import GROUP_BYTES, ChunkRow, Framing, groups
from ckptio._stream.codecs.arrow_io import PieceFile


def _drain(file: BytesIO) -> bytes:
    """Take what pyarrow has written so far. Only that is stored, so a failure stores no footer."""
    written = file.getvalue()
    file.truncate(file.seek(0))
    return written


def _integers(code: str, values: Iterable[int]) -> Any:
    import pyarrow as pa

    return pa.py_buffer(array(code, values))


def _batch(rows: list[ChunkRow], data: memoryview) -> Any:
    """The rows as a batch, built from buffers because `pyarrow.array` imports pandas, which takes 50 MB."""
    import pyarrow as pa

    from ckptio._stream.schema import CHUNK_SCHEMA

    def offsets(code: str, lengths: Iterable[int]) -> Any:
        return _integers(code, accumulate(lengths, initial=0))

    def numbers(values: Sequence[int]) -> Any:
        return pa.Array.from_buffers(pa.int64(), len(values), [None, _integers("q", values)])

    def texts(values: Sequence[str]) -> Any:
        encoded = [value.encode() for value in values]
        buffers = [None, offsets("i", map(len, encoded)), pa.py_buffer(b"".join(encoded))]
        return pa.Array.from_buffers(pa.string(), len(rows), buffers)

    names, dtypes, shapes, starts, counts, sizes = zip(*map(astuple, rows))
    extents = numbers([extent for shape in shapes for extent in shape])
    shape_buffers = [None, offsets("i", map(len, shapes))]
    columns = [
        texts(names),
        texts(dtypes),
        pa.Array.from_buffers(pa.list_(pa.int64()), len(rows), shape_buffers, children=[extents]),
        numbers(starts),
        numbers(counts),
        pa.Array.from_buffers(pa.large_binary(), len(rows), [None, offsets("q", sizes), pa.py_buffer(data)]),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=CHUNK_SCHEMA)


class TableWriter(StreamWriter):
    magic: bytes
    framing: Framing
    working_bytes = 5 * GROUP_BYTES
    """Memory used beside the read-ahead: a group, its stored form, and what the allocator keeps."""

    @abstractmethod
    def start(self, file: Any, schema: Any, catalog: bytes) -> Any:
        """A pyarrow writer that puts `catalog` in the footer, and each batch as `framing` says."""

    @abstractmethod
    def footer_size(self, keys: int, groups: Iterable[list[ChunkRow]]) -> int:
        """Slightly more than the footer takes, apart from the catalog, with `keys` bytes of metadata."""

    def check_header(self, shard: Shard, limits: Limits) -> None:
        metadata = footer.metadata_keys(shard.metadata)[footer.METADATA_KEY]
        parse_object(metadata, limits)
        rows = groups((entry.name, entry.node.dtype, entry.node.shape) for entry in shard.entries)
        size = len(footer.catalog(shard.entries)) + self.footer_size(len(metadata), rows)
        limits.check("max_header_bytes", size, "the estimated size of the footer")

    def check(self, entry: Entry) -> None:
        try:
            entry.name.encode()
        except UnicodeEncodeError:
            raise PlanError(
                f"the name of tensor {quote(entry.name)} is not valid Unicode. Change it with --rename"
            ) from None

    def carry(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        return metadata, []

    def encode(self, shard: Shard, pieces: Iterator[Piece]) -> Iterator[bytes | memoryview]:
        import pyarrow as pa

        from ckptio._stream.schema import CHUNK_SCHEMA

        feed = PieceFile(piece.data.cast("B") for piece in pieces if piece.data.nbytes)
        outbox, sizes = BytesIO(), []
        catalog = footer.catalog(shard.entries)
        buffer = memoryview(pa.allocate_buffer(GROUP_BYTES, pa.system_memory_pool())).cast("B")
        schema = CHUNK_SCHEMA.with_metadata(footer.metadata_keys(shard.metadata))
        with self.start(pa.PythonFile(outbox, "w"), schema, catalog) as writer:
            for rows in groups((entry.name, entry.node.dtype, entry.node.shape) for entry in shard.entries):
                data = buffer[: sum(row.nbytes for row in rows)]
                filled = feed.readinto(data)
                assert filled == len(data)
                writer.write_batch(_batch(rows, data))
                written = _drain(outbox)
                self._confirm(written, rows, data)
                sizes.append(len(written))
                yield written
                del written  # It would otherwise be held while the next group is encoded.
            for _ in pieces:  # Empty tensors at the end, and whatever the producer checks last.
                pass
        rest = _drain(outbox)
        trailer = 4 + len(self.magic)
        start = len(rest) - trailer - int.from_bytes(rest[-trailer : -len(self.magic)], "little")
        yield rest[:start] + footer.seal(catalog, list(accumulate(sizes))) + rest[start:]

    def _confirm(self, written: bytes, rows: list[ChunkRow], data: memoryview) -> None:
        """Check that the rows' data is where readers will look, which pyarrow does not promise."""
        for row, start in zip(rows, self.framing.starts(rows, len(written))):
            if start < 0 or not written.startswith(data[: row.nbytes], start):
                raise UnsupportedError("this pyarrow lays out files in a way that is new. Upgrade ckptio")
            data = data[row.nbytes :]
