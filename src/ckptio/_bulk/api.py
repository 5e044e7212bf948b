"""`ckptio.convert_many`."""

import os
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any

import cloudpickle

from ckptio._bulk.driver import Driver
from ckptio._bulk.engine import Engine, default_workers
from ckptio._bulk.jobs import absolute, vetted
from ckptio._bulk.processes import Processes, check_platform
from ckptio._bulk.steps import Shared
from ckptio._convert.api import check_options, takes_the_options_of_plan
from ckptio._convert.report import Report
from ckptio._model.errors import ArgumentError
from ckptio._model.sizes import parse_size
from ckptio._storage.urls import Url
from ckptio._stream.progress import Progress, metered


def check_workers(workers: int | None) -> None:
    if workers is not None and not workers >= 1:
        raise ArgumentError(f"workers is a count of 1 or more, not {workers}")


def check_engine(name: str) -> None:
    if name not in ("local", "ray"):
        raise ArgumentError(f"the engine is 'local' or 'ray', not {name!r}")


def engine_named(name: str, workers: int | None, memory: int, address: str | None) -> Callable[[], Engine]:
    check_workers(workers)
    check_engine(name)
    if name == "ray":
        from ckptio._bulk.cluster import Cluster

        return partial(Cluster, workers, memory, address)
    if address:
        raise ArgumentError("--address names a Ray cluster: give --engine ray (engine='ray') too")
    check_platform()
    return partial(Processes, workers or default_workers(memory))


@takes_the_options_of_plan
def convert_many(
    jobs: Iterable[tuple[Url, Url]],
    *,
    workers: int | None = None,
    engine: str = "local",
    address: str | None = None,
    memory: int | str = "512MiB",
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress = None,
    **options: Any,
) -> Generator[Report, None, None]:
    """Convert many checkpoints in other processes, and yield each one's report as it ends.

    The work happens as you iterate, and stops when you close the iterator. A job that fails is reported, and
    raises nothing.

    Args:
        jobs: Pairs of a source and a destination.
        workers: How many processes to use. By default, what the cores and the memory allow.
        engine, address: "local"; or "ray", with the address of a cluster if it is not the default one.
        memory: The most tensor data that each worker holds at a time.
        overwrite: Replace whatever else is at a destination.
        update: Replace only what ckptio itself wrote there, from another source or with other options.
        dry_run: Plan each job, and write nothing.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

    >>> jobs = [("model", "out/a"), ("tuned", "out/b")]
    >>> [report.status for report in ckptio.convert_many(jobs, workers=1, cast="bfloat16")]
    ['converted', 'converted']
    """
    budget = parse_size(memory)
    start = engine_named(engine, workers, budget, address)
    options["memory"] = budget
    check_options(**options)
    for name in ("adapter", "files_from"):
        if isinstance(options.get(name), str | os.PathLike):
            options[name] = absolute(os.fspath(options[name]))
    try:
        shared = cloudpickle.dumps(Shared(options, budget, overwrite, dry_run))
    except Exception as error:
        raise ArgumentError(f"the options cannot be sent to the workers: {error}") from None
    sound, refused = vetted(jobs)

    def reports() -> Generator[Report, None, None]:
        yield from refused
        if not sound:
            return
        started = start()
        try:
            with metered(False if dry_run else progress, "converting", 0) as meter:
                yield from Driver(sound, started, shared, budget, meter).reports()
        finally:
            started.cancel()

    return reports()
