"""What each release stored still runs, resumes and verifies, and unchanged work is skipped."""

import shutil

import pytest
from safetensors.numpy import load_file

import ckptio
from released.work import DATA, INTERRUPTED, WORK, plan, served_sources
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


def test_a_version_2_plan_runs(tmp_path):
    """It holds `(a + (b @ c.T)[:, :1] * 0.5) < 1`, over the tensors of the source `repo`."""
    stored_plan("version-2", tmp_path).run()
    a, b, c = map(load_file(DATA / "sources/repo/model.safetensors").get, "abc")
    assert_same(load_file(tmp_path / "model.safetensors"), {"t": (a + (b @ c.T)[:, :1] * 0.5) < 1})
