"""Choosing among the repos under a prefix: `--only`, `--skip`, `--latest` and `--min-age`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptio._bulk.survey import ancestors, join
from ckptio._core.errors import PlanError, quote
from ckptio._core.globs import glob_matcher
from ckptio._core.notes import Note, noted
from ckptio._repo.folder_map import FolderMap
from ckptio._repo.steps import Step

_FINAL = ("final", "final_model", "final-model", "final_checkpoint", "checkpoint-final")


def path_matches(path: str, glob: str) -> bool:
    glob = glob.removeprefix("./").rstrip("/")
    return path == glob or bool(glob_matcher(glob)(path))


class Choice(NamedTuple):
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    latest: bool = False
    min_age: float = 0
    """In seconds."""

    def takes(self, path: str) -> bool:
        is_wanted = not self.only or any(path_matches(path, glob) for glob in self.only)
        return is_wanted and not any(path_matches(path, glob) for glob in self.skip)

    def check(self, paths: Collection[str], takes_any: bool, url: str) -> list[Note]:
        """Raise if nothing is chosen, and note each glob of `only` that matches none of the `paths`."""
        if not takes_any:
            raise PlanError(
                f"--only, --skip and --latest leave nothing under {url}. A glob must match the whole path "
                f"under the prefix, such as {quote(min(paths))}"
            )
        unmatched = (glob for glob in self.only if not any(path_matches(path, glob) for path in paths))
        return [
            noted("glob-unmatched", f"--only {quote(glob)} matches nothing under {url}", [glob])
            for glob in unmatched
        ]


def steps_in(output: str, maps: Mapping[str, FolderMap]) -> Iterator[tuple[str, Step]]:
    """Each step in the path of a job's output, after its run's folder. A step may lie inside another."""
    return ((run, step) for run, name in ancestors(output) if (step := maps[run].steps.get(name)))


def latest(chosen: Sequence[str], every: Collection[str], maps: Mapping[str, FolderMap]) -> list[str]:
    """Those of the `chosen` outputs that are no step, or the highest of a run with no model in `every`."""
    highest: dict[tuple[str, str], tuple[int, ...]] = {}
    for run, (series, numbers) in (step for path in chosen for step in steps_in(path, maps)):
        highest[run, series] = max(numbers, highest.get((run, series), ()))

    def is_wanted(run: str, step: Step) -> bool:
        has_final = any(path in every for path in (run, *(join(run, name) for name in _FINAL)))
        return step.numbers == highest[run, step.series] and not has_final

    return [path for path in chosen if all(is_wanted(*each) for each in steps_in(path, maps))]
