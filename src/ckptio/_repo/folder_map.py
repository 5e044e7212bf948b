"""What a folder was found to be, and which of its files are checkpoints."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from ckptio._core.caching import cached_attribute
from ckptio._core.errors import FormatError, quote_list
from ckptio._formats import registry
from ckptio._formats.base import RankFormat
from ckptio._formats.diagnose import folder_hint
from ckptio._repo import filenames
from ckptio._repo.filenames import WeightName
from ckptio._repo.steps import Step, steps_among, steps_of_a_run
from ckptio._storage.store import Listing, Location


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


def is_wanted(extension: str, format: str | None) -> bool:
    return format is None or extension.lower() in registry.named(format).extensions


def weights_in(names: Iterable[str], format: str | None) -> dict[str, WeightName]:
    """The weights among `names` that the format may have, in order of precedence."""
    found = sorted(filenames.weights_among(names).items(), key=lambda item: item[1].precedence())
    return {name: parsed for name, parsed in found if is_wanted(parsed.extension, format)}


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
            shard, parsed = next(iter(unindexed_shards(weights_in(files, format)).items()))
            return FormatError(
                f"{url} has shards, such as {quote_list([shard])}, but not their index, "
                f"{quote_list([filenames.index_name(*parsed.family)])}: a download or a conversion did not "
                "finish. Run it again, or name one shard to open it alone"
            )
        if choices := dict.fromkeys([*candidates_in(weights_in(files, format)), *self.foreign_entries]):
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


def unindexed_shards(weights: dict[str, WeightName]) -> dict[str, WeightName]:
    indexed = {parsed.family for parsed in weights.values() if parsed.role == "index"}
    shards = {name: each for name, each in sorted(weights.items()) if each.role == "shard"}
    return {n: each for n, each in shards.items() if each.family not in indexed and not filenames.is_split(n)}


def candidates_in(weights: dict[str, WeightName]) -> dict[str, str]:
    """Each file or split set that may be the folder's model, with its stem. Data counts only if it is all."""
    entries = {name: parsed for name, parsed in weights.items() if parsed.role != "shard"}
    parts = {name: each for name, each in weights.items() if name not in entries and filenames.is_split(name)}
    sets = {filenames.set_name(name): each.stem for name, each in parts.items()}
    likely = {name: parsed.stem for name, parsed in entries.items() if not parsed.may_be_data} | sets
    return likely or {name: parsed.stem for name, parsed in entries.items()}


def kind_by_checkpoints(found: FolderMap) -> Kind:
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
