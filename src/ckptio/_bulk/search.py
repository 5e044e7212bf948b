"""Finding every repo and lone checkpoint under a prefix, from the names in one recursive listing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptio._model.errors import AccessDeniedError, PlanError, UnsupportedError, quote_list
from ckptio._model.limits import Limits
from ckptio._repo import filenames, runs
from ckptio._repo.filenames import PIPELINE_INDEX, STATE_FOLDER, WeightName
from ckptio._repo.origin import CONFIG
from ckptio._repo.sidecars import MODULES
from ckptio._storage.chains import Chain
from ckptio._storage.store import Listing, Location, is_relative
from ckptio._storage.urls import Options, locate

# Stands for the names in a folder that we may not list. No file can have it.
_LOCKED = "\0"


class Found(NamedTuple):
    jobs: list[tuple[str, str]]
    notes: list[str]


def _local_files(folder: Location, wanted: Callable[[str], bool], prefix: str = "") -> Iterator[str]:
    """On a disk every folder costs a listing, so the unwanted ones are not entered."""
    listing = folder.list() or Listing()
    yield from (prefix + name for name in listing.files)
    for name in listing.folders:
        if name == STATE_FOLDER or wanted(prefix + name):
            try:
                yield from _local_files(folder / name, wanted, f"{prefix}{name}/")
            except AccessDeniedError:
                yield from [f"{prefix}{name}/{_LOCKED}"] if name not in (STATE_FOLDER, "lost+found") else []


def _below(root: Location, other: Location) -> str | None:
    """The path from `root` down to `other`, if there is one."""
    tops = [top.rstrip("/") + "/" for top in root.identities()]
    paths = (place.removeprefix(top) for top in tops for place in other.identities() if place.startswith(top))
    return next(filter(None, paths), None)


def _names_by_folder(root: Location, dest: Location) -> dict[str, list[str]]:
    """Only the names that say what a folder is."""
    output = _below(root, dest)

    def wanted(folder: str) -> bool:
        return "/." not in f"/{folder}" and not (output and f"{folder}/".startswith(f"{output}/"))

    remote = root.store.remote
    paths = (path for path, _ in root.store.walk(root.path)) if remote else _local_files(root, wanted)
    folders = defaultdict(list)
    for path in paths:
        folder, _, name = path.rpartition("/")
        if folder.rpartition("/")[2] == STATE_FOLDER:
            folder, name = folder.rpartition("/")[0], STATE_FOLDER
        telling = name in (CONFIG, PIPELINE_INDEX, MODULES, STATE_FOLDER, _LOCKED) or runs.is_pointer(name)
        is_weights = filenames.parse(name) or filenames.is_foreign_weights(name)
        if (telling or is_weights or filenames.marks_folder(name)) and wanted(folder):
            folders[folder].append(name)
    return folders


def _declared_stem(name: str, parsed: WeightName) -> str | None:
    """The output's name, if the format says that this file is a checkpoint although it might be data."""
    pattern = parsed.format.checkpoint_pattern
    match = re.fullmatch(pattern, name, re.IGNORECASE) if pattern else None
    return match[1] if match else None


def _is_checkpoint(name: str, parsed: WeightName) -> bool:
    return not parsed.may_be_data or _declared_stem(name, parsed) is not None


def _stem(name: str, parsed: WeightName) -> str:
    return _declared_stem(name, parsed) or parsed.stem + parsed.variant


def _sort_out(names: list[str]) -> tuple[bool, dict[str, str]]:
    """Whether a folder is a repo, and the checkpoints in it that stand alone, each with its output's name."""
    weights = {n: parsed for n, parsed in filenames.weights_among(names).items() if _is_checkpoint(n, parsed)}
    # A split model with no index opens by the name that it would have whole.
    for name in [n for n, parsed in weights.items() if parsed.role == "shard" and filenames.is_split(n)]:
        weights[filenames.set_name(name)] = weights.pop(name)._replace(role="whole")
    indexed = {parsed.family for parsed in weights.values() if parsed.role == "index"}
    own = {
        name
        for name, parsed in weights.items()
        # One shard alone would pass for a whole model: as a folder, the set is found or refused.
        if parsed.is_conventional or (parsed.role == "shard" and parsed.family not in indexed)
    }
    is_repo = bool(own) or PIPELINE_INDEX in names or any(map(filenames.marks_folder, names))
    if CONFIG in names or PIPELINE_INDEX in names:
        one_model = len({parsed.stem for parsed in weights.values()}) == 1
        if is_repo or one_model or (not weights and any(map(filenames.is_foreign_weights, names))):
            return True, {}
    lone = {n: _stem(n, parsed) for n, parsed in weights.items() if n not in own and parsed.role != "shard"}
    return is_repo, lone


