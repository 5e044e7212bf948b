"""What kind of folder this is, from the names in it. Every command asks here."""

import os
from collections.abc import Callable

from ckptio._formats import registry
from ckptio._formats.base import RankFormat
from ckptio._formats.pickle.files import may_be_pickle
from ckptio._repo import filenames
from ckptio._repo.filenames import CONFIG, MODULES, PIPELINE_INDEX, WeightName
from ckptio._repo.folder_map import (
    FolderMap,
    Kind,
    candidates_in,
    is_wanted,
    kind_by_checkpoints,
    unindexed_shards,
    weights_in,
)
from ckptio._repo.foreign_folders import foreign_model, with_foreign
from ckptio._storage.store import Listing

Below = Callable[[str], Listing]
"""Lists a subfolder, by its name."""


def names_in(listing: Listing, below: Below) -> list[str]:
    """A folder's files, with those of the subfolders that some format reads."""
    wanted = [name for name in listing.folders if any(name in each.subfolders for each in registry.every())]
    return sorted([*listing.files, *(f"{name}/{file}" for name in wanted for file in below(name).files)])


def affects_classification(name: str) -> bool:
    """Whether `classify` or a scan needs this name from a listing."""
    if filenames.is_config(name) or name in filenames.LOADED_NAMES or may_be_pickle(name):
        return True
    tests = filenames.parse, filenames.is_foreign_weights, filenames.is_export, filenames.marks_folder
    if filenames.format_marked_by(name) or filenames.foreign_name(name):
        return True
    return any(test(name) for test in tests) or any(name == each.pointer for each in registry.of_ranks())


def _only_model(listing: Listing, weights: dict[str, WeightName], format: str | None) -> str | None:
    """The file of the folder's one model, which may be there in several formats."""
    if candidates := candidates_in(weights):
        first = next(iter(candidates))
        return first if len(set(candidates.values())) == 1 and first in listing.files else None
    programs = [
        n for n in listing.files if filenames.is_export(n) and is_wanted(os.path.splitext(n)[1], format)
    ]
    has_steps = any(map(filenames.is_step_folder, listing.folders))
    return programs[0] if len(programs) == 1 and not has_steps else None


def _ranks(weights: dict[str, WeightName], listing: Listing) -> RankFormat | None:
    """The trainer whose ranks must be joined. A file that holds a whole model, and is alone, need not be."""
    format = next(filter(None, map(filenames.format_of_rank, weights)), None)
    shares = [name for name in listing.files if filenames.format_of_rank(name)] if format else []
    return format if format and shares != [format.whole_name] else None


def classify(listing: Listing, below: Below, format: str | None = None) -> FolderMap:
    """What the folder with this `listing` holds. With a `format`, only that one's weights count."""
    found = _without_foreign(listing, below, format)
    if not (found.is_standard or format) and CONFIG in listing.files and (entry := foreign_model(found)):
        return FolderMap(Kind.MODEL, listing, entry, foreign_entries={entry: entry})
    return with_foreign(found, format) if found.kind in (Kind.LOOSE, Kind.NONE, Kind.UNSUPPORTED) else found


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
    entry, unindexed = _only_model(listing, weights, format), unindexed_shards(weights).values()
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
        return FolderMap(kind_by_checkpoints(found), listing, entry)
    if MODULES in files and listing.folders:
        return FolderMap(Kind.PIPELINE, listing, MODULES, is_standard=True)
    for ranks in () if format else registry.of_ranks():
        if ranks.pointer in files:
            return FolderMap(Kind.RUN, listing, entry, ranks)
    if CONFIG in files and any(map(filenames.is_foreign_weights, files)):
        return FolderMap(Kind.UNSUPPORTED, listing, entry)
    return found
