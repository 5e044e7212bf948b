"""The jobs that mirror one prefix under another."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptio._bulk import choice, search
from ckptio._bulk.choice import Choice
from ckptio._bulk.jobs import Job, allowed_for, vetted
from ckptio._bulk.outcomes import Trees
from ckptio._bulk.result import BulkReport
from ckptio._bulk.search import Sorted, Survey, ancestors, join
from ckptio._core.errors import Error
from ckptio._core.notes import doubt_error, noted
from ckptio._core.options import Options
from ckptio._repo.classify import Kind
from ckptio._repo.config import json_if_present, names_a_model
from ckptio._repo.filenames import ADAPTER_CONFIG, CONFIG
from ckptio._storage.store import Location
from ckptio._storage.urls import locate
from ckptio._storage.workers import parallel_map


class Mirror(NamedTuple):
    jobs: list[Job]
    result: BulkReport
    """All that is known before a job has run."""
    trees: Trees | None = None


def _below(root: Location, other: Location) -> str | None:
    """The path from `root` down to `other`, if there is one."""
    tops = [top.rstrip("/") + "/" for top in root.identities()]
    paths = (place.removeprefix(top) for top in tops for place in other.identities() if place.startswith(top))
    return next(filter(None, paths), None)


def _orphans(sources: Survey, found: Sorted, outputs: Survey, chosen: Choice) -> Iterator[str]:
    """The outputs that nothing under the source stands for, whether or not that is a job today."""
    alive = {folder for folder, each in found.maps.items() if each.kind is not Kind.NONE or each.entry}
    alive |= {join(folder, output) for folder, each in found.maps.items() for output in each.loose.values()}
    for folder in sorted(outputs.claimed - alive):
        above = [folder, *(top for top, _ in ancestors(folder))]
        if chosen.takes(folder) and sources.locked.isdisjoint(above):
            yield outputs.url(folder)


def _lacking_weights(sources: Survey, found: Sorted, folders: list[str]) -> list[str]:
    """Those whose config names an architecture, and that have no weights at all, in them or below them."""
    holders = [
        folder for folder, each in found.maps.items() if each.kind is not Kind.NONE or each.not_checkpoints
    ]
    with_weights = {*holders, *(top for folder in holders if folders for top, _ in ancestors(folder))}

    def is_model(folder: str) -> bool:
        names = (name for name in (CONFIG, ADAPTER_CONFIG) if name in found.maps[folder].listing.files)
        with suppress(Error):
            return any(names_a_model(json_if_present(sources.root / folder / name)) for name in names)
        return False

    bare = [folder for folder in folders if folder not in with_weights]
    return [folder for folder, is_so in zip(bare, parallel_map(is_model, bare)) if is_so]


def find_jobs(source: str, dest: str, options: Options, chosen: Choice) -> Mirror:
    root = locate(source, options.source_options, options.limits)
    output = locate(dest, options.dest_options, options.limits)
    output.store.check_writable(output.path)
    in_place = bool(root.identities() & output.identities())
    sources = search.survey(source, root, _below(root, output))
    found = search.sort_out(sources, in_place=in_place)
    paths, weightless, notes = found.paths, found.weightless, found.notes
    if in_place:  # What an earlier run made of x.pt is not another repo.
        made = {to for path, to in paths if path != to and to in sources.claimed}
        paths = [(path, to) for path, to in paths if path not in made]
    if not paths:
        raise sources.nothing_found(notes)
    taken = [(path, to) for path, to in paths if chosen.takes(path)]
    if chosen.latest:
        last = set(choice.latest([to for _, to in taken], {to for _, to in paths}, found.maps))
        taken = [(path, to) for path, to in taken if to in last]
        # The last step stands for its run.
        runs = {run for path in last for run, _ in choice.steps_in(path, found.maps)}
        weightless = [folder for folder in weightless if folder not in runs]
    notes += chosen.check([*(path for path, _ in paths), *weightless], bool(taken), root.url)
    outputs = sources if in_place else search.survey(dest, output, _below(output, root))
    passed_over, errors = list(filter(chosen.takes, weightless)), []
    for folder in _lacking_weights(sources, found, passed_over):
        url = (root / folder).url
        notes.append(doubt := noted("no-weights", f"{url} has a model's config, and no weights", [url]))
        errors += [str(doubt_error([doubt]))] if allowed_for(folder, options).stops_at(doubt) else []

    def pair(path: str, to: str) -> tuple[str, str]:
        folder = search.url_below(output, dest, to)
        may_pass_for_a_file = "." in folder.rpartition("/")[2]
        return sources.url(path), folder + "/" * may_pass_for_a_file

    jobs = vetted([pair(*each) for each in taken], [pair(*each) for each in set(paths).difference(taken)])
    orphans = list(_orphans(sources, found, outputs, chosen))
    result = BulkReport(len(jobs), [], list(map(sources.url, passed_over)), orphans, notes, errors)
    jobs = [job._replace(path=path) for job, (path, _) in zip(jobs, taken)]
    return Mirror(jobs, result, Trees(sources.tree, outputs.tree))
