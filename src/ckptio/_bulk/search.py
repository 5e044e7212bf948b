"""Finding every repo and lone checkpoint under a prefix, from the names in its survey."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckptio._bulk import beside
from ckptio._bulk.survey import Survey, ancestors, is_within, join
from ckptio._core.errors import Error, quote_list
from ckptio._core.notes import Note, noted
from ckptio._core.workers import parallel_map
from ckptio._repo import filenames
from ckptio._repo.classify import classify
from ckptio._repo.config import json_if_present, names_a_model
from ckptio._repo.filenames import ADAPTER_CONFIG, CONFIG, FOLDER_INDEXES
from ckptio._repo.folder_map import FolderMap, Kind
from ckptio._storage.store import Listing, is_relative


class Sorted(NamedTuple):
    """What the folders of a survey come to."""

    maps: dict[str, FolderMap]
    paths: list[tuple[str, str]]
    """Of each checkpoint, and of its output."""
    weightless: list[str]
    """The folders with a config and no weights that we convert."""
    foreign: list[str]
    """Loose models of other frameworks, and exports, whether or not they are jobs."""
    odd: list[str]
    """The checkpoints whose paths are not plain, such as `a//b`."""
    notes: list[Note]
    beside: dict[str, list[str]]
    """By a job's path, the folders of the tokenizers and processors beside it. Jobs may share one."""

    def is_guess(self, path: str) -> bool:
        """Whether only another framework's name speaks for this job. Other programs use those names too."""
        if found := self.maps.get(path):
            return found.is_guess
        return filenames.foreign_name(path.rpartition("/")[2]) is not None

    @property
    def carried(self) -> set[str]:
        return {folder for folders in self.beside.values() for folder in folders}


def _classified(survey: Survey, folder: str, in_place: bool) -> FolderMap:
    def below(name: str) -> Listing:
        return survey.listings[join(folder, name)]

    listing = survey.listings[folder]
    if in_place and folder in survey.claimed:  # What an earlier run wrote beside a model is not another one.
        own = {name: info for name, info in listing.files.items() if not filenames.has_usual_stem(name)}
        if (found := classify(Listing(own, listing.folders), below)).kind is Kind.MODEL:
            return found
    found = classify(listing, below)
    steps = (
        name for name in listing.folders if name.isdigit() and filenames.is_marked_step(below(name).files)
    )
    return replace(found, numbered=(*found.numbered, *marked)) if (marked := list(steps)) else found


def _is_optimizer(folder: str, maps: dict[str, FolderMap]) -> bool:
    """Whether the folder holds an optimizer's state, which trainers save in the same formats as the model."""
    # Outside a step, a folder above may be a project that is named after its subject.
    is_optimizer, is_in_step = filenames.is_optimizer_folder(folder.rpartition("/")[2]), False
    for top, child in reversed(list(ancestors(folder))):
        is_optimizer |= is_in_step and filenames.is_optimizer_folder(child)
        is_in_step |= child[-1:].isdigit() and child in maps[top].steps
    return is_optimizer and not maps[folder].is_described


def _is_job(folder: str, maps: dict[str, FolderMap], is_inside_repo: bool) -> bool:
    """Whether `convert` would take the folder for one model, or refuse it as one."""
    found = maps[folder]
    if found.kind is Kind.RUN:
        return any(maps[join(folder, name)].ranks is found.ranks for name in found.listing.folders)
    if found.ranks and folder and maps[folder.rpartition("/")[0]].kind is Kind.RUN:
        return False  # Its run stands for it.
    if is_inside_repo:  # That repo answers for the copies, exports and parts below it.
        is_repo = found.kind is Kind.MODEL and CONFIG in found.listing.files
        return found.is_standard or (is_repo and not found.is_foreign)
    return found.kind not in (Kind.LOOSE, Kind.NONE)


def _is_in_foreign_checkpoint(folder: str, maps: dict[str, FolderMap]) -> bool:
    formats = ((filenames.format_marked_by(maps[top].mark or ""), child) for top, child in ancestors(folder))
    return any(format and format.has_part(f"{child}/") for format, child in formats)


def _with_weights(maps: dict[str, FolderMap]) -> set[str]:
    """The folders that have weights of any kind, in them or below them."""
    holders = [folder for folder, each in maps.items() if each.kind is not Kind.NONE or each.not_checkpoints]
    return {*holders, *(top for folder in holders for top, _ in ancestors(folder))}


