"""`ckptio.bulk`, `ckptio.convert_many` and `ckptio.scan`."""

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ckptio._addresses.owners import assign, assigned, takes, with_scheme
from ckptio._api.options import parsed, takes_options
from ckptio._bulk.batch import Batch
from ckptio._bulk.choice import Choice
from ckptio._bulk.job_lines import read_jobs
from ckptio._bulk.jobs import assigned_to, identity, vetted
from ckptio._bulk.mirror import Mirror, find_jobs
from ckptio._bulk.result import BulkReport
from ckptio._core.errors import ArgumentError, Error, blaming
from ckptio._core.limits import Limits
from ckptio._core.notes import warn_of
from ckptio._core.options import as_texts
from ckptio._core.progress import Progress
from ckptio._core.sizes import parse_duration
from ckptio._records import rows
from ckptio._records.report import Report
from ckptio._storage.urls import StorageOptions, Url, or_filesystem

if TYPE_CHECKING:
    import pyarrow as pa

Jobs = Iterable[tuple[Url, Url] | Mapping[str, Any]]


@takes_options()
def bulk(
    source: Url | None = None,
    dest: Url | None = None,
    *,
    jobs: Url | Jobs | None = None,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    latest: bool = False,
    min_age: float | str | timedelta | None = None,
    report: Url | None = None,
    workers: int | None = None,
    engine: str = "local",
    address: str | None = None,
    progress: Progress = None,
    on_change: Callable[[BulkReport], object] | None = None,
    **options: Any,
) -> BulkReport:
    """Convert every repo under a prefix, in other processes. A job that fails raises nothing.

    Args:
        source, dest: The prefix to search, and the one to mirror it under.
        jobs: In place of those, a file of JSON Lines, or the jobs as `convert_many` takes them.
        only, skip: Globs of the paths under the prefix to convert, and to leave.
        latest: Of a run with no final model, convert only the highest-numbered step.
        min_age: Pass over the repos with a file younger than this: seconds, or text such as "15m" or "2h".
        report: A .jsonl or .parquet file that gets a row for each job, even if the run is interrupted.
        workers, engine, address, progress: As for `convert_many`.
        on_change: Called with the result so far, once the jobs are known and after each one ends.

    >>> [job.status for job in ckptio.bulk(".", "out", only=["model", "tuned"], workers=1).jobs]
    ['converted', 'converted']
    """
    # All that can be checked comes first, since a typing error must not wait for a long listing.
    settings = parsed(options, in_bulk=True)
    typed = source
    source, dest = with_scheme(source, settings.source_options), with_scheme(dest, settings.dest_options)
    with blaming("min_age"):
        seconds = 0 if min_age is None else parse_duration(min_age)
    choice = Choice(as_texts(only), as_texts(skip), latest, seconds)
    file = os.fspath(jobs) if isinstance(jobs, str | os.PathLike) else None
    if (source is None) != (dest is None) or (source is None) == (jobs is None):
        raise ArgumentError("give either SRC_PREFIX and DEST_PREFIX, or --jobs FILE")
    if jobs is not None and any(choice):
        raise ArgumentError(
            "--only, --skip, --latest and --min-age choose under a prefix: with --jobs, edit the list"
        )
    with blaming("report", Error):
        if report and file and identity(file) == identity(os.fspath(report)):
            raise ArgumentError("the report would replace the list of jobs: give it another name")
    with blaming("jobs", Error):
        storage = settings.source_options if file and takes(file, settings.source_options) else None
        listed: Any = jobs if file is None else read_jobs(file, storage)
        own = vetted(filter(rows.is_job, listed or ()), options=settings)
    if jobs is None:
        settings = assigned(settings, [source, typed], [dest], outputs=[report])
    else:
        settings = assigned_to(own, settings, file, report)
    batch = Batch(settings, workers, engine, address)
    with blaming("report", Error):
        location = rows.checked_location(report, batch.options.dest_options) if report else None
    if source is not None and dest is not None:
        found = find_jobs(os.fspath(source), os.fspath(dest), batch.options, choice)
    else:
        found = Mirror(own, BulkReport(len(own)))
    return batch.run(found, location, progress, on_change or id)


@takes_options()
def convert_many(
    jobs: Jobs,
    *,
    workers: int | None = None,
    engine: str = "local",
    address: str | None = None,
    progress: Progress = None,
    **options: Any,
) -> Generator[Report, None, None]:
    """Convert many checkpoints in other processes, and yield each one's report as it ends.

    The work happens as you iterate, and stops when you close the iterator. A job that fails is reported, and
    raises nothing.

    Args:
        jobs: Pairs of a source and a destination, or dicts with `source`, `dest` and options of their own.
        workers: How many processes to use, each with `memory` to itself. By default, what the machine allows.
        engine, address: "local"; or "ray", with the address of a cluster if it is not the default one.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

    >>> jobs = [("model", "out/a"), ("tuned", "out/b")]
    >>> [report.status for report in ckptio.convert_many(jobs, workers=1, cast="bfloat16")]
    ['converted', 'converted']
    """
    settings = parsed(options, in_bulk=True)
    listed = vetted(filter(rows.is_job, jobs), options=settings)
    batch = Batch(assigned_to(listed, settings), workers, engine, address)
    batch.check(listed)

    def reports() -> Generator[Report, None, None]:
        with closing(batch.reports(listed, progress)) as ended:
            yield from (report for _, report in ended)

    return reports()


def scan(
    prefix: Url,
    *,
    only: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    report: Url | None = None,
    storage_options: StorageOptions | None = None,
    filesystem: Any = None,
    limits: Limits | None = None,
) -> "pa.Table":
    """A row for each repo or loose checkpoint under a prefix, from listings and headers alone.

    A repo that is broken, or in a format that ckptio does not read, is a row with its cause.

    Args:
        prefix: A folder, or a URL such as `s3://bucket/models`.
        only, skip: Globs of the paths under the prefix to list, and to leave.
        report: A .jsonl or .parquet file that gets the rows too.
        storage_options: The credentials and settings of the store, as fsspec spells them.
        filesystem: A ready fsspec or pyarrow filesystem, in place of `storage_options`.
        limits: Caps on what a file or a server may ask of ckptio.

    >>> ckptio.scan("model").select(["kind", "format", "tensors", "status"]).to_pylist()
    [{'kind': 'model', 'format': 'safetensors', 'tensors': 2, 'status': 'ok'}]
    """
    from ckptio._bulk.inventory import COLUMNS, inventory
    from ckptio._explore.marking import marked

    storage_options = or_filesystem(storage_options, filesystem)
    prefix = with_scheme(prefix, storage_options)
    storage_options = assign(storage_options, [prefix], [report])
    with blaming("report", Error):
        location = rows.checked_location(report, storage_options) if report else None
    found, notes = inventory(prefix, storage_options, limits, Choice(as_texts(only), as_texts(skip)))
    warn_of(notes)
    if location:
        rows.save(found, location, COLUMNS)
    return marked(rows.as_table(found, COLUMNS), "scan")
