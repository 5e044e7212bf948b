"""What a conversion leaves under `.ckptio/`: claims, receipts, an update's switch and a job's outcome."""

from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from ckptio._core.notes import Note
from ckptio._storage.store import FileVersion, Staged, is_relative

VERSION = 2
Count = Annotated[int, msgspec.Meta(ge=0)]


class Record(Struct, kw_only=True):
    version: int = VERSION


class Stamp(Struct, frozen=True):
    """What identifies the work that makes one file."""

    fingerprint: str
    """A hash of the layout, and of the sources' URLs and versions."""
    revisions: dict[str, int]
    """Those above 1, of the operations, the decoders and the writer that it uses."""
    sources: str
    """A hash of the sources' versions alone."""


class Copied(Struct):
    """Bytes that the store copied by itself, and that we therefore never saw."""

    at: Count
    length: Count
    source: str
    source_size: Count
    source_version: str
    source_offset: Count


class Receipt(Record):
    """What was written to one file, and by which work."""

    fingerprint: str
    size: int
    stored_version: str
    xxh3: str
    """XXH3-128 of the file, leaving out the `copied` ranges."""
    copied: list[Copied] = []
    overflowed: list[str] = []
    non_finite: list[str] = []
    zeroed: list[str] = []
    """These three name the tensors whose values were spoiled, so that a rerun has the same doubts."""
    source_crcs: dict[int, list[tuple[Count, Count, Count]]] = {}
    """The runs that it read of bytes which it shares with other shards, by their place in `Spec.crcs`."""
    revisions: dict[str, int] = {}
    sources: str = ""
    """Empty if that is not known."""
    was_there: bool = False
    """Whether somebody else had already put these bytes there, so that the file is not ours to delete."""

    def __post_init__(self) -> None:
        edges = [*(edge for copy in self.copied for edge in (copy.at, copy.at + copy.length)), self.size]
        if edges != sorted(edges):
            raise ValueError("the copied ranges are out of order")

    @property
    def info(self) -> FileVersion:
        return FileVersion(self.size, self.stored_version)

    def has_version_of(self, file: FileVersion) -> bool:
        """Whether the file is the one that was written, known without reading it."""
        return bool(file.version) and self.info == file

    def is_of(self, stamp: Stamp) -> bool:
        return (self.fingerprint, self.revisions) == (stamp.fingerprint, stamp.revisions)


class Origin(Struct, frozen=True):
    """The source's files that one model of an output is made from."""

    files: dict[str, FileVersion]
    beside: list[str]
    """The other weights in their folder."""


class Claim(Record):
    """Written before any output, so that a later run can tell our unfinished files from a stranger's."""

    files: dict[str, str]
    """The fingerprint of each file, by its path from the destination's folder."""
    format: str
    beside_source: bool = False
    finished: bool = False
    receipts: dict[str, Receipt] = {}
    """All of them, once it is finished."""
    superseded: dict[str, Receipt] = {}
    """The files of earlier runs that are still there, and that `receipts` does not cover."""
    run: str = ""
    """A random name of the one run that may write these files."""
    whole_folder: bool = False
    """Whether the folder is to hold this model alone."""
    source: str = ""
    """A hash of its URL, which tells an earlier output under another name from a neighbour."""
    pending: dict[str, Receipt] = {}
    """Until it is finished, what the small files will hold. They get no receipts of their own."""
    origins: dict[str, Origin] = {}
    """By the model's folder in the output."""
    is_update: bool = False
    """Whether an earlier output stands until this one is finished. `source` and `origins` are then its."""

    @property
    def stands(self) -> bool:
        """Whether a whole output was there when this claim was saved."""
        return self.finished or self.is_update


class Change(Struct):
    """One new file of an update."""

    receipt: Receipt
    staged: Staged | None = None
    content: bytes = b""
    """The whole of a config or an index, which is not staged: Azure drops a deleted blob's blocks."""
    is_shard: bool = False


class Switch(Record):
    """All that it takes to put an update's files in the place of the old ones, with no source."""

    claim: Claim
    """The finished one, but for the receipts of the `changes`."""
    changes: dict[str, Change]
    withdrawn: list[str]
    """The files without which nothing loads. They go first, in this order, and come back last."""
    deleted: list[str]
    before: dict[str, FileVersion]
    """Those of all these files that were there."""

    def __post_init__(self) -> None:
        if not all(map(is_relative, (*self.changes, *self.withdrawn, *self.deleted))):
            raise ValueError("it names a file outside its folder")


class Dependency(Struct, frozen=True, array_like=True):
    """A listing or a file's version that a plan depends on, with a hash of what it was."""

    root: Literal["source", "dest", "adapter", "files_from"]
    at: Literal["folder", "files", "file"]
    """A folder's whole listing, only the files in it, or one file's size and version."""
    path: str
    """From the root. It may start by going up."""
    answer: str


class Outcome(Record):
    """What a bulk job came to. That stands for as long as the request and the dependencies are the same."""

    request: str
    """A hash of the job, its options and ckptio's own code."""
    dependencies: list[Dependency]
    mode: str
    """Empty, unless the outcome would be another with or without update or overwrite."""
    files: list[str]
    size: int
    copied: list[str]
    notes: list[Note]
    quantized_share: float | None = None
