"""`ckptio.convert_many`."""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any

import cloudpickle

from ckptio._convert.api import check_options
from ckptio._convert.bulk.driver import Driver
from ckptio._convert.bulk.engine import Engine
from ckptio._convert.bulk.jobs import vetted
from ckptio._convert.bulk.processes import Processes
from ckptio._convert.bulk.steps import Shared
from ckptio._convert.report import Report
from ckptio._model.errors import ArgumentError
from ckptio._model.sizes import parse_size
from ckptio._storage.urls import Url
from ckptio._stream.progress import Progress, metered


def engine_named(name: str, workers: int | None, memory: int, address: str | None) -> Callable[[], Engine]:
    if workers is not None and workers < 1:
        raise ArgumentError(f"workers is a count of 1 or more, not {workers}")
    if name == "ray":
        from ckptio._convert.bulk.cluster import Cluster

        return partial(Cluster, workers, memory, address)
    if name != "local":
        raise ArgumentError(f"the engine is 'local' or 'ray', not {name!r}")
    if address:
        raise ArgumentError("an address names a Ray cluster: give --engine ray (engine='ray') too")
    return partial(Processes, workers)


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
    """Convert each `(source, dest)` pair, and yield its report as it ends. It takes the options of `plan`.

    The work happens as you iterate, and stops when you close the iterator. A job that fails is reported, and
    raises nothing. `memory` is for each worker.
    """
    budget = parse_size(memory)
    start = engine_named(engine, workers, budget, address)
    options["memory"] = budget
    check_options(**options)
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
