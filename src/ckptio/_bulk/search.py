"""Finding every repo and lone checkpoint under a prefix, from the names in one recursive listing."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ckptio._bulk.choice import Choice, steps_in
from ckptio._convert.records import CLAIM_SUFFIX
from ckptio._formats.pickle.files import may_be_pickle
from ckptio._model.errors import AccessDeniedError, PlanError, UnsupportedError, quote, quote_list
from ckptio._repo import filenames, runs
from ckptio._repo.filenames import PIPELINE_INDEX, STATE_FOLDER, WeightName
from ckptio._repo.origin import ADAPTER_CONFIG, CONFIG
from ckptio._repo.sidecars import MODULES
from ckptio._storage.chains import Chain
from ckptio._storage.store import Info, Listing, Location, is_relative
from ckptio._storage.tree import Tree

# Stands for the names in a folder that we may not list. No file can have it.
_LOCKED = "\0"
_TELLING = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX, MODULES, STATE_FOLDER, _LOCKED)
_UNREAD = re.compile(r".+\.(h5|keras|msgpack|ot|tflite|mlmodel|pb)", re.IGNORECASE)


def url_below(top: Location, typed: str, path: str) -> str:
    # A URL that we print has lost its password.
    return (top / path).url if top.store.portable else Chain.parse(typed).below(path)


class Survey(NamedTuple):
    typed: str
    root: Location
    names: dict[str, list[str]]
    """By folder, only the names that say what it is."""
    claimed: set[str]
    """The folders that a conversion has written to."""
    tree: Tree | None
    """The whole listing, where asking again would cost requests."""

    def folders(self) -> set[str]:
        return {*self.names, *(top for folder in self.names for top, _ in ancestors(folder))}

    def url(self, path: str) -> str:
        return url_below(self.root, self.typed, path)

    def nothing_found(self, notes: list[str]) -> PlanError:
        return PlanError(
            f"found no repo or checkpoint under {self.root.url}"
            + "".join(f"; {note}" for note in notes)
            + ". It must be a folder or a prefix; for one file, use ckptio ls or ckptio convert"
        )


class Sorted(NamedTuple):
    paths: list[tuple[str, str]]
    """Of each checkpoint, and of its output."""
    weightless: list[str]
    """The folders with a config and no weights that we convert."""
    foreign: list[str]
    """Loose models of other frameworks."""
    notes: list[str]
    odd: list[str]
    """The checkpoints whose paths are not plain, such as `a::b`."""


def _local_files(
    folder: Location, wanted: Callable[[str], bool], prefix: str = ""
) -> Iterator[tuple[str, Info]]:
    """On a disk every folder costs a listing, so the unwanted ones are not entered."""
    listing = folder.list() or Listing()
    yield from ((prefix + name, info) for name, info in listing.files.items())
    for name in listing.folders:
        if name == STATE_FOLDER or wanted(prefix + name):
            try:
                yield from _local_files(folder / name, wanted, f"{prefix}{name}/")
            except AccessDeniedError:
                if name not in (STATE_FOLDER, "lost+found"):
                    yield f"{prefix}{name}/{_LOCKED}", Info(0, "")


def _is_telling(name: str) -> bool:
    if name in _TELLING or runs.is_pointer(name) or may_be_pickle(name):
        return True
    return bool(filenames.parse(name)) or filenames.is_foreign_weights(name) or filenames.marks_folder(name)


def survey(typed: str, root: Location, without: str | None = None) -> Survey:
    """`without` is the path of a folder to leave out."""
    if typed.startswith("http") and root.list() is None:
        raise UnsupportedError(f"{root.url} cannot be listed: name each checkpoint in a file, with --jobs")

    def wanted(folder: str) -> bool:
        return "/." not in f"/{folder}" and not (without and f"{folder}/".startswith(f"{without}/"))

    tree = Tree(root) if root.store.remote else None
    names, claimed = defaultdict(list), set()
    for path, info in root.store.walk(root.path) if tree else _local_files(root, wanted):
        if tree:
            tree.add(path, info)
        folder, _, name = path.rpartition("/")
        if folder.rpartition("/")[2] == STATE_FOLDER:
            folder, name = folder.rpartition("/")[0], STATE_FOLDER
            claimed.update([folder] if path.endswith(CLAIM_SUFFIX) and wanted(folder) else [])
        if _is_telling(name) and wanted(folder):
            names[folder].append(name)
    return Survey(typed, root, dict(names), claimed, tree)


def is_unread(name: str) -> bool:
    """Whether this is a whole model in a format that ckptio does not read."""
    return _UNREAD.fullmatch(name) is not None


def _declared_stem(name: str, parsed: WeightName) -> str | None:
    """The output's name, if the format says that this file is a checkpoint although it might be data."""
    pattern = parsed.format.checkpoint_pattern
    match = re.fullmatch(pattern, name, re.IGNORECASE) if pattern else None
    return match[1] if match else None


def _is_checkpoint(name: str, parsed: WeightName) -> bool:
    return not parsed.may_be_data or _declared_stem(name, parsed) is not None


