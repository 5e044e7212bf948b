"""Bulk runs on local processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file, save_file

import ckptio
from support.values import assert_same, files_in, random_arrays


def make_repos(root, count, tensors=4):
    for number in range(count):
        (root / f"in/r{number}").mkdir(parents=True)
        save_file(random_arrays(tensors, seed=number), root / f"in/r{number}/model.safetensors")
        (root / f"in/r{number}/config.json").write_text("{}")
    return [(root / f"in/r{number}", root / f"out/r{number}") for number in range(count)]


def assert_converted(source, dest):
    written = {name: each for file in dest.glob("*.safetensors") for name, each in load_file(file).items()}
    assert_same(written, load_file(source / "model.safetensors"))
    assert (dest / "config.json").read_text() == "{}"
    assert not list(dest.rglob("*partial"))


def statuses(reports):
    return Counter(report.status for report in reports)


def test_the_command_reports_skips_and_resumes(tmp_path, cli):
    jobs = make_repos(tmp_path, 5)
    (tmp_path / "in/cut\x1b.pt").write_bytes(b"PK\3\4" + bytes(100))
    command = ["bulk", tmp_path / "in", tmp_path / "out", "--max-shard-size", "1KiB", "--workers", 2]

    dry = json.loads(cli(*command, "--dry-run", "--json").stdout)
    assert (dry["planned"], dry["failed"]) == (5, 1)
    assert not (tmp_path / "out").exists()

    first = cli(*command, "--report", tmp_path / "report.jsonl")
    assert first.returncode == 1
    assert r"cut\x1b.pt" in first.stdout
    assert "6 jobs: 5 converted, 0 skipped, 1 failed" in first.stdout
    rows = {
        row["source"]: row for row in map(json.loads, (tmp_path / "report.jsonl").read_text().splitlines())
    }
    assert "zip" in rows[f"{tmp_path}/in/cut\x1b.pt"]["error"]
    for source, dest in jobs:
        assert_converted(source, dest)
        row = rows[str(source)]
        assert (row["dest"], row["status"], row["error"]) == (str(dest), "converted", None)
        assert row["bytes"] == sum(map(len, files_in(dest).values()))
    assert dry["bytes"] == sum(row["bytes"] for row in rows.values())

    (tmp_path / "in/cut\x1b.pt").unlink()
    lost = tmp_path / "out/r1/model-00002-of-00002.safetensors"
    lost.unlink()
    assert cli(*command, "--report", tmp_path / "report.parquet").returncode == 0
    table = pq.read_table(tmp_path / "report.parquet").sort_by("source")
    assert table.column_names == list(row)
    assert table["status"].to_pylist() == ["skipped", "converted", "skipped", "skipped", "skipped"]
    assert lost.stat().st_size <= sum(table["bytes"].to_pylist()) < 2 * lost.stat().st_size
    assert_converted(*jobs[1])


def test_a_jobs_file_with_several_kinds_of_storage(tmp_path, cli, bucket, web):
    (first, _), _ = make_repos(tmp_path, 2)
    jobs = [
        {"source": bucket.upload(first, "in"), "dest": bucket.url("out")},
        {"source": web.url("in/r1/model.safetensors?signature=hush"), "dest": f"{tmp_path}/one.safetensors"},
        {"source": web.url("absent.pt?signature=hush"), "dest": f"{tmp_path}/absent"},
    ]
    listed = bucket.put("jobs.jsonl", "\n".join(map(json.dumps, jobs)).encode())
    done = cli("bulk", "--jobs", listed, "--report", bucket.url("r.jsonl"), "--workers", 1, env=bucket.s3.env)
    assert "2 converted, 0 skipped, 1 failed" in done.stdout
    assert_converted(first, bucket.download("out", tmp_path / "copy"))
    assert_same(load_file(tmp_path / "one.safetensors"), random_arrays(seed=1))
    assert len(bucket.get("r.jsonl").splitlines()) == 3
    assert "hush" not in done.stdout + done.stderr + bucket.get("r.jsonl").decode()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in"], "give either"),
        (["in", "out", "--report", "report.csv"], ".jsonl or .parquet"),
        (["in", "out", "--report", "in/r0/config.json/r.jsonl"], "cannot write"),
        (["--jobs", "r.jsonl", "--report", "./r.jsonl"], "replace the list of jobs"),
    ],
)
def test_a_run_that_cannot_start_exits_with_2(tmp_path, cli, monkeypatch, arguments, message):
    make_repos(tmp_path, 1)
    monkeypatch.chdir(tmp_path)
    done = cli("bulk", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_script_needs_no_guard_and_may_define_its_recipe(tmp_path):
    make_repos(tmp_path, 2)
    script = """
import ckptio, numpy
print("started")
extra = {"added": numpy.arange(3)}
recipe = lambda model: print("planning") or ckptio.Checkpoint({**model, **extra})
jobs = [(f"in/r{number}", f"out/r{number}") for number in range(2)]
for report in sorted(ckptio.convert_many(jobs, workers=1, recipe=recipe), key=lambda report: report.source):
    print(report.source, report.status, len(ckptio.open(report.dest)))
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "started\nin/r0 converted 5\nin/r1 converted 5\n", done.stderr


def on_commit(action):
    """A recipe that makes its worker call `action` with each file's path, just before the file appears."""

    def recipe(model):
        from ckptio._storage.local import LocalSink

        commit = LocalSink.__dict__.get("unwatched", LocalSink.commit)
        LocalSink.unwatched = commit
        LocalSink.commit = lambda sink, *args, **kwargs: action(sink._path) or commit(sink, *args, **kwargs)
        return model

    return recipe


