"""A plan as data: which files to write, and from which bytes."""

import json

from msgspec import Struct

from ckptio._core.blobs import Memory
from ckptio._core.caching import cached_attribute
from ckptio._core.nodes import CrcAlgorithm, Node, Stored, byte_range
from ckptio._core.notes import Note
from ckptio._core.sizes import MIB
from ckptio._formats.base import Entry, Metadata, Shard
from ckptio._formats.registry import writer_for
from ckptio._records.records import Origin
from ckptio._repo import filenames

_LARGE_FILE = 64 * MIB
CARRIED_CLAIM = "files"
"""The name of the claim of an output that has no weights."""


class Task(Struct, frozen=True):
    """One output file of tensors. `file` is relative to the destination's folder."""

    file: str
    format: str
    entries: tuple[Entry, ...]
    metadata: Metadata
    number: int
    count: int
    total_tensors: int

    @property
    def shard(self) -> Shard:
        return Shard(self.entries, self.metadata, self.number, self.count, self.total_tensors)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def nodes(self) -> list[Node]:
        """The tensors whose bytes the file holds."""
        nodes = [entry.node for entry in self.entries]
        return list(dict.fromkeys(nodes)) if writer_for(self.format).shares_ties else nodes

    @property
    def nbytes(self) -> int:
        return sum(node.nbytes for node in self.nodes)

    def __repr__(self) -> str:
        return f"<Task {self.file!r}: {len(self.entries):,} tensors, {self.nbytes:,} bytes>"


class Family(Struct, frozen=True):
    """The shards of one model, in a folder that is relative to the destination."""

    folder: str
    stem: str
    variant: str
    extension: str
    count: int
    indexed: bool
    beside_source: bool
    """Whether the folder also holds source files, so that its other weights are not in the way."""
    needs_index: bool = False
    """Whether even one file gets an index, to tell it from the other weights beside it."""

    def includes(self, name: str) -> bool:
        """Whether a file of this name is one of the family's, whatever its number of shards."""
        parsed = filenames.parse(name)
        return parsed is not None and parsed.family == (self.stem, self.variant, self.extension)

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    @property
    def files(self) -> list[str]:
        names = filenames.shard_names(self.stem, self.variant, self.extension, self.count)
        return list(map(self.path, names))

    @property
    def index(self) -> str | None:
        name = filenames.index_name(self.stem, self.variant, self.extension)
        return self.path(name) if self.indexed and (self.count > 1 or self.needs_index) else None


class Crc(Struct, frozen=True, gc=False, array_like=True):
    """A source's own checksum of some of its bytes."""

    label: str
    node: Stored
    crc32: int
    is_shared: bool
    """Whether other shards read parts of these bytes too."""
    algorithm: CrcAlgorithm = "crc32"


class Extra(Struct, frozen=True):
    """A file that is not tensors, as one run of bytes."""

    file: str
    content: Stored

    @property
    def nodes(self) -> list[Node]:
        return [self.content]

    @property
    def is_large(self) -> bool:
        """Whether the store may copy it, and it is not to be read a second time for a checksum."""
        return self.content.nbytes > _LARGE_FILE


def literal(file: str, data: bytes) -> Extra:
    return Extra(file, byte_range(Memory(data), 0, len(data)))


class Spec(Struct, frozen=True, omit_defaults=True, dict=True):
    """All the files of one output."""

    source: str | None
    dest: str
    folder: str
    """`dest`, or the folder that holds it if it is one file."""
    tasks: tuple[Task, ...]
    families: tuple[Family, ...]
    """Empty if `dest` is one file, or has no weights."""
    extras: tuple[Extra, ...]
    notes: tuple[Note, ...]
    crcs: dict[str, tuple[Crc, ...]] = {}
    """By shard, what its sources say of the bytes that it reads. No fingerprint covers these."""
    origins: dict[str, Origin] = {}
    spared: tuple[str, ...] = ()
    """The paths from `folder` that are inputs, with "" for the folder itself."""

    @property
    def format(self) -> str:
        return self.tasks[0].format if self.tasks else ""

    @property
    def is_file(self) -> bool:
        return bool(self.tasks) and not self.families

    @property
    def is_pipeline(self) -> bool:
        return any(family.folder for family in self.families)

    @property
    def has_index(self) -> bool:
        """Whether some file other than the weights is the sign that the model is whole."""
        return self.is_pipeline or any(each.indexed and each.count > 1 for each in self.families[:1])

    @property
    def is_beside_source(self) -> bool:
        return any(family.beside_source for family in self.families)

    @property
    def has_whole_folder(self) -> bool:
        """Whether the folder is to hold this model alone."""
        return not self.is_file and not self.is_beside_source

    @property
    def claim_name(self) -> str:
        if not self.tasks:
            return CARRIED_CLAIM
        if self.is_pipeline or not self.families:
            return filenames.PIPELINE_INDEX if self.families else self.tasks[0].file
        return f"{self.families[0].stem}{self.families[0].variant}{self.families[0].extension}"

    @property
    def folders(self) -> list[str]:
        """Those that hold its files. There are none if the destination is one file."""
        return [] if self.is_file else sorted({"", *(file.rpartition("/")[0] for file in self.files)})

    def _index_of(self, family: Family) -> Extra:
        shards = set(family.files)
        own = [task for task in self.tasks if task.file in shards]
        weight_map = {name: task.file.rpartition("/")[2] for task in own for name in task.names}
        index = {"metadata": {"total_size": sum(task.nbytes for task in own)}, "weight_map": weight_map}
        return literal(str(family.index), json.dumps(index, indent=2).encode() + b"\n")

    @cached_attribute
    def small_files(self) -> list[Extra]:
        """The `extras`, and the index of each set of shards."""
        return [*self.extras, *(self._index_of(family) for family in self.families if family.index)]

    @property
    def work(self) -> dict[str, Task | Extra]:
        """What makes each file."""
        return {task.file: task for task in self.tasks} | {each.file: each for each in self.small_files}

    @property
    def files(self) -> list[str]:
        indexes = [family.index for family in self.families if family.index]
        return [*(task.file for task in self.tasks), *indexes, *(extra.file for extra in self.extras)]

    @property
    def nodes(self) -> list[Node]:
        return [entry.node for task in self.tasks for entry in task.entries] + [
            e.content for e in self.extras
        ]
