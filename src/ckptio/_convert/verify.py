"""`ckptio.verify`: is this checkpoint whole?"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from zlib_ng.zlib_ng import crc32

from ckptio._checkpoint.checkpoint import state_of
from ckptio._checkpoint.prepare import located, prepare
from ckptio._checkpoint.state import State
from ckptio._convert import hashing, records
from ckptio._convert.hashing import byte_range
from ckptio._convert.records import Copied, Receipt
from ckptio._formats import registry
from ckptio._model.errors import AccessDeniedError, FormatError, NotFoundError, StorageError
from ckptio._model.limits import Limits
from ckptio._model.log import log
from ckptio._model.nodes import sources
from ckptio._model.sizes import MIB
from ckptio._repo import neighbours, soundness
from ckptio._repo.opening import open_at
from ckptio._repo.origin import Origin
from ckptio._storage.store import File, Info, is_relative
from ckptio._storage.urls import Options, Url, locate
from ckptio._storage.workers import HEADER_THREADS, parallel_map
from ckptio._stream.buffers import scratch
from ckptio._stream.pipeline import stream


@dataclass
class Verification:
    """What `ckptio.verify` found. It is true if there are no problems.

    Args:
        url: What was checked.
        problems: What is damaged or missing.
        unchecked: What a deep check had nothing to compare with.

    >>> result = ckptio.verify("model", deep=True)
    >>> result.ok, result.problems, len(result.unchecked)
    (True, [], 1)
    """

    url: str
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What a deep check had nothing to compare with."""
    doubts: list[str] = field(default_factory=list)
    """Why the files, though undamaged, may not be a model that loads."""

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def _receipts(origin: Origin, result: Verification) -> dict[File, Receipt]:
    """Those of the weights and, for a repo that we wrote, of its other files."""
    weights = [file for model in origin.models.values() for file in model.files]
    found: dict[File, Receipt] = {}

    def own(file: File) -> Receipt | None:
        with suppress(AccessDeniedError):  # a signed link reaches only its own file
            return records.load(records.receipt_location(file.location), Receipt)
        return None

    claims = []
    with suppress(AccessDeniedError):  # one may read files yet have no right to list them
        claims = records.claims_in(origin.folder) if origin.is_repo else []
    for claim in claims:
        files = {name: (origin.folder / name).file() for name in claim.files if is_relative(name)}
        if set(files.values()).intersection(weights):
            if not claim.finished:
                result.problems.append(f"a conversion to {origin.folder.url} did not finish: run it again")
            found |= {files[name]: receipt for name, receipt in claim.receipts.items() if name in files}
    rest = [file for file in weights if file not in found]
    return found | {file: receipt for file, receipt in zip(rest, parallel_map(own, rest)) if receipt}


def _check_copy(file: File, copy: Copied, result: Verification, memory: int) -> None:
    where = f"bytes {copy.at:,} to {copy.at + copy.length:,} of {file.url}"
    try:
        # A receipt is a stranger's text: it may not send us to another kind of store.
        if not (copy.source.startswith("s3://") and file.url.startswith("s3://")):
            raise StorageError("the file is no longer in the store that holds its source")
        pin = Info(copy.source_size, copy.source_version)
        source = file.store.new_file(copy.source.removeprefix("s3://"), pin)
        expected = hashing.digest([byte_range(source, copy.source_offset, copy.length)], memory)
    except StorageError as error:
        result.unchecked.append(f"{where} were copied by the store from {copy.source}: {error}")
        return
    if hashing.digest([byte_range(file, copy.at, copy.length)], memory) != expected:
        result.problems.append(f"{where} differ from {copy.source}, from which they were copied")


def _look_up(file: File) -> None:
    with suppress(NotFoundError):
        file.head()


