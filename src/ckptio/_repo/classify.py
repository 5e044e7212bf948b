"""What kind of folder this is, from the names in it. Every command asks here."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ckptio._core.caching import cached_attribute
from ckptio._core.errors import FormatError, quote_list
from ckptio._formats import registry
from ckptio._formats.base import RankFormat
from ckptio._formats.diagnose import folder_hint
from ckptio._formats.foreign import ForeignName
from ckptio._formats.pickle.files import may_be_pickle
from ckptio._repo import filenames
from ckptio._repo.filenames import CONFIG, MODULES, PIPELINE_INDEX, WeightName
from ckptio._repo.steps import Step, steps_among, steps_of_a_run
from ckptio._storage.store import Listing, Location

Below = Callable[[str], Listing]
"""Lists a subfolder, by its name."""
_DASHED_NUMBER = re.compile(r"-\d+(\.\D*)?$")


class NoWeights(FormatError):
    pass


class EmptyArchive(NoWeights):
    """It is whole, and has no tensors, as one with a model of XGBoost has none."""

    top: Location


class Kind(Enum):
    MODEL = auto()
    """One model or adapter: a file, a set of shards, or the ranks of one step."""
    PIPELINE = auto()
    """An index names the folders that hold its weights."""
    RUN = auto()
    """A file names the folder of the last step."""
    LOOSE = auto()
    """Checkpoints that each stand alone, such as a run's steps."""
    AMBIGUOUS = auto()
    """A config, and several checkpoints of which any may be its model."""
    INCOMPLETE = auto()
    """Shards without their index."""
    UNSUPPORTED = auto()
    """A config, and only an export or weights that ckptio does not read."""
    NONE = auto()
    """No checkpoint. A lone file that may be data or an export still opens."""


def _is_wanted(extension: str, format: str | None) -> bool:
    return format is None or extension.lower() in registry.named(format).extensions


def weights_in(names: Iterable[str], format: str | None) -> dict[str, WeightName]:
    """The weights among `names` that the format may have, in order of precedence."""
    found = sorted(filenames.weights_among(names).items(), key=lambda item: item[1].precedence())
    return {name: parsed for name, parsed in found if _is_wanted(parsed.extension, format)}


def names_in(listing: Listing, below: Below) -> list[str]:
    """A folder's files, with those of the subfolders that some format reads."""
    wanted = [name for name in listing.folders if any(name in each.subfolders for each in registry.every())]
    return sorted([*listing.files, *(f"{name}/{file}" for name in wanted for file in below(name).files)])