@pytest.mark.parametrize(
    "victim", ["r1/.ckptio/model.safetensors.run", "r1/model-00002", "r1/model.safetensors.ind"]
)
def test_a_killed_worker_costs_no_job(tmp_path, victim):
    jobs, killed = make_repos(tmp_path, 4), tmp_path / "killed"

    def die_once(path):
        if victim in path and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    reports = list(ckptio.convert_many(jobs, workers=1, max_shard_size="1KiB", recipe=on_commit(die_once)))
    assert killed.exists()
    assert statuses(reports) == {"converted": 4}
    for job in jobs:
        assert_converted(*job)


def test_a_job_that_always_kills_its_worker_fails_alone(tmp_path):
    jobs = make_repos(tmp_path, 6)

    def recipe(model):
        if model.url.endswith("r2"):
            os.kill(os.getpid(), signal.SIGKILL)
        return sys.exit(3) if model.url.endswith("r3") else model

    errors = {r.source[-2:]: r.error for r in ckptio.convert_many(jobs, workers=2, recipe=recipe) if r.error}
    assert sorted(errors) == ["r2", "r3"]
    assert "its worker died 4 times (signal 9" in errors["r2"]
    for job in jobs[:2] + jobs[4:]:
        assert_converted(*job)


def test_a_failed_shard_fails_its_job_alone_and_publishes_nothing(tmp_path):
    jobs, seen = make_repos(tmp_path, 3, tensors=12), []

    def change_the_source(path):
        if path.endswith("r0/.ckptio/model.safetensors.run.json"):
            os.truncate(jobs[0][0] / "model.safetensors", 10)

    options = {"recipe": on_commit(change_the_source), "progress": lambda *counts: seen.append(counts)}
    reports = list(ckptio.convert_many(jobs, workers=1, max_shard_size=512, memory="32MiB", **options))
    assert statuses(reports) == {"converted": 2, "failed": 1}
    assert "cut short" in next(report.error for report in reports if report.error)
    assert list(files_in(jobs[0][1])) == []
    assert seen[-1] == (3 * 12 * 512,) * 2


def test_one_model_spreads_over_the_workers(tmp_path, monkeypatch):
    (job,) = make_repos(tmp_path, 1, tensors=6)
    watcher = """
import os, sys
def note(event, args):
    if event == "os.rename" and args[1].endswith(".safetensors"):
        open(os.path.join(os.path.dirname(__file__), f"writer{os.getpid()}"), "w").close()
sys.addaudithook(note)
"""
    (tmp_path / "sitecustomize.py").write_text(watcher)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert statuses(ckptio.convert_many([job], workers=3, max_shard_size=512)) == {"converted": 1}
    assert len(list(tmp_path.glob("writer*"))) == 3
    assert_converted(*job)


def test_work_in_flight_is_bounded_and_closing_stops_it(tmp_path):
    ((source, _),) = make_repos(tmp_path, 1)
    before = set(psutil.Process().children())
    reports = ckptio.convert_many(
        ((source, tmp_path / f"out/{n}") for n in range(2000)), workers=1, fsync=False
    )
    assert next(reports).status == "converted"
    assert len(set(psutil.Process().children()) - before) == 1
    reports.close()
    assert set(psutil.Process().children()) == before
    assert len(os.listdir(tmp_path / "out")) < 100


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_driver_leaves_no_worker_and_can_resume(tmp_path, stop):
    jobs = make_repos(tmp_path, 3)
    stuck = """
from ckptio._core.workers import pause
def recipe(model):
    open("stuck", "w").close()
    pause(600)
"""
    (tmp_path / "stuck.py").write_text(stuck)
    command = [sys.executable, "-m", "ckptio", "bulk", "in", "out", "--workers", "1"]
    with subprocess.Popen(
        [*command, "--recipe", "stuck:recipe", "--json", "--report", "r.jsonl"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as driver:
        while not (tmp_path / "stuck").exists():
            assert driver.poll() is None
            time.sleep(0.05)
        driver.send_signal(stop)
        # The workers hold the pipe too, so it ends only when they have.
        printed, said = driver.communicate(timeout=120)
    assert b"Traceback" not in said
    rows = list(map(json.loads, (tmp_path / "r.jsonl").read_text().splitlines()))
    assert [(row["error_type"], row["retryable"]) for row in rows] == [("Interrupted", True)] * 3
    if stop == signal.SIGTERM:
        assert json.loads(printed)["jobs"] == rows
        assert b"the same command goes on" in said
    assert driver.returncode not in (0, 1)
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_converted(*jobs[2])


@pytest.mark.heavy
def test_the_example_in_the_docs_runs_in_a_notebook(tmp_path):
    import nbclient
    import nbformat

    page = (Path(__file__).parents[2] / "docs/bulk.md").read_text()
    (tmp_path / "runs/7").mkdir(parents=True)
    save_file({"module.w": random_arrays()["layers.0.weight"]}, tmp_path / "runs/7/last.ckpt")
    cell = nbformat.v4.new_code_cell("".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path, timeout=600, startup_timeout=600)
    printed = "".join(output.get("text", "") for output in cell.outputs)
    assert "runs/7/last.ckpt converted" in printed
    assert "runs/8/last.ckpt failed" in printed
    for output in ("exports/7", "converted/7/last"):
        assert list(load_file(tmp_path / output / "model.safetensors")) == ["w"]