def _ancestors(folder: str) -> Iterator[tuple[str, str]]:
    """Each folder above, nearest first, with the name of its child on the way down."""
    while folder:
        folder, _, child = folder.rpartition("/")
        yield folder, child


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _runs(folders: dict[str, list[str]]) -> tuple[set[str], set[str]]:
    """The folders that open by joining ranks, and those that have only the config of one of these."""
    jobs, companions = set(), set()
    for folder, names in folders.items():
        if format := next(filter(None, map(runs.format_of_rank, names)), None):
            run = folder.rpartition("/")[0]
            beside = folders.get(run, []) if folder else []
            # A run that has weights of its own opens as those, and not as its last step.
            is_step = format.pointer in beside and not filenames.weights_among(beside)
            jobs.add(run if is_step else folder)
            companions.update([_join(folder, format.companions)] if format.companions else [])
    return jobs, companions


def _is_share(name: str) -> bool:
    format = runs.format_of_rank(name)
    return format is not None and name != format.whole_name


def _checkpoints(folders: dict[str, list[str]], notes: list[str]) -> Iterator[tuple[str, str]]:
    """The path of each source and of its destination."""
    # Repos that answer for what is below them: carried over, or reported as left out.
    owners: set[str] = set()
    passed_over: list[str] = []
    joined, companions = _runs(folders)
    for folder, names in sorted(folders.items()):
        is_repo, lone = _sort_out(names)
        lone = {name: stem for name, stem in lone.items() if not _is_share(name)}
        above = [(top, child) for top, child in _ancestors(folder) if top in owners]
        if any(
            {PIPELINE_INDEX, MODULES}.intersection(folders[top]) or filenames.is_leftover_folder(child)
            for top, child in above
        ):
            continue
        if names == [_LOCKED]:  # as a job, it fails with its cause
            yield from [] if above else [(folder, folder)]
            continue
        described = CONFIG in names or PIPELINE_INDEX in names
        readable = PIPELINE_INDEX in names or filenames.weights_among(names)
        if is_repo and (readable or not above):
            yield folder, folder
            owners.update([folder] if described else [])
        elif folder in joined:
            yield folder, folder
        if not above:
            yield from ((_join(folder, name), _join(folder, stem)) for name, stem in sorted(lone.items()))
        if not above and not is_repo:
            doubtful = [n for n, parsed in filenames.weights_among(names).items() if parsed.role == "whole"]
            doubtful += filter(filenames.is_foreign_weights, names)
            is_used = lone or folder in joined or folder in companions
            doubtful += [CONFIG] if CONFIG in names and not is_used else []
            passed_over += [_join(folder, n) for n in doubtful if n not in lone and not _is_share(n)]
    if passed_over:
        notes.append(
            f"passed over {quote_list(passed_over)}: data, another framework's copy of the weights, or a "
            "config without weights. To convert such a file, list it with --jobs"
        )


def find_jobs(
    source: str, dest: str, source_options: Options, dest_options: Options, limits: Limits | None
) -> Found:
    root, output = locate(source, source_options, limits), locate(dest, dest_options, limits)
    output.store.check_writable(output.path)
    if source.startswith("http") and root.list() is None:
        raise UnsupportedError(f"{root.url} cannot be listed: name each checkpoint in a file, with --jobs")
    found, folders = Found([], []), _names_by_folder(root, output)
    paths = list(_checkpoints(folders, found.notes))
    if root.identities() & output.identities():
        # Converting in place: what an earlier run made of x.pt is not another repo.
        made = {to for path, to in paths if path != to and STATE_FOLDER in folders.get(to, ())}
        paths = [(path, to) for path, to in paths if path not in made]
    if odd := [path for path, to in paths if path and not (is_relative(path) and is_relative(to))]:
        found.notes.append(f"passed over {quote_list(odd)}, which cannot be mirrored as plain paths")
        paths = [each for each in paths if each[0] not in odd]
    if not paths:
        raise PlanError(
            f"found no repo or checkpoint under {root.url}"
            + "".join(f"; {note}" for note in found.notes)
            + ". It must be a folder or a prefix; for one file, use ckptio convert"
        )

    def url(top: Location, typed: str, path: str) -> str:
        # A URL that we print has lost its password.
        return (top / path).url if top.store.portable else Chain.parse(typed).below(path)

    for path, to in paths:
        folder = url(output, dest, to)
        may_pass_for_a_file = "." in folder.rpartition("/")[2]
        found.jobs.append((url(root, source, path), folder + "/" * may_pass_for_a_file))
    return found