@dataclass(frozen=True)
class FolderMap:
    kind: Kind
    listing: Listing
    entry: str | None = None
    """The file to open, if names settle that."""
    ranks: RankFormat | None = None
    """The trainer whose ranks lie here, or in a run's step."""
    is_standard: bool = False
    """Whether a loader or a format gives its weights these names, so they are a model wherever they lie."""
    foreign_entries: Mapping[str, str | None] = field(default_factory=dict)
    """Other frameworks' checkpoints that are no copies, each with the name of its output if it is a job."""
    numbered: tuple[str, ...] = ()
    """The subfolders and outputs that another framework's files show to be steps, whatever their numbers."""
    mark: str | None = None
    """The file that shows the folder to be another framework's checkpoint, or that is one."""

    @property
    def is_foreign(self) -> bool:
        """Whether its model is another framework's."""
        return self.kind is not Kind.LOOSE and bool(self.mark or self.foreign_entries)

    @property
    def is_guess(self) -> bool:
        """Whether only names that other programs use too speak for its model."""
        return self.is_foreign and not (self.is_described and self.entry in filenames.usual_foreign_names())

    @property
    def is_described(self) -> bool:
        """Whether it has a config. A repo with one answers for all that lies below it."""
        return any(map(filenames.is_config, self.listing.files))

    @cached_attribute
    def checkpoints(self) -> dict[str, str]:
        """The files that could each be converted alone, with the name for each one's output."""
        found = {name: output for name, output in self.foreign_entries.items() if output}
        for name, parsed in filenames.weights_among(self.listing.files).items():
            # A split model with no index opens by the name that it would have whole.
            if parsed.role == "shard" and filenames.is_split(name) and not parsed.is_conventional:
                name, parsed = filenames.set_name(name), parsed._replace(role="whole")
            is_rank = bool(self.ranks and filenames.format_of_rank(name))
            is_arguments = self.is_standard and name == filenames.RUN_ARGUMENTS
            is_own = parsed.is_conventional or is_rank or is_arguments
            if not is_own and parsed.role != "shard" and (output := filenames.output_name(name, parsed)):
                found[name] = output
        return dict(sorted(found.items()))

    @property
    def loose(self) -> dict[str, str]:
        """Those of the `checkpoints` that are not the folder's own model."""
        return {} if self.kind is Kind.MODEL and not self.is_standard else self.checkpoints

    @property
    def not_checkpoints(self) -> list[str]:
        """The files that may be weights, but that bulk runs leave: data, exports and other frameworks'."""
        whole = [
            name for name, each in filenames.weights_among(self.listing.files).items() if each.role == "whole"
        ]
        others = [n for n in self.listing.files if filenames.is_foreign_weights(n) or filenames.is_export(n)]
        entries = {name: foreign.entry for name in others if (foreign := filenames.foreign_name(name))}
        return [name for name in (*whole, *others) if entries.get(name, name) not in self.checkpoints]

    @cached_attribute
    def steps(self) -> dict[str, Step]:
        """A run's steps among the subfolders and the checkpoints, by the names of their outputs."""
        return steps_among([*self.listing.folders, *self.checkpoints.values()]) | steps_of_a_run(
            self.numbered
        )

    def error(self, url: str, format: str | None) -> FormatError:
        """Why no model opens here."""
        files, folders = self.listing.files, self.listing.folders
        if self.kind is Kind.INCOMPLETE:
            shard, parsed = next(iter(_unindexed(weights_in(files, format)).items()))
            return FormatError(
                f"{url} has shards, such as {quote_list([shard])}, but not their index, "
                f"{quote_list([filenames.index_name(*parsed.family)])}: a download or a conversion did not "
                "finish. Run it again, or name one shard to open it alone"
            )
        if choices := dict.fromkeys([*_candidates(weights_in(files, format)), *self.foreign_entries]):
            if ranks := sorted(n for n in choices if not choices.keys().isdisjoint(filenames.other_ranks(n))):
                return FormatError(
                    f"{url} holds the ranks or parts of a model ({quote_list(ranks)}), and none is whole: "
                    "join them with ckptio.Checkpoint, or name one file to open it alone"
                )
            return FormatError(
                f"{url} holds several checkpoints ({quote_list(sorted(choices))}): name the one that you mean"
            )
        message = f"{url} is a folder with no weights{f' in {format}' if format else ''}"
        if visible := sorted(name for name in folders if not name.startswith(".")):
            message += f"; its folders are {quote_list(visible)} (ckptio scan lists the repos under a prefix)"
        if programs := sorted(filter(filenames.is_export, files)):
            message += f"; it has the exported models {quote_list(programs)}: name the one that you mean"
        elif foreign := sorted(filter(filenames.is_foreign_weights, files)):
            message += f"; ckptio does not read the format of {quote_list(foreign)}"
        return NoWeights(message + folder_hint(files, folders))


def affects_classification(name: str) -> bool:
    """Whether `classify` or a scan needs this name from a listing."""
    if filenames.is_config(name) or name in filenames.LOADED_NAMES or may_be_pickle(name):
        return True
    tests = filenames.parse, filenames.is_foreign_weights, filenames.is_export, filenames.marks_folder
    if filenames.format_marked_by(name) or filenames.foreign_name(name):
        return True
    return any(test(name) for test in tests) or any(name == each.pointer for each in registry.of_ranks())


def _unindexed(weights: dict[str, WeightName]) -> dict[str, WeightName]:
    indexed = {parsed.family for parsed in weights.values() if parsed.role == "index"}
    shards = {name: each for name, each in sorted(weights.items()) if each.role == "shard"}
    return {n: each for n, each in shards.items() if each.family not in indexed and not filenames.is_split(n)}


