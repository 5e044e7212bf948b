"""Parquet files in the chunk schema."""

from collections.abc import Iterable
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.errors import UnsupportedError
from ckptio._core.limits import Limits
from ckptio._core.prefetch import Prefetched
from ckptio._core.sizes import GIB
from ckptio._formats.base import Contents, Format
from ckptio._formats.tabular import footer
from ckptio._formats.tabular.chunking import GROUP_BYTES, ChunkRow, Framing
from ckptio._formats.tabular.writer import TableWriter
from ckptio._stream.codecs.arrow_io import pyarrow_errors

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
# A plain page: each value follows its length.
_FRAMING = Framing(prefix=4, alignment=1)
_LONGEST_STATISTIC = 4096


class ParquetWriter(TableWriter):
    extension = ".parquet"
    magic, framing = _MAGIC, _FRAMING
    # pyarrow also holds a group as encoded values, and as a page.
    working_bytes = TableWriter.working_bytes + 2 * GROUP_BYTES

    def footer_size(self, keys: int, groups: Iterable[list[ChunkRow]]) -> int:
        # The metadata is there twice, once in base64. A group's statistics repeat its first and last names.
        longest = (max(len(row.name.encode()) for row in rows) for rows in groups)
        return 1200 + keys * 7 // 3 + sum(500 + 2 * min(name, _LONGEST_STATISTIC) for name in longest)

    def start(self, file: Any, schema: Any, catalog: bytes) -> Any:
        import pyarrow as pa
        import pyarrow.parquet as pq

        # Weights barely compress, and one plain page to a group lets a reader fetch any range of them.
        writer = pq.ParquetWriter(
            file,
            schema,
            memory_pool=pa.system_memory_pool(),  # Arrow's own pool holds on to what is freed.
            compression="none",
            use_dictionary=False,
            data_page_size=GIB,
            data_page_version="1.0",
            write_statistics=["name"],
        )
        # Not in the schema, which the footer holds twice.
        writer.add_key_value_metadata({footer.CATALOG_KEY: catalog})
        return writer


class Parquet(Format):
    name = "parquet"
    extensions = (".parquet",)
    magic = (_MAGIC, _ENCRYPTED)
    precedence = 5
    usual_names = ("model.parquet",)
    data_extensions = extensions
    writer = ParquetWriter()

    def read(self, source: Source, limits: Limits) -> Contents:
        from ckptio._formats.tabular.parquet_footer import ParquetFooter

        if source.head().startswith(_ENCRYPTED):
            raise UnsupportedError("this Parquet file is encrypted. Decrypt it first")
        file = Prefetched(source)
        tail = footer.read_tail(file, _MAGIC, limits)
        parsed = ParquetFooter(tail, limits)
        metadata = footer.read_metadata(parsed.keys, limits)
        # In our own files, `data` is the last column.
        chunks = [parsed.chunk(group, -1) for group in parsed.group_rows]
        ends = [chunk.offset + chunk.length for chunk in chunks]
        tensors = footer.read_sealed(source, tail, parsed.keys, ends, _FRAMING, limits)
        if tensors is None:
            from ckptio._formats.tabular.parquet_scan import scan

            with pyarrow_errors("Parquet file"):
                tensors = scan(file, parsed, limits)
        return Contents(tensors, metadata)


FORMAT = Parquet()