def check_receipt(
    file: File, receipt: Receipt, deep: bool, result: Verification, memory: int = hashing.MEMORY
) -> None:
    try:
        size = file.size
    except NotFoundError:
        result.problems.append(f"{file.url} was written with the weights, and is missing")
        return
    if size != receipt.size:
        result.problems.append(f"{file.url} has {size:,} bytes, and its receipt says {receipt.size:,}")
    elif deep and not hashing.matches(file, receipt, memory):
        result.problems.append(
            f"{file.url} does not match the checksum in its receipt: delete it, and convert again"
        )
    elif deep:
        for copy in receipt.copied:
            _check_copy(file, copy, result, memory)


def _check_crcs(origin: Origin, limits: Limits, result: Verification) -> Iterator[object]:
    """Yields the files that the checksums cover."""
    checksums = [each for model in origin.models.values() for listed in model.checksums for each in listed()]
    nodes = prepare({str(number): each.node for number, each in enumerate(checksums)}, limits)
    crcs = dict.fromkeys(nodes, 0)
    with closing(stream(nodes, hashing.MEMORY, 8 * MIB, allocator=scratch)) as filled:
        for parts, buffer in filled:
            for part in parts:
                crcs[part.name] = crc32(buffer[part.at : part.end], crcs[part.name])
    for checksum, crc in zip(checksums, crcs.values()):
        if crc != checksum.crc32:
            urls = ", ".join(source.url for source in sources([checksum.node]))
            result.problems.append(f"{urls}: {checksum.label} fails its CRC check")
    yield from sources(list(nodes.values()))


def _check_data(state: State, origin: Origin, receipts: set[File], result: Verification) -> None:
    covered = {*receipts, *_check_crcs(origin, state.limits, result)}
    nodes = state.prepared()
    bare = [node for node in nodes.values() if not covered.issuperset(sources([node]))]
    for _ in hashing.data_of(bare):
        pass
    result.unchecked += [
        f"{file.url} reads whole, but has no checksum" for file in sources(bare) if file not in covered
    ]


def _check_model(state: State, origin: Origin, result: Verification) -> None:
    """What is sure to keep it from loading is a problem, and what may is a doubt."""
    result.problems += filter(None, [soundness.empty_parameters(state.nodes)])
    for component, kinds in neighbours.kinds_in(origin).items():
        model = origin.models[component]
        result.problems += filter(None, [neighbours.only_a_part(model, kinds)])
        result.problems += (
            soundness.misleads_loader(model, state.readable_config_of(model)) if origin.is_repo else ()
        )
        result.doubts += (*model.doubts, *soundness.rivals(model, kinds))
        result.doubts += () if origin.is_repo else soundness.named_alone(model, state.nodes.values())
        variant = model.name.variant if model.name else ""
        result.doubts += filter(None, [soundness.misnamed_variant(variant, model.tensors.values())])
        if (writer := registry.named(model.format).writer) and not model.doubts:
            result.doubts += writer.doubts(model.metadata)


def verify(
    url: Url, *, deep: bool = False, storage_options: Options | None = None, limits: Limits | None = None
) -> Verification:
    """Check a checkpoint's headers, lengths and index.

    Damage is a problem in the result. Failing to reach the files at all is an error.

    Args:
        url: A file, a folder, an index or a Hub repo.
        deep: Also read the data, and check every checksum there is.
        storage_options: The credentials and settings of the store.
        limits: Caps on what a file or a server may ask of ckptio.

    >>> ckptio.verify("model").ok
    True
    """
    location = locate(url, storage_options, limits)
    location.store.use_cache(False)  # A copy says nothing of the files themselves.
    result = Verification(location.url)
    try:
        with open_at(location) as checkpoint:
            state = state_of(checkpoint)
            assert state.origin is not None
            located(state.nodes, state.limits)
            _check_model(state, state.origin, result)
            receipts = _receipts(state.origin, result)
            parallel_map(_look_up, receipts, HEADER_THREADS if location.store.remote else 1)
            for file, receipt in receipts.items():
                check_receipt(file, receipt, deep, result)
            if deep:
                log.info("reading the data of %s", location.url)
                _check_data(state, state.origin, set(receipts), result)
    except FormatError as error:
        result.problems.append(str(error))
    return result
