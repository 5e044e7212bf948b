"""PyTorch's zip container, written with no PyTorch."""

from collections.abc import Iterator, Sequence

from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._formats.base import Entry, Shard, unwritable_dtype
from ckptio._formats.torch.dtypes import NAMES
from ckptio._formats.torch.state_dict import pickle_state_dict
from ckptio._formats.zip_writer import NewMember, ZipWriter, check_directory


class TorchWriter(ZipWriter):
    """Writes a flat state dict. Any other key, such as one of metadata, would make `load_state_dict` fail."""

    extension = ".bin"
    stem = "pytorch_model"
    shares_ties = True

    def check(self, entry: Entry) -> None:
        dtype, shape = entry.node.dtype, entry.node.shape
        if dtype not in NAMES or (dtype.block > 1 and shape[-1] % dtype.block):
            raise unwritable_dtype(entry, "PyTorch")

    def stored(self, shard: Shard) -> Sequence[Entry]:
        first: dict[Node, Entry] = {}
        for entry in shard.entries:
            first.setdefault(entry.node, entry)
        return list(first.values())

    def members(self, shard: Shard) -> Iterator[NewMember]:
        keys = {entry.node: key for key, entry in enumerate(self.stored(shard))}
        yield "archive/data.pkl", pickle_state_dict(shard.entries, keys), None
        yield "archive/byteorder", b"little", None
        yield from ((f"archive/data/{key}", b"", node) for node, key in keys.items())
        yield "archive/version", b"3\n", None

    def check_header(self, shard: Shard, limits: Limits) -> None:
        from ckptio._formats.pickle.machine import Machine

        members = list(self.members(shard))
        check_directory(members, limits)
        _, pickle, _ = members[0]
        limits.check("max_pickle_bytes", len(pickle), "the size of the pickle")
        Machine(limits).load(pickle)