def _candidates(weights: dict[str, WeightName]) -> dict[str, str]:
    """Each file or split set that may be the folder's model, with its stem. Data counts only if it is all."""
    entries = {name: parsed for name, parsed in weights.items() if parsed.role != "shard"}
    parts = {name: each for name, each in weights.items() if name not in entries and filenames.is_split(name)}
    sets = {filenames.set_name(name): each.stem for name, each in parts.items()}
    likely = {name: parsed.stem for name, parsed in entries.items() if not parsed.may_be_data} | sets
    return likely or {name: parsed.stem for name, parsed in entries.items()}


def _only_model(listing: Listing, weights: dict[str, WeightName], format: str | None) -> str | None:
    """The file of the folder's one model, which may be there in several formats."""
    if candidates := _candidates(weights):
        first = next(iter(candidates))
        return first if len(set(candidates.values())) == 1 and first in listing.files else None
    programs = [
        n for n in listing.files if filenames.is_export(n) and _is_wanted(os.path.splitext(n)[1], format)
    ]
    has_steps = any(map(filenames.is_step_folder, listing.folders))
    return programs[0] if len(programs) == 1 and not has_steps else None


def _ranks(weights: dict[str, WeightName], listing: Listing) -> RankFormat | None:
    """The trainer whose ranks must be joined. A file that holds a whole model, and is alone, need not be."""
    format = next(filter(None, map(filenames.format_of_rank, weights)), None)
    shares = [name for name in listing.files if filenames.format_of_rank(name)] if format else []
    return format if format and shares != [format.whole_name] else None


def _kind_by_checkpoints(found: FolderMap) -> Kind:
    """The kind of a folder whose checkpoints have names of their own."""
    names, files = found.checkpoints, found.listing.files
    has_steps = not found.steps.keys().isdisjoint(names.values())
    if len(set(names.values())) > 1:
        # A GGUF file holds its own config.
        stand_alone = has_steps or all(map(filenames.is_split, names))
        return Kind.AMBIGUOUS if found.is_described and not stand_alone else Kind.LOOSE
    if found.is_described or not filenames.LOADED_NAMES.isdisjoint(files):
        return Kind.MODEL
    # A note in a folder of folders is about them all, and a run's first step will not stay alone.
    is_leaf = all(name.startswith(".") for name in found.listing.folders)
    formats = {each.format for each in map(filenames.foreign_name, files) if each and found.foreign_entries}
    others = (name for name in files if not any(format.has_part(name) for format in formats))
    return (
        Kind.MODEL if is_leaf and not has_steps and any(map(filenames.is_companion, others)) else Kind.LOOSE
    )


def _foreign_model(found: FolderMap) -> str | None:
    """Another framework's weights under a loader's name, if any others are too small to be the model."""
    files = found.listing.files
    entry = next(filter(files.__contains__, filenames.usual_foreign_names()), None)
    if entry is None:
        return None
    size = sum(files[n].size for n in files if (each := filenames.foreign_name(n)) and each.entry == entry)
    others = (
        files[name].size for name, each in filenames.weights_among(files).items() if not each.may_be_data
    )
    return entry if 4 * sum(others) <= size else None


def _foreign_checkpoints(files: Iterable[str], format: str | None) -> Iterator[tuple[str, ForeignName]]:
    """Each with its entry. An index and shards whose names other files may have each need the other."""
    named = {name: each for name in sorted(files) if (each := filenames.foreign_name(name))}
    indexed = {each.format for name, each in named.items() if not filenames.is_foreign_weights(name)}
    sharded = {each.format for name, each in named.items() if each.format.has_part(name)}
    for name, each in named.items():
        is_shard = each.format in indexed and each.format.has_part(name)
        is_weights = filenames.is_foreign_weights(name) or each.format in sharded
        if is_weights and not is_shard and format in (None, each.format.name):
            yield each.entry, each


