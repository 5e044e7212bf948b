"""The jobs that mirror one prefix under another."""

import posixpath
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ckptio._bulk import choice, search
from ckptio._bulk.choice import Choice
from ckptio._bulk.jobs import Job, allowed_for, vetted
from ckptio._bulk.outcomes import Trees
from ckptio._bulk.result import BulkReport
from ckptio._bulk.search import Sorted
from ckptio._bulk.survey import Survey, is_within, surveyed, url_below
from ckptio._convert.switch import finish_if_able
from ckptio._core.errors import UnsupportedError
from ckptio._core.notes import doubt_error, noted
from ckptio._core.options import Options
from ckptio._core.workers import parallel_map
from ckptio._records.ledger import Ledger
from ckptio._records.spec import CARRIED_CLAIM
from ckptio._repo import filenames
from ckptio._repo.folder_map import Kind
from ckptio._storage.store import Location
from ckptio._storage.urls import locate


class Mirror(NamedTuple):
    jobs: list[Job]
    result: BulkReport
    """All that is known before a job has run."""
    trees: Trees | None = None


def _outputs(dest: str, output: Location, without: str | None, options: Options) -> Survey:
    """The destination, once the switches that stopped runs began there are finished, jobs of today or not."""
    found = surveyed(dest, output, without)
    if options.dry_run or not found.switching:
        return found
    parallel_map(lambda folder: finish_if_able(Ledger(output / folder), None, options), found.switching)
    return surveyed(dest, output, without)


def _orphans(sources: Survey, found: Sorted, outputs: Survey, chosen: Choice) -> Iterator[str]:
    """The outputs that nothing under the source stands for, whether or not that is a job today."""
    for folder in outputs.claimed.keys() - {to for _, to in found.paths} - found.carried:
        above, _, name = folder.rpartition("/")
        own, outer = found.maps.get(folder), found.maps.get(above)
        is_alive = (own and (own.kind is not Kind.NONE or own.entry)) or (
            outer and name in outer.loose.values()
        )
        if not is_alive and chosen.takes(folder) and not is_within(folder, sources.locked):
            yield folder


def _to_carry(found: Sorted, outputs: Survey, chosen: Choice) -> dict[str, list[str]]:
    """`found.beside`, less what is skipped, and less what was a model until it lost its weights."""
    unskipped = Choice(skip=chosen.skip).takes
    left = {each for each in found.carried if set(outputs.claimed.get(each, ())) - {CARRIED_CLAIM}}
    left |= {each for each in found.carried if not unskipped(each)}
    return {path: [each for each in folders if each not in left] for path, folders in found.beside.items()}


def _age_test(sources: Survey, found: Sorted, min_age: float) -> Callable[[str], bool]:
    """What tells whether a folder or a loose checkpoint is too young. What is carried with it counts too."""
    if min_age and not sources.newest and any(each.files for each in sources.listings.values()):
        raise UnsupportedError(
            f"--min-age cannot be used on {sources.root.url}, as its listing gives no times for its files"
        )

    def is_young(path: str) -> bool:
        times = map(sources.modified, (path, *found.beside.get(path, ())))
        return min_age > 0 and max(times) > max(0, sources.started - min_age)

    return is_young


def find_jobs(source: str, dest: str, options: Options, chosen: Choice) -> Mirror:
    root = locate(source, options.source_options, options.limits)
    output = locate(dest, options.dest_options, options.limits)
    output.store.check_writable(output.path)
    in_place = bool(root.identities() & output.identities())
    outputs = _outputs(dest, output, output.path_to(root), options)
    sources = outputs if in_place else surveyed(source, root, root.path_to(output))
    found = search.sort_out(sources, in_place=in_place)
    paths, weightless, notes = found.paths, found.weightless, found.notes
    if in_place:  # What an earlier run made of x.pt is not another repo.
        made = {to for path, to in paths if path != to and to in sources.claimed}
        paths = [(path, to) for path, to in paths if path not in made]
    is_young = _age_test(sources, found, chosen.min_age)
    if not (paths or is_young("")):
        raise sources.nothing_found(notes)
    every = [*(path for path, _ in paths), *weightless] or [""]
    young = {path for path in every if chosen.takes(path) and is_young(path)}
    taken = [(path, to) for path, to in paths if chosen.takes(path) and path not in young]
    if chosen.latest:
        last = set(choice.latest([to for _, to in taken], {to for _, to in paths}, found.maps))
        taken = [(path, to) for path, to in taken if to in last]
        # The last step stands for its run.
        runs = {run for path in last for run, _ in choice.steps_in(path, found.maps)}
        weightless = [folder for folder in weightless if folder not in runs]
    notes += (unmatched := chosen.check(every, bool(taken or young), root.url))
    errors = [str(doubt_error([doubt])) for doubt in unmatched if options.stops_at(doubt)]
    found = found._replace(beside={} if in_place else _to_carry(found, outputs, chosen))
    orphans = list(_orphans(sources, found, outputs, chosen))
    # An upload may so far have brought nothing that shows a folder to be a repo.
    young |= {folder for folder in orphans if folder in found.maps and is_young(folder)}
    weightless = [each for each in weightless if chosen.takes(each) and each not in young]
    for folder in search.lacking_weights(sources, found, weightless):
        url = (root / folder).url
        notes.append(doubt := noted("no-weights", f"{url} has a model's config, and no weights", [url]))
        errors += [str(doubt_error([doubt]))] if allowed_for(folder, options).stops_at(doubt) else []

    def pair(path: str, to: str) -> tuple[str, str]:
        folder = url_below(output, dest, to)
        may_pass_for_a_file = "." in folder.rpartition("/")[2]
        return sources.url(path), folder + "/" * may_pass_for_a_file

    carried = sorted({folder for path, _ in taken for folder in found.beside.get(path, ())})
    unchosen = [pair(*each) for each in set(paths).difference(taken)]
    checked = vetted([pair(*each) for each in (*taken, *zip(carried, carried))], unchosen)
    folders = dict(zip(carried, checked[len(taken) :]))

    def placed(job: Job, path: str, to: str) -> Job:
        own = (
            (folders[each], posixpath.relpath(f"/{each}", f"/{to}")) for each in found.beside.get(path, ())
        )
        beside = tuple(folder._replace(path=path, way=way) for folder, way in own)
        problem = next(filter(None, (each.problem for each in (job, *beside))), "")
        folder, _, name = path.rpartition("/")
        foreign, info = filenames.foreign_name(name), sources.listings[folder].files.get(name)
        size = info.size if info and foreign and foreign.format.is_archive else 0
        job = job._replace(packed_bytes=size, is_guess=found.is_guess(path))
        return job._replace(path=path, beside=beside, problem=problem)

    jobs = [placed(job, *each) for job, each in zip(checked, taken)]
    behind = [] if in_place else search.left_behind(sources, found)
    behind = [path for path in behind if chosen.takes(path) and not is_within(path, young)]
    result = BulkReport(
        len(jobs),
        passed_over=sources.shown([*weightless, *young]),
        orphans=outputs.shown(set(orphans) - young),
        notes=notes,
        errors=errors,
        too_young=sources.shown(young),
        left_behind=sources.shown(behind),
    )
    return Mirror(jobs, result, Trees(sources.tree, outputs.tree))
