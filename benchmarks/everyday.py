"""Everyday jobs: one of each kind, on shapes drawn from a seed, beside what a user would otherwise write.

Each module `everyday_*.py` has a function `jobs(draw)`, which yields the jobs of its kinds.
"""

import os
import pkgutil
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Row, arguments, data_folder, race
from benchmarks.tables import worst_first

SEED_VARIABLE = "CKPTIO_BENCHMARK_SEED"


def identical(ours: Any, theirs: Any) -> bool:
    """Whether two arrays, or lists or dicts of them, have the same shapes and values."""
    return _agree(ours, theirs, np.array_equal)


def close(ours: Any, theirs: Any) -> bool:
    """`identical`, but for the error of a peer that adds in float32."""

    def is_near(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and abs(a - b).max() <= 1e-3 * max(abs(b).max(), 1e-3)

    return _agree(ours, theirs, is_near)


def _agree(ours: Any, theirs: Any, test: Callable[[np.ndarray, np.ndarray], bool]) -> bool:
    if isinstance(ours, Mapping):
        return ours.keys() == theirs.keys() and all(_agree(ours[key], theirs[key], test) for key in ours)
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(_agree(*pair, test) for pair in zip(ours, theirs))
    return bool(test(np.asarray(ours), np.asarray(theirs)))


class Job(NamedTuple):
    name: str
    """What is done, to which shapes."""
    target: float | None
    """The least ratio of the peer's time to ours that is wanted."""
    ours: Callable[[], Any]
    peer: str
    theirs: Callable[[], Any]
    same: Callable[[Any, Any], bool] = identical
    """Compares the two results, outside the timing."""
    before: Callable[[], None] | None = None
    """Runs ahead of each turn, outside the timing."""


@dataclass
class Draw:
    """Draws shapes and values, and keeps files in a `folder` that is deleted after the module's jobs."""

    random: np.random.Generator
    folder: Path
    tiny: bool

    def size(self, low: int, high: int, multiple: int = 1, *, tiny: int = 8) -> int:
        """An extent or a count from `low` to `high`. A tiny run gets `tiny` times the `multiple`."""
        drawn = int(self.random.integers(low // multiple, high // multiple, endpoint=True))
        return (min(drawn, tiny) if self.tiny else drawn) * multiple

    def values(self, *shape: int) -> np.ndarray:
        """Float32 noise, about as large as weights are."""
        return (self.random.random(shape, np.float32) - np.float32(0.5)) / np.float32(8)

    def saved(self, name: str, arrays: Mapping[str, np.ndarray]) -> Path:
        path = self.folder / f"{name}.safetensors"
        path.parent.mkdir(exist_ok=True)
        save_file(dict(arrays), path)
        return path


def _raced(job: Job, tiny: bool) -> list[Row]:
    results = []

    def agrees(_: str, result: Any) -> bool:
        results.append(result)
        return len(results) == 1 or job.same(results.pop(0), results.pop())

    contenders = {"ckptio": job.ours, job.peer: job.theirs}
    rows = race(job.name, contenders, agrees, rounds=1 if tiny else 7, before=job.before, enough_seconds=1.5)
    rows[1].target = job.target
    return rows


def _jobs(data: Path, tiny: bool, seed: int) -> Iterator[Job]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.startswith("everyday_"):
            (folder := data / module.name).mkdir(exist_ok=True)
            try:
                draw = Draw(np.random.default_rng(seed), folder, tiny)
                yield from import_module(f"benchmarks.{module.name}").jobs(draw)
            finally:
                shutil.rmtree(folder, ignore_errors=True)


def _standing(pair: list[Row]) -> float:
    """The ratio as a share of its target. A job with no target is held to its peer's speed."""
    ours, theirs = pair
    return theirs.seconds / ours.seconds / (theirs.target or 1)


def run(data: Path, tiny: bool, matching: str = "") -> list[Row]:
    """The jobs with `matching` in their names, the furthest below its target first."""
    jobs = _jobs(data, tiny, int(os.environ.get(SEED_VARIABLE, 0)))
    pairs = map(partial(_raced, tiny=tiny), (job for job in jobs if matching in job.name))
    return [row for pair in sorted(pairs, key=_standing) for row in pair]


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--match", default="", help="run only the jobs with this text in their names")
    given = parser.parse_args()
    with data_folder(given.data, given.tiny) as data:
        print(worst_first(run(data, given.tiny, given.match)))
