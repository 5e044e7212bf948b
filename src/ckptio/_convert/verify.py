"""Is this checkpoint whole?"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ckptio._checks import source as source_checks
from ckptio._checks.config import config_notes, unreadable_configs
from ckptio._checks.strays import strays
from ckptio._checks.tensors import empty_parameters, misnamed_variant
from ckptio._core.errors import AccessDeniedError, FormatError, NotFoundError
from ckptio._core.limits import Limits
from ckptio._core.log import log
from ckptio._core.nodes import sources
from ckptio._core.notes import doubts_of
from ckptio._core.workers import HEADER_THREADS, parallel_map
from ckptio._formats import registry
from ckptio._records import checksums
from ckptio._records.ledger import Ledger
from ckptio._records.records import Claim, Receipt
from ckptio._records.spec import CARRIED_CLAIM
from ckptio._repo import pickles
from ckptio._repo.inputs import Input
from ckptio._repo.model import Model
from ckptio._repo.opening import open_model
from ckptio._repo.prepare import located, prepare
from ckptio._storage.store import File, Location, is_relative
from ckptio._stream.crcs import functions_of
from ckptio._stream.pipeline import pieces_of


@dataclass
class Verification:
    """What `ckptio.verify` found. It is true if there are no problems and no errors.

    Args:
        url: What was checked.
        problems: What is damaged or missing.
        unchecked: What a deep check had nothing to compare with.
        doubts: Why the files, though undamaged, may not be a model that loads.
        repos: For a prefix, the result of each repo. The other lists then hold those of them all.
        errors: For a prefix, why some repos could not be checked.
        refused_imports: What its pickles import that `torch.load(weights_only=True)` refuses. It is no
            problem.

    >>> result = ckptio.verify("model", deep=True)
    >>> result.ok, result.problems, len(result.unchecked)
    (True, [], 1)
    """

    url: str
    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    repos: "list[Verification]" = field(default_factory=list, repr=False)
    errors: list[str] = field(default_factory=list)
    refused_imports: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems and not self.errors

    def __bool__(self) -> bool:
        return self.ok


def _claimed(ledger: Ledger, claim: Claim, result: Verification) -> dict[File, Receipt]:
    """The receipts that a claim has for its files."""
    receipts = claim.receipts
    # Until an update's switch, the earlier output stands.
    if not claim.finished and (not claim.is_update or ledger.switches()):
        result.problems.append(f"a conversion to {ledger.folder.url} did not finish: run it again")
    elif claim.is_update:
        receipts = claim.superseded | receipts
    names = (name for name in claim.files if name in receipts and is_relative(name))
    return {(ledger.folder / name).file(): receipts[name] for name in names}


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
        if {(source.folder / name).file() for name in claim.files if is_relative(name)}.intersection(weights):
            found |= _claimed(ledger, claim, result)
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
        crcs[name] = functions_of(listed[int(name)].algorithm).extend(data, crcs[name])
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
    result.problems += map(str, unreadable_configs(model)) if source.is_repo else ()
    result.doubts += doubts_of(source_checks.input_notes(model))
    result.doubts += doubts_of(config_notes(model) if source.is_repo else ())
    for weights in source.weights.values():
        contents, writer = weights.contents, registry.named(weights.format).writer
        result.problems += source_checks.misleads_loader(weights) if source.is_repo else ()
        result.problems += [
            f"{(weights.folder / name).url} is a stray: it is no part of the model, yet a loader that takes "
            "every such file would mix it in. Delete it, or move it away"
            for name in strays(weights)
        ]
        result.doubts += doubts_of(
            misnamed_variant(weights.name.variant if weights.name else "", contents.tensors.values())
        )
        # Tensors with no config are no model that anybody expects to run.
        is_model = "model_type" in (model.config.readable or ())
        if writer and is_model and not contents.notes and (problem := writer.unloadable(contents.metadata)):
            result.doubts.append(problem)


def _check_receipts(receipts: Mapping[File, Receipt], deep: bool, result: Verification) -> None:
    is_remote = any(file.location.store.remote for file in receipts)
    parallel_map(_look_up, receipts, HEADER_THREADS if is_remote else 1)
    for file, receipt in receipts.items():
        for text, is_certain in checksums.mismatches(file, receipt, deep=deep):
            (result.problems if is_certain else result.unchecked).append(text)


def verify_carried(folder: Location, deep: bool) -> Verification:
    """Check a folder that a bulk run carried over, such as a tokenizer's."""
    folder.store.use_cache(False)
    result, ledger = Verification(folder.url), Ledger(folder)
    # A torn claim is that of a run which did not finish.
    claim = ledger.claim(CARRIED_CLAIM)[0] or Claim({}, "")
    _check_receipts(_claimed(ledger, claim, result), deep, result)
    return result


def verify_one(location: Location, deep: bool) -> Verification:
    """Check one checkpoint. Damage is a problem in the result, and failing to reach the files is an error."""
    location.store.use_cache(False)  # A copy says nothing of the files themselves.
    result = Verification(location.url)
    try:
        model = open_model(location)
        assert model.source is not None
        try:
            located(model.stored, model.limits)
        finally:  # Locating has read the pickles of a distributed checkpoint's chunks.
            result.refused_imports = pickles.refused(model, whole=True)
        _check_model(model, model.source, result)
        receipts = _receipts(model.source, result)
        _check_receipts(receipts, deep, result)
        if deep:
            log.info("reading the data of %s", location.url)
            _check_data(model, model.source, set(receipts), result)
    except FormatError as error:
        result.problems.append(str(error))
    return result
