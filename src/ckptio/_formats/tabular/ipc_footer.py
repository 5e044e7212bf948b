"""The keys in an Arrow IPC file's footer, and where its batches are. pyarrow does not tell the latter."""

from typing import NamedTuple

from ckptio._core.errors import UnsupportedError
from ckptio._formats.tabular.flatbuffer import Table, damaged
from ckptio._formats.tabular.footer import OUR_KEYS, Tail


class BatchBlock(NamedTuple):
    offset: int
    header_bytes: int
    body_bytes: int

    @property
    def end(self) -> int:
        return self.offset + self.header_bytes + self.body_bytes


class IpcFooter:
    def __init__(self, tail: Tail) -> None:
        footer = Table(tail.footer)
        self._schema = schema = footer.table(1)
        if schema.number(0, "h"):
            raise UnsupportedError("this Arrow file is big-endian. Rewrite it on a little-endian machine")
        values = {key: pair.text(1) for pair in schema.tables(2) for key in OUR_KEYS if pair.text(0) == key}
        self.keys = {key: bytes(value) for key, value in values.items()}
        self.dictionaries, self.batches = (
            [BatchBlock(*block) for block in footer.structs(index, "QI4xQ")] for index in (2, 3)
        )
        if any(block.end > tail.body_end for block in self.dictionaries + self.batches):
            raise damaged("a batch lies outside the file")

    def dictionary_id(self, column: int) -> int:
        return list(self._schema.tables(1))[column].table(4).number(0, "q")
