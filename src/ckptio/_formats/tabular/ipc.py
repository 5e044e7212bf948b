"""Arrow IPC files (Feather version 2) in the chunk schema."""

from collections.abc import Iterable
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.limits import Limits
from ckptio._core.prefetch import Prefetched
from ckptio._formats.base import Contents, Format
from ckptio._formats.tabular import footer
from ckptio._formats.tabular.chunking import ChunkRow, Framing
from ckptio._formats.tabular.ipc_footer import IpcFooter
from ckptio._formats.tabular.writer import TableWriter
from ckptio._stream.codecs.arrow_io import pyarrow_errors

_MAGIC = b"ARROW1"
_FRAMING = Framing(prefix=0, alignment=8)


class IpcWriter(TableWriter):
    extension = ".arrow"
    magic, framing = _MAGIC, _FRAMING

    def footer_size(self, keys: int, groups: Iterable[list[ChunkRow]]) -> int:
        # The schema, the metadata, and a block of three numbers for each batch.
        return 700 + keys + sum(24 for _ in groups)

    def start(self, file: Any, schema: Any, catalog: bytes) -> Any:
        import pyarrow as pa

        schema = schema.with_metadata({**schema.metadata, footer.CATALOG_KEY: catalog})
        # Given no options, pyarrow takes them from environment variables.
        return pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions())


class Ipc(Format):
    name = "arrow"
    extensions = (".arrow",)
    magic = _MAGIC
    precedence = 6
    usual_names = ("model.arrow",)
    data_extensions = extensions
    writer = IpcWriter()

    def read(self, source: Source, limits: Limits) -> Contents:
        file = Prefetched(source)
        tail = footer.read_tail(file, _MAGIC, limits)
        parsed = IpcFooter(tail)
        metadata = footer.read_metadata(parsed.keys, limits)
        ends = [block.end for block in parsed.batches]
        tensors = footer.read_sealed(source, tail, parsed.keys, ends, _FRAMING, limits)
        if tensors is None:
            from ckptio._formats.tabular.ipc_scan import scan

            with pyarrow_errors("Arrow file"):
                tensors = scan(file, parsed, limits)
        return Contents(tensors, metadata)


FORMAT = Ipc()
