"""Racing contenders against each other, and printing the outcome."""

import argparse
import gc
import json
import math
import mmap
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple


@dataclass
class Row:
    """One contender at one job. A job's first row is the one that the others are compared with."""

    job: str
    contender: str
    seconds: float
    cpu: float | None = None
    peak: int | None = None
    """Resident bytes, for a whole process."""
    note: str = ""
    target: float | None = None
    """The least ratio that is wanted against this contender."""


class Usage(NamedTuple):
    seconds: float
    cpu: float
    peak: int


Benchmark = Callable[[Path, bool], list[Row]]

# A child inherits its parent's peak memory, so a small process must start it.
_LAUNCHER = """
import json, os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(json.dumps([time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024]))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def process(*command: object, env: Mapping[str, str] | None = None, status: int = 0) -> Usage:
    """Run a command, which must exit with `status`. A contender may return the result as its measurement."""
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(launch, env=os.environ | dict(env or {}), capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stderr[-4000:]}")
    return Usage(*json.loads(done.stdout))


def race(
    job: str,
    contenders: Mapping[str, Callable[[], Any]],
    digest: Callable[[str, Any], object],
    *,
    rounds: int = 3,
    before: Callable[[], None] | None = None,
    enough_seconds: float = math.inf,
) -> list[Row]:
    """The best time of each contender, taking turns. Ours goes first.

    Outside the timing, `before` runs ahead of each turn, and `digest(contender, result)` must be the same for
    all. It may return None for a contender that makes no comparable result, such as a baseline. No round
    starts once the turns have taken `enough_seconds`.
    """
    usages: dict[str, list[Usage]] = {name: [] for name in contenders}
    digests = {}
    for number in range(rounds):
        if sum(usage.seconds for each in usages.values() for usage in each) > enough_seconds:
            break
        for name, contender in contenders.items():
            if before:
                before()
            gc.collect()
            start, cpu = time.perf_counter(), time.process_time()
            result = contender()
            inside = Usage(time.perf_counter() - start, time.process_time() - cpu, 0)
            usages[name].append(result if isinstance(result, Usage) else inside)
            if number == 0 and (found := digest(name, result)) is not None:
                digests[name] = found
            del result
    ours = next(iter(contenders))
    if different := [name for name, found in digests.items() if found != digests[ours]]:
        raise AssertionError(f"{job}: {different} did not get the same result as {ours}")
    return [
        Row(
            job,
            name,
            min(each).seconds,
            min(each).cpu,
            max(usage.peak for usage in each) or None,
        )
        for name, each in usages.items()
    ]


def touch_free_memory(nbytes: int) -> None:
    """A virtual machine gives idle memory back to its host, and whoever touches it next pays for that."""
    with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(len(range(0, nbytes, 4096)))


def by_job(rows: Sequence[Row]) -> Iterator[list[Row]]:
    return (list(group) for _, group in groupby(rows, lambda row: row.job))


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table, without the columns that are empty."""
    columns = [column for column in zip(header, ["---"] * len(header), *rows) if any(column[2:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns))


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g}" if seconds < 100 else f"{seconds:.0f}"


def table(rows: Sequence[Row]) -> str:
    """A line for each row."""
    lines = [
        [
            row.job if row is group[0] else "",
            row.contender,
            _seconds(row.seconds),
            "" if row is group[0] else f"{row.seconds / group[0].seconds:.2f}",
            f"{row.cpu:.2f}" if row.cpu else "",
            f"{row.peak / 1e6:.0f}" if row.peak else "",
            row.note,
        ]
        for group in by_job(rows)
        for row in group
    ]
    return _markdown(["Job", "Contender", "Seconds", "Ratio", "CPU s", "Peak MB", "Note"], lines)


def _span(values: Iterable[float], spell: Callable[[float], str]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(spell, ordered[:1] + ordered[-1:])))


def ranges(rows: Sequence[Row]) -> str:
    """A line for all the jobs that start with the same word and have the same peer."""
    alike: dict[tuple[str, str], list[list[Row]]] = {}
    for group in by_job(rows):
        alike.setdefault((group[0].job.split()[0], group[1].contender if group[1:] else ""), []).append(group)
    lines = [
        [
            f"{word}, {len(groups)} kinds" if groups[1:] else groups[0][0].job,
            _span((group[0].seconds for group in groups), _seconds),
            peer,
            _span((group[1].seconds / group[0].seconds for group in groups if peer), "{:.2f}".format),
        ]
        for (word, peer), groups in alike.items()
    ]
    return _markdown(["Job", "ckptio's seconds", "Peer", "Ratio"], lines)


def worst_first(rows: Sequence[Row]) -> str:
    """A line for each job with its one peer, in the order given."""
    lines = [
        [
            f"{peer.seconds / ours.seconds:.2g}",
            f"{peer.target:g}" if peer.target else "",
            "missed" if peer.seconds / ours.seconds < (peer.target or 0) else "",
            ours.job,
            _seconds(ours.seconds),
            peer.contender,
        ]
        for ours, peer in by_job(rows)
    ]
    return _markdown(["Ratio", "Target", "Missed", "Job", "ckptio's seconds", "Peer"], lines)


def arguments(description: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmarks work")
    parser.add_argument("--data", type=Path, help="keep the generated data in this folder, for the next run")
    return parser


@contextmanager
def data_folder(kept: Path | None, tiny: bool) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ckptio-benchmarks-") as temporary:
        folder = (kept or Path(temporary)).resolve() / ("tiny" if tiny else "full")
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def main(run: Benchmark) -> None:
    """The command line of a single benchmark."""
    given = arguments().parse_args()
    with data_folder(given.data, given.tiny) as data:
        print(table(run(data, given.tiny)))