def sort_out(survey: Survey, *, in_place: bool = False) -> Sorted:
    """Classify each folder, and say which folders and files are jobs."""
    maps = {folder: _classified(survey, folder, in_place) for folder in sorted(survey.listings)}
    result, unused = Sorted(maps, [], [], [], [], [], {}), list[str]()
    repos: set[str] = set()  # Each answers for what is below it: carried over, or reported as left out.
    explained: set[str] = set()  # Below these, a config without weights is no news.
    for folder, found in maps.items():
        files, above = found.listing.files, [(top, child) for top, child in ancestors(folder) if top in repos]
        is_in_pipeline = any(maps[top].listing.files.keys() & FOLDER_INDEXES for top, _ in above)
        if is_in_pipeline or any(filenames.is_leftover_folder(child) for _, child in above):
            continue
        if _is_in_foreign_checkpoint(folder, maps):
            continue
        is_job = (folder in survey.locked and not above) or _is_job(folder, maps, bool(above))
        is_unfinished = any(map(filenames.is_unfinished_folder, folder.split("/")))
        if (is_job or found.loose) and (is_unfinished or _is_optimizer(folder, maps)):
            unused += [] if above else [f"{folder}/"]
            continue
        result.paths.extend([(folder, folder)] if is_job else [])
        is_repo = is_job and found.is_described and not found.is_guess
        repos.update([folder] if is_repo and found.kind is not Kind.AMBIGUOUS else [])
        explained.update([folder] if found.ranks and is_job else [])
        if above or (is_job and found.is_described):
            continue
        result.paths.extend((join(folder, name), join(folder, to)) for name, to in found.loose.items())
        if is_job or found.ranks or any(top in explained for top, _ in ancestors(folder)):
            continue
        configs = [name for name in (CONFIG, ADAPTER_CONFIG) if name in files]
        unused += [join(folder, name) for name in (*found.not_checkpoints, *configs)]
        if configs and not found.loose:
            explained.add(folder)
            result.weightless.append(folder)
        else:
            others = {*found.foreign_entries, *filter(filenames.is_foreign_model, files)}
            result.foreign.extend(join(folder, name) for name in sorted(others))
    result.odd.extend(path for path, to in result.paths if path and not all(map(is_relative, (path, to))))
    result = result._replace(paths=[each for each in result.paths if each[0] not in result.odd])
    if folders := beside.tokenizer_folders(maps):
        with_weights = _with_weights(maps)
        result.beside.update(
            beside.by_job((each for each in folders if each not in with_weights), result.paths)
        )
    carried = result.carried
    if unused := [path for path in unused if not is_within(path, carried)]:
        text = (
            f"passed over {quote_list(unused)}: data, an optimizer's state, an unfinished step, another "
            "copy of the weights, or a config that is no one checkpoint's. To convert such a file, list "
            "it with --jobs"
        )
        result.notes.append(noted("passed-over", text, unused))
    if result.odd:
        text = f"passed over {quote_list(result.odd)}, which cannot be mirrored as plain paths"
        result.notes.append(noted("passed-over", text, result.odd))
    return result._replace(weightless=[each for each in result.weightless if not is_within(each, carried)])


def left_behind(survey: Survey, found: Sorted) -> Iterator[str]:
    """The paths of the files that are in no job."""
    jobs = [path for path, _ in found.paths]
    loose = [path for path in jobs if path not in found.maps]
    taken = {join(path.rpartition("/")[0], name) for path in loose for name in survey.files_of(path)}
    repos = {*jobs, *found.carried}
    # An index stands for its folder, and a step of ranks that has no config takes its run's files.
    repos |= {path.rpartition("/")[0] for path in loose if path.endswith(".json")}
    for step in (path for path in jobs if path in found.maps and found.maps[path].ranks):
        run, _, name = step.rpartition("/")
        own, shared = (CONFIG in found.maps[each].listing.files for each in (step, run))
        repos.update([run] if shared and not own and filenames.is_step_folder(name) else [])
    for folder, each in found.maps.items():
        if not is_within(folder, repos):
            paths = (join(folder, name) for name in (*each.listing.files, *survey.others.get(folder, ())))
            yield from (path for path in paths if path not in taken)


def lacking_weights(survey: Survey, found: Sorted, folders: list[str]) -> list[str]:
    """Those whose config names an architecture, and that have no weights at all, in them or below them."""
    with_weights = _with_weights(found.maps) if folders else set()

    def is_model(folder: str) -> bool:
        names = (name for name in (CONFIG, ADAPTER_CONFIG) if name in found.maps[folder].listing.files)
        with suppress(Error):
            return any(names_a_model(json_if_present(survey.root / folder / name)) for name in names)
        return False

    bare = [folder for folder in folders if folder not in with_weights]
    return [folder for folder, is_so in zip(bare, parallel_map(is_model, bare)) if is_so]
