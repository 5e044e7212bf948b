"""What each release stored still runs, resumes and verifies, and unchanged work is skipped."""

import json
import os
import shutil

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import ckptio
from released.work import BULK_RUNS, DATA, INTERRUPTED, WORK, plan, served_sources
from support.values import assert_same, files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", autouse=True)
def _sources():
    with served_sources():
        yield


def stored_plan(name, dest):
    return ckptio.Plan.from_json((DATA / f"{name}.json").read_text().replace("DEST", str(dest)))


@pytest.mark.parametrize("name", WORK)
def test_a_stored_plan_writes_the_same_tensors(name, tmp_path):
    stored_plan(name, tmp_path).run()
    assert_same(ckptio.open(tmp_path), ckptio.open(DATA / name))


@pytest.mark.parametrize("planner", [plan, stored_plan])
@pytest.mark.parametrize("name", WORK)
def test_finished_work_is_skipped(name, tmp_path, planner):
    out = shutil.copytree(DATA / name, tmp_path / "out")
    result = ckptio.verify(out, deep=True)
    assert result.ok and not result.unchecked
    assert planner(name, out).run().status == "skipped"
    assert files_in(out) == files_in(DATA / name)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_run_resumes(name, tmp_path):
    out = shutil.copytree(DATA / INTERRUPTED[name], tmp_path / "out")
    before = {path: path.stat().st_ino for path in out.glob("*.safetensors")}
    assert before and not ckptio.verify(out).ok
    assert plan(name, out).run().status == "converted"
    assert files_in(out) == files_in(DATA / name)
    assert before == {path: path.stat().st_ino for path in before}


def test_a_stored_switch_is_finished_without_its_source(tmp_path):
    out = shutil.copytree(DATA / "switching", tmp_path / "out")
    (record,) = out.glob(".ckptio/*.switch.json")
    # On a disk a version is a time, which git does not keep.
    for name in ("model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors"):
        os.utime(out / name, ns=(0, int(json.loads(record.read_text())["before"][name]["version"])))
    with pytest.raises(ckptio.NotFoundError):
        ckptio.convert(tmp_path / "gone", out, update=True)
    assert files_in(out) == files_in(DATA / "sharded") and ckptio.verify(out, deep=True).ok


def test_a_version_2_plan_runs(tmp_path):
    """It holds `(a + (b @ c.T)[:, :1] * 0.5) < 1`, over the tensors of the source `repo`."""
    stored_plan("version-2", tmp_path).run()
    a, b, c = map(load_file(DATA / "sources/repo/model.safetensors").get, "abc")
    assert_same(load_file(tmp_path / "model.safetensors"), {"t": (a + (b @ c.T)[:, :1] * 0.5) < 1})


def test_a_stored_doubt_has_no_code_and_stops_only_a_strict_run(tmp_path):
    planned = stored_plan("doubtful", tmp_path)
    assert planned.codes == ["uncoded"] and "module." in planned.doubts[0]
    with pytest.raises(ckptio.DoubtError, match="--allow uncoded"):
        planned.run(strict=True)
    assert planned.run(strict=True, allow=["uncoded", "cast-overflow"]).codes == ["uncoded", "cast-overflow"]


def test_a_correction_reaches_only_the_shards_that_it_changes(tmp_path):
    out = shutil.copytree(DATA / "zeros", tmp_path / "out")
    assert ckptio.open(out)["zeros"].to_numpy(raw=True).tolist() == [255] * 4
    wrong, right = sorted(out.glob("*.safetensors"))
    untouched = right.stat().st_ino
    with pytest.raises(ckptio.PlanError, match=f"corrected.*'{wrong.name}'\\).*--update"):
        plan("zeros", out).run()
    assert plan("zeros", out).run(update=True).action == "update"
    assert ckptio.open(out)["zeros"].to_numpy(raw=True).tolist() == [0] * 4
    assert right.stat().st_ino == untouched and ckptio.verify(out, deep=True).ok
    assert plan("zeros", out).run().status == "skipped"


@pytest.mark.parametrize("report", ["report.jsonl", "report.parquet"])
@pytest.mark.parametrize("name", BULK_RUNS)
def test_a_stored_report_lists_jobs_that_count_as_done(name, report, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / name, tmp_path / "run"))
    jobs = report if report.endswith(".jsonl") else pq.read_table(report).to_pylist()
    result = ckptio.bulk(jobs=jobs, workers=1)
    statuses = {job.dest: job.status for job in result.jobs}
    assert statuses == {"out/repo": "skipped", "out/llama": "skipped", "out/absent": "failed"}
    assert files_in(tmp_path / "run") == files_in(DATA / name)
    stored = json.loads((DATA / name / "report.jsonl").read_text().splitlines()[0])
    assert list(stored) == list(result.rows[0])[: len(stored)] and not any(job.codes for job in result.jobs)


@pytest.mark.parametrize("report", ["report.jsonl", "report.parquet"])
def test_a_version_2_report_lists_its_jobs_among_other_rows(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DATA / "sources/repo", "in/repo")
    stored = pq.read_table(DATA / "report-2/report.parquet").to_pylist()
    assert {row["status"] for row in stored} == {"converted", "failed", "passed_over", "orphan"}
    result = ckptio.bulk(jobs=DATA / "report-2" / report if report.endswith(".jsonl") else stored, workers=1)
    assert {job.dest: job.status for job in result.jobs} == {"out/repo": "converted", "out/cut": "failed"}
    assert list(stored[0]) == list(result.rows[0])[: len(stored[0])]
