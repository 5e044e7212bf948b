"""The files that the ranks of a training run saved, for the formats that join them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from ckptio._archives.zip_reader import Archive
from ckptio._core.blobs import Folder, Source
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote, quote_list
from ckptio._core.limits import Limits
from ckptio._core.nodes import Checksum, Node, Stored
from ckptio._formats.base import Contents
from ckptio._formats.diagnose import explain
from ckptio._formats.pickle.values import Pairs
from ckptio._formats.torch import archive, legacy
from ckptio._formats.torch.format import container
from ckptio._formats.torch.objects import mapping_entries
from ckptio._formats.torch.storages import Place, malformed
from ckptio._formats.torch.tensors import TensorBuilder
from ckptio._formats.torch.text import valid
from ckptio._formats.torch.walk import contents_of

T = TypeVar("T")

_LOADERS = {"archive": archive.load, "legacy": legacy.load}
# A file may claim any number of ranks, so they are looked for in batches, up to the first that is missing.
_RANKS_AT_ONCE = 64


def named_entries(mapping: Any) -> dict[str, Any]:
    """The items of a pickled dict whose keys are text; nothing for any other value."""
    return {valid(key): value for key, value in mapping_entries(mapping) if type(key) is str}


def of_different_runs(first: str, other: str, what: str) -> FormatError:
    return FormatError(
        f"{quote(first)} and {quote(other)} are not ranks of one save: they differ in {what}. Copy the "
        "files of one step of one run"
    )


def not_joined(parallelism: str, sign: str) -> UnsupportedError:
    return UnsupportedError(
        f"the run used {parallelism} parallelism ({sign}), whose ranks ckptio does not join. Gather the "
        "model with the trainer's own tools, or open each rank's file by its name"
    )


class RankFile:
    """One rank's `torch.save` file, from whose pickle a format picks the tensors that it wants."""

    def __init__(self, name: str, source: Source, limits: Limits) -> None:
        load = _LOADERS.get(container(source.head()) or "")
        if load is None:
            raise explain(source, "torch")
        self.name, self.source, self.limits = name, source, limits
        self._saved = saved = load(source, limits)
        self.root = saved.root
        self.builder = TensorBuilder(saved.machine, self._find, big_endian=saved.big_endian)
        self.used: set[str] = set()
        """The zip members that hold the tensors that were asked for."""
        self._crcs = {saved.places[key]: member.crc32 for key, member in saved.members.items()}

    def _find(self, key: str) -> Place | None:
        if member := self._saved.members.get(key):
            self.used.add(member.name)
        return self._saved.places.get(key)

    def tensor(self, name: str, value: Any) -> Node:
        node = self.builder.node(name, self.builder.unwrap(value)[0])
        if node.dtype.block > 1:
            raise UnsupportedError(f"tensor {quote(name)} is {node.dtype}, whose ranks ckptio does not join")
        return node

    def listed(self, entries: dict[str, Any]) -> Contents:
        """List these values as the torch format would."""
        pairs = Pairs(each for entry in entries.items() for each in entry)
        return contents_of(self._saved._replace(root=pairs, constants=None, checksums=tuple), self._find)

    def crc(self, node: Node) -> int:
        """The CRC of a tensor that fills its storage, or 0. It tells copies apart with no data read."""
        if type(node) is not Stored or node.strides is not None:
            return 0
        return self._crcs.get((node.blob, node.offset, node.nbytes), 0)

    def entries(self, mapping: Any, what: str) -> dict[str, Any]:
        """The items of a dict that has one for each tensor."""
        found = named_entries(mapping)
        if len(found) != len(mapping_entries(mapping)):
            raise malformed(what)
        self.limits.check("max_file_tensors", len(found), "the number of tensors in the file")
        return found


class Ranks:
    """Reads a folder's rank files, and keeps only what each `parse` returns, as there may be thousands."""

    def __init__(self, folder: Folder, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._used: dict[Source, set[str]] = {}

    def _read(self, parse: Callable[[RankFile], T], name: str) -> T | None:
        if (source := self._folder.find(name)) is None:
            return None
        with error_prefix(source.url):
            file = RankFile(name, source, self._limits)
            self._used[source] = file.used
            return parse(file)

    def read(self, name: Callable[[int], str], ranks: range, parse: Callable[[RankFile], T]) -> Iterator[T]:
        """Parse the file of each of these ranks, in parallel and in order. A missing one is an error."""
        for start in range(ranks.start, ranks.stop, _RANKS_AT_ONCE):
            batch = range(start, min(start + _RANKS_AT_ONCE, ranks.stop))
            parsed = self._folder.map(partial(self._read, parse), map(name, batch))
            if missing := [rank for rank, each in zip(batch, parsed) if each is None]:
                raise FormatError(
                    f"rank {missing[0]} is missing: the folder has no {quote_list([*map(name, missing)])}. "
                    "Copy the files of every rank, from every node"
                )
            yield from (each for each in parsed if each is not None)

    def refuse_others(self, names: Iterable[str]) -> None:
        """Raise if any of `names`, the rank files that the folder lists, was not read."""
        read = {source.url for source in self._used}
        if others := [n for n in names if (source := self._folder.find(n)) and source.url not in read]:
            raise FormatError(
                f"the folder mixes the ranks of different runs: {quote_list(others)} cannot belong with the "
                "others. Move away what an earlier run left"
            )

    def checksums(self) -> list[Checksum]:
        """The CRCs of the members that hold weights, so that verifying too skips the optimizer's state."""
        found: list[Checksum] = []
        for source, used in self._used.items():
            if used:
                file = Archive(source, self._limits)
                file.members = {name: member for name, member in file.members.items() if name in used}
                found += file.checksums()
        return found
