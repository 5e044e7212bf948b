"""Lists a Parquet file that another tool wrote, from the columns other than `data`."""

import pyarrow.parquet as pq

from ckptio._core.blobs import Encoded, Source
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.prefetch import Prefetched
from ckptio._core.sizes import GIB
from ckptio._formats.tabular.assembly import Assembly
from ckptio._formats.tabular.chunking import ChunkRow
from ckptio._formats.tabular.columns import DESCRIBING, check_listing_size, check_schema, read_rows
from ckptio._formats.tabular.parquet_footer import ColumnChunk, ParquetFooter
from ckptio._stream.codecs.arrow_io import damaged, seekable_file
from ckptio._stream.codecs.parquet import column_arguments


def scan(file: Prefetched, footer: ParquetFooter, limits: Limits) -> dict[str, Node]:
    reader = pq.ParquetFile(
        seekable_file(file.read, file.source.size),
        pre_buffer=False,
        page_checksum_verification=True,
        thrift_string_size_limit=min(footer.length, 2**31 - 1),
    )
    check_schema(reader.schema_arrow)
    leaves = {path[0]: index for index, path in enumerate(reader.reader.column_paths)}
    nullable = reader.schema.column(leaves["data"]).max_definition_level
    limits.check("max_file_tensors", sum(footer.group_rows.values()), "the number of rows")
    groups = {
        group: [footer.chunk(group, leaves[name]) for name in DESCRIBING] for group in footer.group_rows
    }
    chunks = [chunk for group in groups.values() for chunk in group]
    check_listing_size(sum(max(chunk.length, chunk.decompressed_bytes) for chunk in chunks), limits)
    longest = max((chunk.value_count for chunk in chunks), default=0)
    limits.check("max_array_items", longest, "the number of values in a column")
    file.fetch((chunk.offset, chunk.length) for chunk in chunks)

    assembly = Assembly(limits)
    for group, describing in groups.items():
        # Each row could repeat one value that is as large as its whole column.
        batch_rows = GIB // max(1, *(chunk.decompressed_bytes for chunk in describing))
        batches = reader.iter_batches(min(batch_rows + 1, 4096), [group], DESCRIBING, use_threads=False)
        rows = [row for batch in batches for row in read_rows(batch, assembly, limits)]
        if len(rows) != footer.group_rows[group]:
            raise damaged("Parquet file", "a column's length differs from its row group's")
        blob = _data_blob(file.source, footer.chunk(group, leaves["data"]), nullable, rows, limits)
        start = 0
        for row in rows:
            assembly.place(row, Stored(row.dtype, (row.length,), blob, start))
            start += row.nbytes
    return assembly.finish()


def _data_blob(
    source: Source, chunk: ColumnChunk, nullable: int, rows: list[ChunkRow], limits: Limits
) -> Encoded:
    """The blob that decodes a row group's `data` column to its rows' bytes, back to back."""
    lengths = [row.nbytes for row in rows]
    if max(lengths) >> 31:
        raise damaged("Parquet file", "a row's count calls for more bytes than a Parquet value can have")
    # The decoder checks the expansion of the bytes that the rows call for, and knows of no others.
    surplus = chunk.decompressed_bytes - sum(lengths)
    if surplus > limits.max_expansion * chunk.length:
        limits.check("max_expanded_tensor_bytes", surplus, "the size of the data that no row calls for")
    arguments = column_arguments(chunk.codec, nullable, lengths)
    return Encoded(source, chunk.offset, chunk.length, sum(lengths), "parquet", arguments)