def _with_foreign(found: FolderMap, format: str | None) -> FolderMap:
    """What other frameworks' files make of a folder that has no model without them."""
    files, taken = found.listing.files, set(found.checkpoints.values())
    named = {entry: each for entry, each in _foreign_checkpoints(files, format) if each.output not in taken}
    if usual := next(filter(named.__contains__, filenames.usual_foreign_names()), None):
        named = named if taken else {usual: named[usual]}
    has_archive = any(each.format.is_archive for each in named.values())
    takes_data = found.is_described and not (taken or has_archive)
    outputs, used = dict[str, str | None](), set[str]()
    for entry, each in sorted(named.items(), key=lambda item: bool(item[1].format.data_extensions)):
        is_job = (takes_data or not each.format.data_extensions) and each.output not in used
        outputs[entry] = each.output if is_job else None
        used.update([each.output] if is_job else [])
    jobs = [entry for entry, output in outputs.items() if output]
    # A saver that keeps a pointer to its last save puts the step after a dash.
    saves = outputs.values() if any(map(filenames.format_marked_by, files)) else ()
    numbered = tuple(output for output in saves if output and _DASHED_NUMBER.search(output))
    result = replace(found, foreign_entries=outputs, numbered=numbered)
    if taken:
        return result
    if jobs:
        kind = Kind.LOOSE if has_archive else _kind_by_checkpoints(result)
        return replace(result, kind=kind, entry=jobs[0] if len(jobs) == 1 else None)
    if mark := next(filter(filenames.format_marked_by, sorted(files)), None):
        return replace(found, kind=Kind.MODEL, mark=mark)
    return replace(result, entry=found.entry or (next(iter(named)) if len(named) == 1 else None))


def classify(listing: Listing, below: Below, format: str | None = None) -> FolderMap:
    """What the folder with this `listing` holds. With a `format`, only that one's weights count."""
    found = _without_foreign(listing, below, format)
    if not (found.is_standard or format) and CONFIG in listing.files and (entry := _foreign_model(found)):
        return FolderMap(Kind.MODEL, listing, entry, foreign_entries={entry: entry})
    return _with_foreign(found, format) if found.kind in (Kind.LOOSE, Kind.NONE, Kind.UNSUPPORTED) else found


def _without_foreign(listing: Listing, below: Below, format: str | None) -> FolderMap:
    files = listing.files
    if PIPELINE_INDEX in files:
        return FolderMap(Kind.PIPELINE, listing, PIPELINE_INDEX, is_standard=True)
    # These come first, since they are the commonest and need the import of no other format.
    for name, parsed in weights_in(filter(filenames.has_usual_stem, files), format).items():
        if parsed.is_conventional and parsed.role != "shard":
            return FolderMap(Kind.MODEL, listing, name, is_standard=True)
    if format and isinstance(chosen := registry.named(format), RankFormat):
        return FolderMap(Kind.MODEL, listing, ranks=chosen, is_standard=True)
    weights = weights_in(files, format)
    entry, unindexed = _only_model(listing, weights, format), _unindexed(weights).values()
    if ranks := None if format else _ranks(weights, listing):
        return FolderMap(Kind.MODEL, listing, ranks=ranks, is_standard=True)
    is_split = any(each.is_conventional and filenames.is_split(name) for name, each in weights.items())
    if is_split or any(map(filenames.marks_folder, names_in(listing, below))):
        return FolderMap(Kind.MODEL, listing, entry, is_standard=True)
    found = FolderMap(Kind.NONE, listing, entry)
    if unindexed:
        # Whatever lies beside the shards of a usual model is not that model.
        is_other = found.checkpoints and not any(each.is_conventional for each in unindexed)
        return FolderMap(Kind.INCOMPLETE, listing, entry if is_other else None, is_standard=True)
    if found.checkpoints:
        return FolderMap(_kind_by_checkpoints(found), listing, entry)
    if MODULES in files and listing.folders:
        return FolderMap(Kind.PIPELINE, listing, MODULES, is_standard=True)
    for ranks in () if format else registry.of_ranks():
        if ranks.pointer in files:
            return FolderMap(Kind.RUN, listing, entry, ranks)
    if CONFIG in files and any(map(filenames.is_foreign_weights, files)):
        return FolderMap(Kind.UNSUPPORTED, listing, entry)
    return found
