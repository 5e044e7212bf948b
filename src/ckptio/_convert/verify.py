"""`ckptio.verify`: is this checkpoint whole?"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from zlib_ng.zlib_ng import crc32

from ckptio._checks import source as source_checks
from ckptio._checks.tensors import empty_parameters, misnamed_variant
from ckptio._core.errors import AccessDeniedError, FormatError, NotFoundError
from ckptio._core.limits import Limits
from ckptio._core.log import log
from ckptio._core.nodes import sources
from ckptio._core.notes import doubts_of
from ckptio._formats import registry
from ckptio._records import checksums
from ckptio._records.ledger import Ledger
from ckptio._records.records import Receipt
from ckptio._repo.inputs import Input
from ckptio._repo.model import Model
from ckptio._repo.opening import open_model
from ckptio._repo.prepare import located, prepare
from ckptio._storage.store import File, is_relative
from ckptio._storage.urls import StorageOptions, Url, locate
from ckptio._storage.workers import HEADER_THREADS, parallel_map
from ckptio._stream.pipeline import pieces_of


@dataclass
class Verification:
    """What `ckptio.verify` found. It is true if there are no problems.

    Args:
        url: What was checked.
        problems: What is damaged or missing.
        unchecked: What a deep check had nothing to compare with.
        doubts: Why the files, though undamaged, may not be a model that loads.

    >>> result = ckptio.verify("model", deep=True)
    >>> result.ok, result.problems, len(result.unchecked)
    (True, [], 1)
    """

    url: str
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def _receipts(source: Input, result: Verification) -> dict[File, Receipt]:
    """The receipts of the weights and, for a repo that we wrote, of its other files."""
    weights = source.files
    found: dict[File, Receipt] = {}

    def own(file: File) -> Receipt | None:
        with suppress(AccessDeniedError):  # a signed link reaches only its own file
            return Ledger(file.location.parent).receipt(file.location.name)
        return None

    ledger, claims = Ledger(source.folder), []
    with suppress(AccessDeniedError):  # one may read files yet have no right to list them
        claims = ledger.claims() if source.is_repo else []
    for claim in claims:
        files = {name: (source.folder / name).file() for name in claim.files if is_relative(name)}
        if set(files.values()).intersection(weights):
            # Until an update's switch, the earlier output stands.
            if not claim.finished and (not claim.is_update or ledger.switches()):
                result.problems.append(f"a conversion to {source.folder.url} did not finish: run it again")
            elif claim.is_update:
                found |= {files[name]: each for name, each in claim.superseded.items() if name in files}
            found |= {files[name]: receipt for name, receipt in claim.receipts.items() if name in files}
    rest = [file for file in weights if file not in found]
    return found | {file: receipt for file, receipt in zip(rest, parallel_map(own, rest)) if receipt}


def _look_up(file: File) -> None:
    with suppress(NotFoundError):
        file.head()


def _check_crcs(source: Input, limits: Limits, result: Verification) -> Iterator[object]:
    """Check the CRCs that the files hold, and yield the files that those cover."""
    listed = [each for weights in source.weights.values() for each in weights.contents.checksums()]
    nodes = prepare({str(number): each.node for number, each in enumerate(listed)}, limits)
    crcs = dict.fromkeys(nodes, 0)
    for name, data in pieces_of(nodes, checksums.MEMORY):
        crcs[name] = crc32(data, crcs[name])
    for checksum, crc in zip(listed, crcs.values()):
        if crc != checksum.crc32:
            urls = ", ".join(file.url for file in sources([checksum.node]))
            result.problems.append(f"{urls}: {checksum.label} fails its CRC check")
    yield from sources(list(nodes.values()))


def _check_data(model: Model, source: Input, receipts: set[File], result: Verification) -> None:
    covered = {*receipts, *_check_crcs(source, model.limits, result)}
    nodes = model.prepared()
    bare = [node for node in nodes.values() if not covered.issuperset(sources([node]))]
    for _ in checksums.data_of(bare):
        pass
    result.unchecked += [
        f"{file.url} reads whole, but has no checksum" for file in sources(bare) if file not in covered
    ]


def _check_model(model: Model, source: Input, result: Verification) -> None:
    """What is sure to keep the model from loading is a problem, and what may is a doubt."""
    result.problems += [*map(str, empty_parameters(model)), *source_checks.split_inputs(model)]
    result.doubts += doubts_of(source_checks.input_notes(model))
    for weights in source.weights.values():
        contents, writer = weights.contents, registry.named(weights.format).writer
        result.problems += source_checks.misleads_loader(weights) if source.is_repo else ()
        result.doubts += doubts_of(
            misnamed_variant(weights.name.variant if weights.name else "", contents.tensors.values())
        )
        if writer and not contents.notes and (problem := writer.unloadable(contents.metadata)):
            result.doubts.append(problem)


def verify(
    url: Url,
    *,
    deep: bool = False,
    storage_options: StorageOptions | None = None,
    limits: Limits | None = None,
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
        model = open_model(location)
        assert model.source is not None
        located(model.stored, model.limits)
        _check_model(model, model.source, result)
        receipts = _receipts(model.source, result)
        parallel_map(_look_up, receipts, HEADER_THREADS if location.store.remote else 1)
        for file, receipt in receipts.items():
            for text, is_certain in checksums.mismatches(file, receipt, deep=deep):
                (result.problems if is_certain else result.unchecked).append(text)
        if deep:
            log.info("reading the data of %s", location.url)
            _check_data(model, model.source, set(receipts), result)
    except FormatError as error:
        result.problems.append(str(error))
    finally:
        location.store.close()
    return result
