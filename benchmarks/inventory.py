"""Looking after a bucket over the shaped link: `scan`, and a bulk run that has nothing to do.

The run is compared with one that plans every job, as a recipe makes it do.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

import ckptio
from benchmarks.harness import Row, main
from benchmarks.servers import minio, shaped
from ckptio._core import watch
from tests.support.servers import S3, Bucket

if TYPE_CHECKING:
    from benchmarks.bulk_repos import Repo

# Each model then has 307 kB, which is more than the first read of a header takes.
_WIDTH = 40
_SAMPLE = 100


class Stock(NamedTuple):
    source: Bucket
    dest: Bucket
    repos: "list[Repo]"


def unchanged(model: ckptio.Checkpoint) -> ckptio.Checkpoint:
    return model


def _scan(job: str, link: S3, stock: Stock) -> Row:
    start, cpu = time.perf_counter(), time.process_time()
    with watch.watching() as counts:
        table = ckptio.scan(stock.source.url(), storage_options=link.options)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    expected = {stock.source.url(repo.source): "broken" if repo.cause else "ok" for repo in stock.repos}
    assert dict(zip(table["source"].to_pylist(), table["status"].to_pylist())) == expected
    note = f"{counts.requests / len(stock.repos):.1f} requests a repo"
    return Row(job, f"ckptio.scan, {len(stock.repos):,} repos", seconds, cpu, note=note)


def _loop(job: str, link: S3, stock: Stock) -> Row:
    """It is spared the listing that would find the repos."""
    sample, start = [repo for repo in stock.repos if not repo.cause][:_SAMPLE], time.perf_counter()
    for repo in sample:
        with ckptio.open(stock.source.url(repo.source), storage_options=link.options) as model:
            assert len(model) >= len(repo.digests)
            assert repo.source != repo.dest or model.config is None or "model_type" in model.config
    seconds = (time.perf_counter() - start) * len(stock.repos) / len(sample)
    return Row(job, "a loop of ckptio.open", seconds, note=f"scaled up from {len(sample)} repos")


def _bulk(link: S3, stock: Stock, *flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "ckptio", "bulk", stock.source.url(), stock.dest.url(), "--json"]
    done = subprocess.run(
        [*command, "--subtree", "auto", *flags],
        env=os.environ | link.env,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode in (0, 1), done.stderr[-4000:]
    summary: dict[str, Any] = json.loads(done.stdout)
    assert summary["failed"] == sum(bool(repo.cause) for repo in stock.repos), done.stdout[-4000:]
    return summary


def _rerun(job: str, name: str, link: S3, stock: Stock, *flags: str) -> Row:
    def sent() -> int:
        return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)

    before, start = sent(), time.perf_counter()
    summary = _bulk(link, stock, *flags)
    # Each byte crosses the loopback twice: to the relay, and from it.
    seconds, each = time.perf_counter() - start, (sent() - before) / 2 / len(stock.repos)
    assert summary["converted"] == summary["bytes"] == 0
    return Row(
        job, f"{name}, {len(stock.repos):,} repos", seconds, note=f"{each / 1e3:.1f} kB a repo on the wire"
    )


def run(data: Path, tiny: bool) -> list[Row]:
    from benchmarks.bulk_repos import fill

    with minio(data) as server, shaped(server) as far:
        stocks = []
        for count in (18, 12) if tiny else (2000, 200):
            source = server.new_bucket()
            stocks.append(Stock(source, server.new_bucket(), fill(source, count, _WIDTH, broken=True)))
        large, small = stocks
        job = f"Scan: {len(large.repos):,} mixed repos, shaped link"
        _scan(job, server, small)  # This pays for the imports.
        rows = [_scan(job, far, large), _loop(job, far, large), _scan(job, far, small)]
        for stock in stocks:
            _bulk(server, stock)
        job = f"Bulk with nothing to do: {len(large.repos):,} mixed repos, shaped link"
        rows.append(_rerun(job, "ckptio", far, large))
        rows.append(_rerun(job, "planning every job", far, large, "--recipe", f"{__spec__.name}:unchanged"))
        return [*rows, _rerun(job, "ckptio", far, small)]


if __name__ == "__main__":
    main(run)
