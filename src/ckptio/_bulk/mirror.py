"""The jobs that mirror one prefix under another."""

from typing import NamedTuple

from ckptio._bulk import choice, search
from ckptio._bulk.choice import Choice
from ckptio._bulk.outcomes import Trees
from ckptio._model.errors import StorageError
from ckptio._model.limits import Limits
from ckptio._repo.filenames import STATE_FOLDER
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, locate

Pair = tuple[str, str]


class Found(NamedTuple):
    jobs: list[Pair]
    notes: list[str]
    passed_over: list[str]
    """The folders with a config and no weights that we convert."""
    orphans: list[str]
    """Outputs whose source is gone."""
    unchosen: list[Pair]
    trees: Trees | None


def _below(root: Location, other: Location) -> str | None:
    """The path from `root` down to `other`, if there is one."""
    tops = [top.rstrip("/") + "/" for top in root.identities()]
    paths = (place.removeprefix(top) for top in tops for place in other.identities() if place.startswith(top))
    return next(filter(None, paths), None)


def _orphans(outputs: search.Survey, paths: list[Pair], chosen: Choice) -> list[str]:
    """A pipeline's components have receipts of their own, and so only a folder with a claim counts."""
    expected = {to for _, to in paths}
    gone = (folder for folder in outputs.claimed if folder not in expected and chosen.takes(folder))
    return list(map(outputs.url, sorted(gone)))


def find_jobs(
    source: str,
    dest: str,
    source_options: Options,
    dest_options: Options,
    limits: Limits | None,
    chosen: Choice = Choice(),  # noqa: B008
    *,
    dry_run: bool = False,
) -> Found:
    root, output = locate(source, source_options, limits), locate(dest, dest_options, limits)
    output.store.check_writable(output.path)
    sources = search.survey(source, root, _below(root, output))
    paths, weightless, _, notes, _ = search.sort_out(sources)
    in_place = bool(root.identities() & output.identities())
    if in_place:  # What an earlier run made of x.pt is not another repo.
        made = {to for path, to in paths if path != to and STATE_FOLDER in sources.names.get(to, ())}
        paths = [(path, to) for path, to in paths if path not in made]
    if not paths:
        raise sources.nothing_found(notes)
    taken = [(path, to) for path, to in paths if chosen.takes(path)]
    if chosen.latest:
        last = set(choice.latest([to for _, to in taken], {to for _, to in paths}))
        taken = [(path, to) for path, to in taken if to in last]
        # The last step stands for its run.
        runs = {step.run for path in last for step in choice.steps_in(path)}
        weightless = [folder for folder in weightless if folder not in runs]
    notes += search.check_choice(chosen, [*(path for path, _ in paths), *weightless], bool(taken), root)
    try:
        outputs = sources if in_place else search.survey(dest, output, _below(output, root))
    except StorageError as error:
        if not dry_run:
            raise
        notes.append(f"cannot look at the destination: {error}")
        outputs = search.Survey(dest, output, {}, set(), None)

    def job(path: str, to: str) -> Pair:
        folder = search.url_below(output, dest, to)
        may_pass_for_a_file = "." in folder.rpartition("/")[2]
        return sources.url(path), folder + "/" * may_pass_for_a_file

    return Found(
        [job(*each) for each in taken],
        notes,
        [sources.url(folder) for folder in weightless if chosen.takes(folder)],
        _orphans(outputs, paths, chosen),
        [job(*each) for each in set(paths).difference(taken)],
        Trees(sources.tree, outputs.tree),
    )
