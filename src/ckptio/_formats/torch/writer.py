"""PyTorch's zip container, written with no PyTorch."""

from collections.abc import Iterator, Sequence

from ckptio._formats.base import (
    Entry,
    Metadata,
    Piece,
    Shard,
    StreamWriter,
    unwritable_dtype,
    worth_reporting,
)
from ckptio._formats.torch.dtypes import NAMES
from ckptio._formats.torch.state_dict import pickle_state_dict
from ckptio._formats.zip_writer import Data, data_of_next, encode_zip
from ckptio._model.nodes import Node


class TorchWriter(StreamWriter):
    extension = ".bin"
    stem = "pytorch_model"
    shares_ties = True

    def check(self, entry: Entry) -> None:
        dtype, shape = entry.node.dtype, entry.node.shape
        if dtype not in NAMES or (dtype.block > 1 and shape[-1] % dtype.block):
            raise unwritable_dtype(entry, "PyTorch")

    def carry(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        # Any other key would make `load_state_dict` fail.
        return Metadata(), worth_reporting(metadata)

    def stored(self, shard: Shard) -> Sequence[Entry]:
        first: dict[Node, Entry] = {}
        for entry in shard.entries:
            first.setdefault(entry.node, entry)
        return list(first.values())

    def encode(self, shard: Shard, pieces: Iterator[Piece]) -> Iterator[Data]:
        keys = {entry.node: key for key, entry in enumerate(self.stored(shard))}

        def members() -> Iterator[tuple[str, int, Iterator[Data]]]:
            yield _record("data.pkl", pickle_state_dict(shard.entries, keys))
            yield _record("byteorder", b"little")
            for node, key in keys.items():
                yield f"archive/data/{key}", node.nbytes, data_of_next(pieces)
            yield _record("version", b"3\n")

        return encode_zip(members())


def _record(name: str, content: bytes) -> tuple[str, int, Iterator[Data]]:
    return f"archive/{name}", len(content), iter([content])
