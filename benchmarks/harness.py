"""Racing contenders against each other."""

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
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import Row as Row, each_job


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
        print(each_job(run(data, given.tiny)))
