"""What a format must provide. Readers see a `Source`; writers see nodes and return bytes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

from msgspec import Struct

from ckptio._core.blobs import Folder, Source
from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, NotFoundError, PlanError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Checksum, Deferred, Node
from ckptio._core.notes import Note

UNREAD = "<a value that listing does not read>"
"""In `Metadata.values`, in place of a value that is kept among the data."""


class Metadata(Struct, frozen=True, omit_defaults=True):
    """A checkpoint's non-tensor `values`, as strict JSON: no NaN, and text for keys.

    >>> from ckptio import plugin
    >>> plugin.Metadata({"epoch": 7}, format="mine", types={"epoch": "uint32"}).values
    {'epoch': 7}
    """

    values: dict[str, Any] = {}
    format: str | None = None
    """The format that they were read from."""
    types: dict[str, str] = {}
    """For formats whose values are typed, each key's type in that format's own words."""


@dataclass
class Contents:
    """What a header says: the node of each of its `tensors`, its `metadata`, and why any are `skipped`.

    >>> from ckptio import plugin
    >>> plugin.Contents({}, skipped={"w": "it is encrypted"}).skipped
    {'w': 'it is encrypted'}
    """

    tensors: dict[str, Node]
    metadata: Metadata = field(default_factory=Metadata)
    skipped: dict[str, str] = field(default_factory=dict)
    checksums: Callable[[], Sequence[Checksum]] = tuple
    """Called only by a deep verify."""
    containers: frozenset[str] = frozenset()
    """Top-level keys that hold nested tensors, as opposed to being the first word of flat names."""
    data_files: Sequence[Source] = ()
    """Other files that the header names as holding its tensors."""
    notes: Sequence[Note] = ()
    """What the header says against taking these tensors for a whole model."""


class Entry(Struct, frozen=True, gc=False, array_like=True):
    """A tensor to write: its `name`, and the `node` that has its dtype and shape.

    >>> from ckptio import plugin
    >>> plugin.Entry("w", plugin.Stored(plugin.as_dtype("int8"), (4,), plugin.Memory(b"abcd"), 0)).node.nbytes
    4
    """

    name: str
    node: Node


@dataclass(frozen=True)
class Shard:
    """One output file's `entries` and `metadata`. It is `number` of `count`, which hold `total_tensors`.

    >>> from ckptio import plugin
    >>> plugin.Shard([], plugin.Metadata(), number=2, count=3).number
    2
    """

    entries: Sequence[Entry]
    metadata: Metadata
    number: int = 1
    count: int = 1
    total_tensors: int = 0


class Piece(NamedTuple):
    """Elements [offset, offset + count) of an entry, as little-endian bytes that stay valid."""

    entry: Entry
    offset: int
    count: int  # type: ignore[assignment]
    data: memoryview


Segment = bytes | Entry


class HeaderTooLarge(PlanError):
    """The format itself allows no header this large, whatever the limits."""


class Writer(ABC):
    """Subclass `LayoutWriter` or `StreamWriter`. The same shard must always give the same bytes."""

    extension: str
    stem = "model"
    sharded = True
    indexed = True
    """Whether a set of shards gets a `<stem><extension>.index.json`."""
    shares_ties = False
    """Whether equal nodes in a shard are stored once."""
    may_regroup = False
    """Whether a shard's small tensors may move to its front, so that a store can copy the large ones."""
    working_bytes = 0
    """The memory that the writer itself needs, which is taken from the budget."""
    revision = 1
    """Raise it with a correction that changes the bytes, so that earlier outputs are checked."""

    @abstractmethod
    def check(self, entry: Entry) -> None:
        """Raise `PlanError`, with the remedy, if the format cannot hold this dtype, rank or name."""

    @abstractmethod
    def carry(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        """The metadata that each `Shard` will get, and the keys that the format cannot hold."""

    def check_new_name(self, name: str) -> None:  # noqa: B027
        """Raise `PlanError` for a name that only some loaders refuse. A source in this format is exempt."""

    def needs_float32(self, name: str, shape: Shape) -> bool:
        """Whether this format's loaders take the tensor only in float32, so that a cast must spare it."""
        return False

    def describe(self, metadata: Metadata, nodes: Sequence[Node]) -> Metadata:
        """The carried metadata, with what it says of the data brought up to date after a change."""
        return metadata

    def unloadable(self, metadata: Metadata) -> str | None:
        """Why the format's own loader will not run a file that has this metadata, if so."""
        return None

    def check_header(self, shard: Shard, limits: Limits) -> None:  # noqa: B027
        """Raise `LimitError` if the reader would refuse this shard's header. The planner then cuts it."""


class LayoutWriter(Writer):
    """For a file whose every byte has its place before any data moves.

    >>> from ckptio import plugin
    >>> class Bare(plugin.LayoutWriter):
    ...     extension = ".bare"
    ...     def check(self, entry): pass
    ...     def carry(self, metadata): return plugin.Metadata(), list(metadata.values)
    ...     def layout(self, shard): return [b"BARE", *shard.entries]
    >>> Bare().layout(plugin.Shard([], plugin.Metadata()))
    [b'BARE']
    """

    @abstractmethod
    def layout(self, shard: Shard) -> list[Segment]:
        """The file, in order: literal bytes, and entries that stand for their row-major data."""


class StreamWriter(Writer):
    """For a file whose bytes or size depend on the data."""

    def stored(self, shard: Shard) -> Sequence[Entry]:
        """The entries whose data `encode` needs, in the shard's order."""
        return shard.entries

    @abstractmethod
    def encode(self, shard: Shard, pieces: Iterator[Piece]) -> Iterator[bytes | memoryview]:
        """The file's bytes, in bounded memory. What is yielded must not change afterwards.

        Each entry arrives as one or more pieces (an empty tensor as one). Where they are cut
        depends on the memory budget, so it must not show in the output.
        """


class Format(ABC):
    """A checkpoint format. Whatever the input, its methods return or raise a `ckptio.Error`.

    >>> from ckptio import plugin
    >>> class Bare(plugin.Format):
    ...     name, extensions, magic = "bare", (".bare",), b"BARE"
    ...     def read(self, source, limits):
    ...         node = plugin.Stored(plugin.as_dtype("uint8"), (source.size - 4,), source, 4)
    ...         return plugin.Contents({"data": node})
    >>> Bare().name
    'bare'
    """

    name: str
    extensions: tuple[str, ...] = ()
    """Endings, in lower case, that mark a file in a folder as weights. Content decides the format."""
    magic: bytes | tuple[bytes, ...] = ()
    """What its files start with. A format that is harder to tell overrides `sniff`."""
    writer: Writer | None = None

    precedence: int | None = None
    """Among copies of one model the lowest wins, and then the earliest of `extensions`. None comes last."""
    usual_names: tuple[str, ...] = ()
    """What loaders call a model's file. These are tried where a folder cannot be listed."""
    data_extensions: tuple[str, ...] = ()
    """Those of `extensions` that are as often data as weights, so that such a file may be passed over."""
    checkpoint_pattern: str | None = None
    """Matches the names with such an extension that bulk runs do convert. Group 1 names the output."""
    splits_without_index = False
    """Whether `read_folder` knows a set of shards by their names alone."""
    folder_pattern: str | None = None
    """Matches the names of the files that mark their folder as one checkpoint, for `read_folder`."""
    subfolders: tuple[str, ...] = ()
    """The folders whose files `read_folder` needs among `Folder.names`."""
    is_export = False
    """Whether its files are programs made from a model. One opens only when named, or alone in a folder."""
    is_pickled = False
    """Whether its weight files hold pickles, which run code in most loaders. A scan lists them."""
    has_own_config = False
    """Whether a file describes its own model, so that a config beside it says nothing of its tensors."""
    keeps_module_names = True
    """Whether its tensors have the names and the shapes that they had in the model."""

    def sniff(self, source: Source) -> bool:
        """Whether the file starts like this format, judged from `source.head()`."""
        return source.head().startswith(self.magic)

    @abstractmethod
    def read(self, source: Source, limits: Limits) -> Contents:
        """List the file from its headers, having checked that every tensor lies inside it."""

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        """List a checkpoint that spans this folder with no index, if it holds one."""
        return None

    def indexed_names(self, listed: set[str], contents: Contents) -> set[str]:
        """The names in a shard's `contents` that an index means by the keys that it has `listed` for it."""
        return listed

    def locate(self, nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
        """Resolve `Deferred` nodes of one source, each to a node of the same dtype and shape."""
        raise NotImplementedError


class RankFormat(Format):
    """A trainer's file for each rank. Each is a PyTorch file too, so only their folder has this format.

    `read_folder` is offered a folder only if no other model opens there, or if the format was asked for.
    """

    is_pickled = True
    rank_pattern: str
    """Matches the names of the files that hold one rank's share of a model or of its optimizer."""
    whole_name: str | None = None
    """The one of those files that holds a whole model if it is alone, and then opens as a plain file."""
    signs: tuple[str, ...]
    """A folder that cannot be listed is tried only if it has one of these files."""
    pointer: str | None = None
    """The file, in a run's folder, that names the folder of the last step."""
    companions: str | None = None
    """The folder, beside the ranks, that has the config and the tokenizer."""
    adapter: str | None = None
    """The folder, beside the ranks, in which a LoRA that they hold is saved again for PEFT."""
    settings: str | None = None
    """The JSON file, beside the ranks, that describes the whole model. A conversion carries it over."""

    def is_share(self, tensors: dict[str, Node], settings: dict[str, Any]) -> bool:
        """Whether the `settings` show that these, the tensors of one rank's file, are not a whole model."""
        return False

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        """List the ranks with the `read` of this format's module `reader`, which is slow to import."""
        if folder.names is not None and not any(re.fullmatch(self.rank_pattern, n) for n in folder.names):
            return None
        contents: Contents | None = import_module(f"{self.__module__}.reader").read(folder, limits)
        return contents

    def sniff(self, source: Source) -> bool:
        raise FormatError(f"a {self.name} checkpoint is a folder: name that, or leave out the format")

    def read(self, source: Source, limits: Limits) -> Contents:
        raise NotImplementedError


def check_name_and_rank(name: str, shape: Shape, limits: Limits) -> None:
    """Raise `LimitError` if a tensor's name is too long, or if it has too many axes."""
    if len(shape) > limits.max_rank or len(name) * 4 > limits.max_name_bytes:
        limits.check("max_name_bytes", len(name.encode(errors="replace")), "the length of a tensor's name")
        limits.check("max_rank", len(shape), f"the rank of {quote(name)}")


def checked_size(name: str, dtype: DType, shape: Shape, limits: Limits) -> int:
    """The byte size of a tensor of `dtype` and `shape`, once those and its `name` have passed the `limits`.

    >>> from ckptio import plugin
    >>> plugin.checked_size("w", plugin.as_dtype("Q8_0"), (2, 32), ckptio.Limits())
    68
    """
    check_name_and_rank(name, shape, limits)
    if shape and min(shape) < 0:
        raise FormatError(f"tensor {quote(name)} has a negative extent")
    count = prod(shape)
    # numpy and Arrow cannot describe more, even where another axis is empty.
    if (count or prod(filter(None, shape))) * dtype.unit_bytes >> 63:
        raise FormatError(f"tensor {quote(name)} has an impossibly large shape")
    if count % dtype.block:
        raise FormatError(f"tensor {quote(name)} of shape {shape} does not fill whole blocks of {dtype}")
    return count // dtype.block * dtype.unit_bytes


def header_of(writer: LayoutWriter, shard: Shard) -> bytes:
    """The literal bytes that a shard's file starts with."""
    header = writer.layout(shard)[0]
    assert isinstance(header, bytes)
    return header


def cut_short(expected: int, actual: int) -> FormatError:
    return FormatError(
        f"the file is cut short: its header describes {expected:,} bytes but it has {actual:,}. "
        "Download or copy it again"
    )


def check_data_file(source: Source, end: int, header: str) -> None:
    """Raise unless this file, which the `header` of another names, exists and has `end` bytes."""
    try:
        size = source.size
    except NotFoundError:
        raise FormatError(
            f"the {header} names this file, which is missing. Download or copy it too"
        ) from None
    if end > size:
        raise cut_short(end, size)


def unwritable_dtype(entry: Entry, format: str) -> PlanError:
    dtype = entry.node.dtype
    remedies = {"quantized": "convert it with --dequantize, or ", "float": "convert it with --cast, or "}
    return PlanError(
        f"{format} cannot hold tensor {quote(entry.name)}, which is {dtype}: "
        f"{remedies.get(dtype.kind, '')}leave it out with --exclude"
    )


def worth_reporting(metadata: Metadata) -> list[str]:
    """The keys whose loss a user should hear of: all but the mark that nearly every safetensors file has."""
    return [key for key, value in metadata.values.items() if (key, value) != ("format", "pt")]


def storable_metadata(writer: Writer, metadata: Metadata) -> tuple[Metadata, list[str]]:
    """`writer.carry`, with the values that were never read counted as lost."""
    read = {key: value for key, value in metadata.values.items() if value != UNREAD}
    kept, lost = writer.carry(Metadata(read, metadata.format, metadata.types))
    return kept, [*lost, *(key for key in metadata.values if key not in read)]
