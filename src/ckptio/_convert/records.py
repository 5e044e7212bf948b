"""What a conversion leaves under `.ckptio/`: a claim, each shard's receipt, and a bulk job's outcome."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Struct

from ckptio._model.errors import NotFoundError, SourceChangedError, UnsupportedError
from ckptio._repo.filenames import STATE_FOLDER
from ckptio._storage.store import Expected, Info, Location

VERSION = 1
CLAIM_SUFFIX = ".run.json"
OUTCOME_SUFFIX = ".outcome.json"

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Record(Struct, kw_only=True):
    version: int = VERSION


class Copied(Struct):
    """Bytes that the store copied by itself, and that we therefore never saw."""

    at: _Count
    length: _Count
    source: str
    source_size: _Count
    source_version: str
    source_offset: _Count


class Receipt(_Record):
    fingerprint: str
    size: int
    stored_version: str
    xxh3: str
    """XXH3-128 of the file, leaving out the `copied` ranges."""
    copied: list[Copied] = []
    overflowed: list[str] = []
    source_crcs: dict[int, list[tuple[_Count, _Count, _Count]]] = {}
    """The runs that it read of bytes which it shares with other shards, by their place in `Spec.crcs`."""

    def __post_init__(self) -> None:
        edges = [*(edge for copy in self.copied for edge in (copy.at, copy.at + copy.length)), self.size]
        if edges != sorted(edges):
            raise ValueError("the copied ranges are out of order")

    @property
    def info(self) -> Info:
        return Info(self.size, self.stored_version)

    def has_version_of(self, file: Info) -> bool:
        """Whether the file is the one that was written, known without reading it."""
        return bool(file.version) and self.info == file


class Claim(_Record):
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


class Look(Struct, frozen=True, array_like=True):
    """A question to a store, with a hash of its answer."""

    root: Literal["source", "dest", "adapter", "files_from"]
    at: Literal["folder", "files", "file"]
    """A folder's whole listing, only the files in it, or one file's size and version."""
    path: str
    """From the root. It may start by going up."""
    answer: str


class Outcome(_Record):
    """What a bulk job came to. That stands for as long as the `request` and all the answers are the same."""

    request: str
    """A hash of the job, its options and ckptio's own code."""
    looks: list[Look]
    mode: str
    """Empty, unless the outcome would be another with or without update or overwrite."""
    files: list[str]
    size: int
    warnings: list[str]
    doubts: list[str]
    copied: list[str]
    left_out: dict[str, str]


R = TypeVar("R", bound=_Record)


def receipt_name(file: str) -> str:
    folder, slash, name = file.rpartition("/")
    return f"{folder}{slash}{STATE_FOLDER}/{name}.receipt.json"


def receipt_location(shard: Location) -> Location:
    return shard.parent / receipt_name(shard.name)


def claim_location(folder: Location, name: str) -> Location:
    return folder / STATE_FOLDER / f"{name}{CLAIM_SUFFIX}"


def outcome_location(dest: Location, *, is_file: bool) -> Location:
    """It must be found without a plan, and so cannot be named after the model's files."""
    folder, name = (dest.parent, dest.name) if is_file else (dest, "job")
    return folder / STATE_FOLDER / f"{name}{OUTCOME_SUFFIX}"


def load_pinned(location: Location, kind: type[R]) -> tuple[R | None, Info | None]:
    """The record with its file's version. It is None if absent or torn: its work is then done again."""
    for last in (False, False, True):
        file = location.current()
        try:
            location.store.limits.check("max_json_bytes", file.size, f"the size of {location.url}")
            text = file.read(0, file.size)
            break
        except NotFoundError:
            return None, None
        except SourceChangedError:  # another run has just replaced it
            if last:
                raise
    try:
        version = msgspec.json.decode(text, type=_Record).version
        if version > VERSION:
            raise UnsupportedError(
                f"{location.url} has version {version}, from a newer ckptio: upgrade this one"
            )
        return msgspec.json.decode(text, type=kind), file.pin
    except (ValueError, RecursionError):
        return None, file.pin


def load(location: Location, kind: type[R]) -> R | None:
    return load_pinned(location, kind)[0]


def save(location: Location, record: _Record, expected: Expected | None = None, *, fsync: bool) -> Info:
    return location.put(msgspec.json.encode(record), fsync=fsync, expected=expected)


def claim_locations(folder: Location) -> list[Location]:
    listing = (folder / STATE_FOLDER).list()
    names = sorted(name for name in listing.files if name.endswith(CLAIM_SUFFIX)) if listing else []
    return [folder / STATE_FOLDER / name for name in names]


def claims_in(folder: Location) -> list[Claim]:
    return list(filter(None, (load(location, Claim) for location in claim_locations(folder))))
