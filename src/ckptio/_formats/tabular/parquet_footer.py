"""A Parquet file's footer, as pyarrow parses it, and where the chunk schema's columns are."""

from typing import NamedTuple

import pyarrow.parquet as pq

from ckptio._formats.prefetch import Prefetched
from ckptio._formats.tabular.columns import check_schema
from ckptio._formats.tabular.footer import Tail
from ckptio._model.errors import UnsupportedError
from ckptio._stream.codecs.arrow_io import damaged, seekable_file

_MOST_LIST_ITEMS = 1_000_000


class Chunk(NamedTuple):
    """One column of one row group."""

    offset: int
    length: int
    decompressed_bytes: int
    value_count: int
    codec: str


class ParquetFooter:
    def __init__(self, file: Prefetched, tail: Tail) -> None:
        self.reader = pq.ParquetFile(
            seekable_file(file.read, file.source.size),
            pre_buffer=False,
            page_checksum_verification=True,
            thrift_string_size_limit=min(len(tail.footer) + 1, 2**31 - 1),
            # pyarrow makes room for a list before it reads the items, each of which takes a byte or more.
            thrift_container_size_limit=min(len(tail.footer) + 1, _MOST_LIST_ITEMS),
        )
        check_schema(self.reader.schema_arrow)
        self._metadata, self._body_end = self.reader.metadata, tail.body_end
        self._leaves = {path[0]: index for index, path in enumerate(self.reader.reader.column_paths)}
        self.keys = self._metadata.metadata or {}
        self.data_is_nullable = self.reader.schema.column(self._leaves["data"]).max_definition_level
        counts = [self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups)]
        if min(counts, default=0) < 0 or sum(counts) != self._metadata.num_rows:
            raise damaged("Parquet file", "its row groups do not add up to its row count")
        self.group_rows = {group: count for group, count in enumerate(counts) if count}

    def chunk(self, group: int, name: str) -> Chunk:
        columns = self._metadata.row_group(group)
        if columns.num_columns != self._metadata.num_columns:
            raise damaged("Parquet file", "a row group does not have the columns of the schema")
        column = columns.column(self._leaves[name])
        if column.file_path:
            raise UnsupportedError("a column lies in another file. Rewrite the table as one file")
        start = column.data_page_offset
        if 0 < (column.dictionary_page_offset or 0) < start:
            start = column.dictionary_page_offset
        sizes = column.total_compressed_size, column.total_uncompressed_size, column.num_values
        if min(start, *sizes) < 0 or start + sizes[0] > self._body_end:
            raise damaged("Parquet file", "a column lies outside the file")
        return Chunk(start, *sizes, column.compression)
