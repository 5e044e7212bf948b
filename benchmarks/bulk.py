"""`ckptio bulk` on a bucket of mixed repos in MinIO, some of them broken, with a worker killed on the way.

It all runs in a network namespace with loopback alone. Where none can be made, Ray is left out.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from benchmarks.harness import Row, main, touch_free_memory
from benchmarks.servers import minio, shaped
from tests.support.isolation import assert_isolated, can_isolate, run_isolated
from tests.support.servers import S3, Bucket

if TYPE_CHECKING:
    from benchmarks.bulk_repos import Repo

# The command line, followed by the CPU time and the peak memory of that one process.
_DRIVER = """
import atexit, json, time
peak = lambda: 1024 * int(next(x for x in open("/proc/self/status") if "VmHWM" in x).split()[1])
atexit.register(lambda: print(json.dumps([time.process_time(), peak()])))
from ckptio._cli.main import main
main()
"""
_LOOP = "download, torch.load, save, upload"


class Outcome(NamedTuple):
    seconds: float
    driver_cpu: float
    driver_peak: int
    summary: dict[str, Any]


def _kill_a_worker(driver: subprocess.Popen[str], dest: Bucket) -> None:
    """Once there is some output, so that the worker dies in the middle of it."""
    while driver.poll() is None:
        if dest.s3.client.list_objects_v2(Bucket=dest.name, MaxKeys=1)["KeyCount"]:
            for child in psutil.Process(driver.pid).children(recursive=True):
                with suppress(psutil.Error):
                    title = " ".join(child.cmdline())
                    if "bulk.processes" in title or title.startswith("ray::ckptio"):
                        return child.kill()
        time.sleep(0.05)
    raise AssertionError("the run ended before a worker could be killed")


def _bulk(link: S3, source: Bucket, dest: Bucket, engine: str, *, kill: bool = False) -> Outcome:
    command = [sys.executable, "-c", _DRIVER, "bulk", source.url(), dest.url(), "--subtree", "auto", "--json"]
    env = psutil.Process().environ() | link.env
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen([*command, "--engine", engine], env=env, stdout=out, stderr=errors) as driver:
            if kill:
                _kill_a_worker(driver, dest)
        seconds = time.perf_counter() - start
        out.seek(0), errors.seek(0)
        *summary, usage = map(json.loads, out)
        if not summary or driver.returncode != bool(summary[0]["failed"]):
            raise AssertionError(f"ckptio bulk exited with {driver.returncode}: {errors.read()[-4000:]}")
    return Outcome(seconds, *usage, *summary)


def _check_report(outcome: Outcome, source: Bucket, repos: "list[Repo]", status: str) -> None:
    rows = {row["source"]: row for row in outcome.summary["jobs"]}
    assert len(rows) == len(outcome.summary["jobs"]) == len(repos)
    for repo in repos:
        row = rows[source.url(repo.source)]
        assert row["status"] == ("failed" if repo.cause else status), row
        assert not repo.cause or repo.cause in row["error"], row


def _objects(bucket: Bucket) -> list[dict[str, Any]]:
    pages = bucket.s3.client.get_paginator("list_objects_v2").paginate(Bucket=bucket.name)
    return [each for page in pages for each in page.get("Contents", [])]


def _empty(bucket: Bucket) -> None:
    for each in _objects(bucket):
        bucket.s3.client.delete_object(Bucket=bucket.name, Key=each["Key"])


def _loopback_bytes() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def _settle(repos: "list[Repo]") -> None:
    """So that a contender pays neither for earlier writes nor for the memory that caches its own."""
    os.sync()
    touch_free_memory(sum(repo.nbytes for repo in repos) * 3 // 2)


def _convert_twice(job: str, link: S3, source: Bucket, repos: "list[Repo]", engine: str) -> tuple[Row, Row]:
    from benchmarks.bulk_repos import check

    dest, broken = source.s3.new_bucket(), sum(bool(repo.cause) for repo in repos)
    _settle(repos)
    first = _bulk(link, source, dest, engine, kill=True)
    _check_report(first, source, repos, "converted")
    check(dest, repos)
    assert not dest.open_uploads()
    before, traffic = _objects(dest), _loopback_bytes()
    second = _bulk(link, source, dest, engine)
    traffic = (_loopback_bytes() - traffic) / (1 if link is source.s3 else 2)
    _check_report(second, source, repos, "skipped")
    assert second.summary["bytes"] == 0 and _objects(dest) == before
    _empty(dest)
    name, said = (
        f"ckptio, {engine} engine",
        f"one worker killed; {len(repos) - broken} bit-equal, {broken} reported",
    )
    return (
        Row(job, name, first.seconds, note=said),
        Row(
            f"{job}, run again",
            name,
            second.seconds,
            note=f"nothing written; {traffic / 1e6:.0f} MB on the wire",
        ),
    )


def _compare(job: str, link: S3, source: Bucket, repos: "list[Repo]", engines: list[str]) -> list[Row]:
    from benchmarks.bulk_repos import check, convert_in_a_loop

    firsts, seconds = zip(*(_convert_twice(job, link, source, repos, engine) for engine in engines))
    _settle(repos)
    dest, start = source.s3.new_bucket(), time.perf_counter()
    convert_in_a_loop(Bucket(link, source.name), dest, repos)
    loop = Row(job, _LOOP, time.perf_counter() - start, note="without importing torch")
    check(dest, repos)
    _empty(dest)
    return [*firsts, loop, *seconds]


def _scaling(server: S3, counts: tuple[int, int]) -> list[Row]:
    from benchmarks.bulk_repos import fill

    rows = []
    for count in counts:
        source = server.new_bucket()
        repos = fill(source, count, 4, broken=False)
        outcome = _bulk(server, source, server.new_bucket(), "local")
        _check_report(outcome, source, repos, "converted")
        cpu, note = outcome.driver_cpu, f"the whole run took {outcome.seconds:.1f} s"
        job = "Bulk: the driver's CPU time for each 100 tiny repos, direct link"
        rows.append(Row(job, f"{count:,} repos", cpu * 100 / count, cpu, outcome.driver_peak, note))
    large, small = rows
    assert large.peak and small.peak and large.peak / counts[0] <= small.peak / counts[1]
    return rows


def _measure(data: Path, tiny: bool, engines: list[str]) -> list[Row]:
    from benchmarks.bulk_repos import fill

    if "ray" in engines:
        assert_isolated()
    with minio(data) as server, shaped(server) as far:
        source = server.new_bucket()
        repos = fill(source, 18 if tiny else 200, 32 if tiny else 384, broken=True)
        job = f"Bulk: {len(repos)} mixed repos, {sum(repo.nbytes for repo in repos) / 1e9:.2g} GB"
        rows = _compare(f"{job}, shaped link", far, source, repos, engines)
        if not tiny:
            rows += _compare(f"{job}, direct link", server, source, repos, ["local"])
        return rows + _scaling(server, (20, 2) if tiny else (2000, 200))


def run(data: Path, tiny: bool) -> list[Row]:
    if not can_isolate():
        return _measure(data, tiny, ["local"])
    done = run_isolated(
        "-m", "benchmarks.bulk", "--isolated", data, int(tiny), stdout=subprocess.PIPE, check=True
    )
    return [Row(**fields) for fields in json.loads(done.stdout)]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--isolated"]:
        measured = _measure(Path(sys.argv[2]), sys.argv[3] == "1", ["local", "ray"])
        print(json.dumps(list(map(asdict, measured))))
    else:
        main(run)
