"""A plan as data: which files to write, and from which bytes."""

from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from ckptio._formats import registry
from ckptio._formats.base import Entry, Metadata, Shard, Writer
from ckptio._model.errors import ArgumentError
from ckptio._model.limits import Limits
from ckptio._model.nodes import Node, Stored
from ckptio._repo import filenames


def writer_for(format: str) -> Writer:
    problem = f"{format!r} is not a format"
    with suppress(ArgumentError):
        if writer := registry.named(format).writer:
            return writer
        problem = f"ckptio reads {format} but does not write it"
    choices = ", ".join(each.name for each in registry.every() if each.writer)
    raise ArgumentError(f"{problem}: choose from {choices}")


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

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name

    @property
    def files(self) -> list[str]:
        return list(
            map(self.path, filenames.shard_names(self.stem, self.variant, self.extension, self.count))
        )

    @property
    def index(self) -> str | None:
        name = filenames.index_name(self.stem, self.variant, self.extension)
        return self.path(name) if self.indexed and self.count > 1 else None


class Crc(Struct, frozen=True, gc=False, array_like=True):
    """A source's own checksum of some of its bytes."""

    label: str
    node: Stored
    crc32: int
    is_shared: bool
    """Whether other shards read parts of these bytes too."""


class Extra(Struct, frozen=True):
    """A file that is not tensors, as one run of bytes."""

    file: str
    content: Stored


class Settings(Struct, frozen=True, omit_defaults=True):
    """How to do the work. None of it changes the output's bytes."""

    memory: int
    server_copy: bool
    fsync: bool
    limits: Limits
    strict: bool = False


class Spec(Struct, frozen=True, omit_defaults=True):
    source: str | None
    dest: str
    folder: str
    """`dest`, or the folder that holds it if it is one file."""
    settings: Settings
    tasks: tuple[Task, ...]
    families: tuple[Family, ...]
    """Empty if `dest` is one file."""
    extras: tuple[Extra, ...]
    left_out: dict[str, str]
    warnings: tuple[str, ...]
    doubts: tuple[str, ...] = ()
    """Those of the `warnings` that put the result in question."""
    crcs: dict[str, tuple[Crc, ...]] = {}
    """By shard, what its sources say of the bytes that it reads. No fingerprint covers these."""

    @property
    def is_pipeline(self) -> bool:
        return any(family.folder for family in self.families)

    @property
    def files(self) -> list[str]:
        indexes = [family.index for family in self.families if family.index]
        return [*(task.file for task in self.tasks), *indexes, *(extra.file for extra in self.extras)]

    @property
    def nodes(self) -> list[Node]:
        return [entry.node for task in self.tasks for entry in task.entries] + [
            e.content for e in self.extras
        ]


class PortableTask(Struct, frozen=True):
    """All that a worker needs to write one shard, apart from credentials."""

    folder: str
    settings: Settings
    task: Task
    crcs: tuple[Crc, ...] = ()


class Estimate(NamedTuple):
    read_bytes: int
    """Fetched by this client, re-reading included."""
    write_bytes: int
    """The size of the output. Where a format's size depends on the data, that of the tensors."""
    copy_bytes: int
    """The part of the output that the store copies by itself."""
    reads: int
