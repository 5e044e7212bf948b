"""PyTorch's zip container, written with no PyTorch."""

from collections.abc import Iterator, Sequence

from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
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
from ckptio._formats.zip_writer import Data, check_directory, data_of_next, encode_zip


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

    def _members(self, shard: Shard) -> list[tuple[str, bytes | Node]]:
        keys = {entry.node: key for key, entry in enumerate(self.stored(shard))}
        return [
            ("archive/data.pkl", pickle_state_dict(shard.entries, keys)),
            ("archive/byteorder", b"little"),
            *((f"archive/data/{key}", node) for node, key in keys.items()),
            ("archive/version", b"3\n"),
        ]

    def check_header(self, shard: Shard, limits: Limits) -> None:
        from ckptio._formats.pickle.machine import Machine

        members = self._members(shard)
        check_directory([(name, _size(content)) for name, content in members], limits)
        _, pickle = members[0]
        assert isinstance(pickle, bytes)
        limits.check("max_pickle_bytes", len(pickle), "the size of the pickle")
        Machine(limits).load(pickle)

    def encode(self, shard: Shard, pieces: Iterator[Piece]) -> Iterator[Data]:
        return encode_zip(
            (name, _size(content), [content] if isinstance(content, bytes) else data_of_next(pieces))
            for name, content in self._members(shard)
        )


def _size(content: bytes | Node) -> int:
    return len(content) if isinstance(content, bytes) else content.nbytes