def _stem(name: str, parsed: WeightName) -> str:
    return _declared_stem(name, parsed) or parsed.stem + parsed.variant


def _classify(names: list[str]) -> tuple[bool, dict[str, str]]:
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
    if is_marked := any(map(filenames.marks_folder, names)):
        weights.pop(filenames.RUN_ARGUMENTS, None)
    is_repo = bool(own) or PIPELINE_INDEX in names or is_marked
    if CONFIG in names or PIPELINE_INDEX in names:
        one_model = len({parsed.stem for parsed in weights.values()}) == 1
        if is_repo or one_model or (not weights and any(map(filenames.is_foreign_weights, names))):
            return True, {}
    lone = {n: _stem(n, parsed) for n, parsed in weights.items() if n not in own and parsed.role != "shard"}
    return is_repo, lone


def ancestors(folder: str) -> Iterator[tuple[str, str]]:
    """Each folder above, nearest first, with the name of its child on the way down."""
    while folder:
        folder, _, child = folder.rpartition("/")
        yield folder, child


def join(folder: str, name: str) -> str:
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
            companions.update([join(folder, format.companions)] if format.companions else [])
    return jobs, companions


def _is_share(name: str) -> bool:
    format = runs.format_of_rank(name)
    return format is not None and name != format.whole_name


def _is_optimizer(folder: str, names: list[str]) -> bool:
    """Trainers save its state in the same formats as the model's."""
    described = {CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX}.intersection(names)
    # Outside a step, a folder above may be a project that is named after its subject.
    tops = [child for top, child in ancestors(folder) if any(steps_in(top))]
    return any(map(filenames.is_optimizer_folder, [folder.rpartition("/")[2], *tops])) and not described


def _sort_out(folders: dict[str, list[str]], found: Sorted, unused: list[str]) -> Iterator[tuple[str, str]]:
    """The path of each source and of its destination. What is passed over goes in `found` and `unused`."""
    # Repos that answer for what is below them: carried over, or reported as left out.
    owners: set[str] = set()
    weightless: set[str] = set()
    joined, companions = _runs(folders)
    for folder, names in sorted(folders.items()):
        is_repo, lone = _classify(names)
        lone = {name: stem for name, stem in lone.items() if not _is_share(name)}
        above = [(top, child) for top, child in ancestors(folder) if top in owners]
        if any(
            {PIPELINE_INDEX, MODULES}.intersection(folders[top]) or filenames.is_leftover_folder(child)
            for top, child in above
        ):
            continue
        if names == [_LOCKED]:  # as a job, it fails with its cause
            yield from [] if above else [(folder, folder)]
            continue
        if _is_optimizer(folder, names):
            unused += [f"{folder}/"] if (is_repo or lone) and not above else []
            continue
        described = CONFIG in names or PIPELINE_INDEX in names
        readable = PIPELINE_INDEX in names or filenames.weights_among(names)
        if is_repo and (readable or not above):
            yield folder, folder
            owners.update([folder] if described else [])
        elif folder in joined:
            yield folder, folder
        if not above:
            yield from ((join(folder, name), join(folder, stem)) for name, stem in sorted(lone.items()))
        if not above and not is_repo:
            doubtful = [n for n, parsed in filenames.weights_among(names).items() if parsed.role == "whole"]
            doubtful += filter(filenames.is_foreign_weights, names)
            is_used = lone or folder in joined or folder in companions
            configs = [] if is_used else [name for name in (CONFIG, ADAPTER_CONFIG) if name in names]
            unused += [join(folder, n) for n in (*doubtful, *configs) if n not in lone and not _is_share(n)]
            if any(top in weightless or top in joined for top, _ in ancestors(folder)):
                continue
            if configs:
                weightless.add(folder)
                found.weightless.append(folder)
            else:
                found.foreign.extend(join(folder, n) for n in names if is_unread(n) or filenames.is_export(n))


def sort_out(survey: Survey) -> Sorted:
    found, unused = Sorted([], [], [], [], []), list[str]()
    paths = list(_sort_out(survey.names, found, unused))
    if unused:
        found.notes.append(
            f"passed over {quote_list(unused)}: data, an optimizer's state, another framework's copy of the "
            "weights, or a config without weights. To convert such a file, list it with --jobs"
        )
    if odd := [path for path, to in paths if path and not (is_relative(path) and is_relative(to))]:
        found.notes.append(f"passed over {quote_list(odd)}, which cannot be mirrored as plain paths")
    found.odd.extend(odd)
    found.paths.extend(each for each in paths if each[0] not in odd)
    return found


def check_choice(choice: Choice, paths: Collection[str], takes_any: bool, root: Location) -> list[str]:
    """A mistyped glob must not look like a bucket with nothing to do."""
    if not takes_any:
        raise PlanError(
            f"--only, --skip and --latest leave nothing under {root.url}. A glob must match the whole path "
            f"under the prefix, such as {quote(min(paths))}"
        )
    return [f"--only {quote(glob)} matches nothing under {root.url}" for glob in choice.unmatched(paths)]
