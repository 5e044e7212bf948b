"""Choosing among the repos under a prefix: `--only`, `--skip` and `--latest`."""

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

_COUNTER = r"(?:checkpoint|ckpt|(?:global_?)?steps?|iter(?:ation)?|epoch)[-_=]?(\d{1,30})"
_STEP = re.compile(rf"(?:[a-z]+[-_])?{_COUNTER}(?:[-_]{_COUNTER})?", re.IGNORECASE)
_FINAL = ("final", "final_model", "final-model", "final_checkpoint", "checkpoint-final")


def _matches(path: str, glob: str) -> bool:
    glob = glob.removeprefix("./").rstrip("/")
    return path == glob or fnmatchcase(path, glob)


class Choice(NamedTuple):
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    latest: bool = False

    def takes(self, path: str) -> bool:
        is_wanted = not self.only or any(_matches(path, glob) for glob in self.only)
        return is_wanted and not any(_matches(path, glob) for glob in self.skip)

    def unmatched(self, paths: Collection[str]) -> list[str]:
        """The globs of `only` that match none of these."""
        return [glob for glob in self.only if not any(_matches(path, glob) for path in paths)]


class Step(NamedTuple):
    run: str
    series: str
    """Its name without the numbers, since steps and epochs cannot be compared."""
    numbers: tuple[int, ...]


def steps_in(path: str) -> Iterator[Step]:
    """`path` is that of a job's output, which has no extension. A step may lie inside another."""
    while path:
        path, _, name = path.rpartition("/")
        if match := _STEP.fullmatch(name):
            yield Step(path, re.sub(r"\d", "", name), tuple(int(n) for n in match.groups() if n))


def latest(chosen: Sequence[str], every: Collection[str]) -> list[str]:
    """Those of the `chosen` outputs that are no step, or the highest of a run with no model in `every`."""
    highest: dict[tuple[str, str], tuple[int, ...]] = {}
    for run, series, numbers in (step for path in chosen for step in steps_in(path)):
        highest[run, series] = max(numbers, highest.get((run, series), ()))

    def is_wanted(step: Step) -> bool:
        finals = [step.run, *(f"{step.run}/{name}".removeprefix("/") for name in _FINAL)]
        return step.numbers == highest[step.run, step.series] and not any(path in every for path in finals)

    return [path for path in chosen if all(map(is_wanted, steps_in(path)))]
