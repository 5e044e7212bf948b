"""The keys in a Parquet footer, and where its columns are.

pyarrow can tell these too, but its accessors for a column's metadata abort the process on a damaged footer.
"""

from msgspec import Struct, field

from ckptio._core.errors import UnsupportedError
from ckptio._core.limits import Limits
from ckptio._formats.tabular.footer import OUR_KEYS, Tail
from ckptio._formats.tabular.thrift import Count, read_struct
from ckptio._stream.codecs.arrow_io import damaged


class ColumnChunk(Struct):
    """One column of one row group."""

    codec: int = field(name="4")
    value_count: Count = field(name="5")
    decompressed_bytes: Count = field(name="6")
    length: Count = field(name="7")
    data_offset: Count = field(name="9")
    dictionary_offset: int = field(name="11", default=0)

    @property
    def offset(self) -> int:
        return self.dictionary_offset if 0 < self.dictionary_offset < self.data_offset else self.data_offset


class _ColumnRecord(Struct):
    file: bytes = field(name="1", default=b"")
    metadata: ColumnChunk | None = field(name="3", default=None)


class _RowGroup(Struct):
    columns: list[_ColumnRecord] = field(name="1")
    rows: Count = field(name="3")


class _KeyValue(Struct):
    key: bytes = field(name="1")
    value: bytes = field(name="2", default=b"")


class FileMetaData(Struct):
    rows: Count = field(name="3")
    groups: list[_RowGroup] = field(name="4")
    keys: list[_KeyValue] = field(name="5", default_factory=list)


class ParquetFooter:
    def __init__(self, tail: Tail, limits: Limits) -> None:
        parsed = read_struct(tail.footer, FileMetaData, limits)
        if parsed.rows != sum(group.rows for group in parsed.groups):
            raise damaged("Parquet file", "its row groups do not add up to its row count")
        self._groups, self._body_end, self.length = parsed.groups, tail.body_end, len(tail.footer)
        self.keys = {each.key: each.value for each in parsed.keys if each.key in OUR_KEYS}
        self.group_rows = {number: group.rows for number, group in enumerate(parsed.groups) if group.rows}

    def chunk(self, group: int, index: int) -> ColumnChunk:
        columns = self._groups[group].columns
        if not -len(columns) <= index < len(columns):
            raise damaged("Parquet file", "a row group lacks a column")
        chunk = columns[index].metadata
        if chunk is None or columns[index].file:
            raise UnsupportedError(
                "a column is encrypted or lies in another file. Rewrite it as one plain file"
            )
        if chunk.offset + chunk.length > self._body_end:
            raise damaged("Parquet file", "a column lies outside the file")
        return chunk
