"""Each code is documented, and a doubt stops a conversion unless it is allowed."""

import json
import pickle
import re
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._core.notes import CODES
from support.values import files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROOT = Path(__file__).parents[2]
WRAPPED = {f"module.{name}": array for name, array in random_arrays().items()}


def make(folder, tensors=WRAPPED, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / name)
    (folder / "config.json").write_text("{}")
    return folder


def test_the_docs_list_each_code_under_its_level():
    sections = (ROOT / "docs/notes.md").read_text().split("\n## ")[1:]
    kinds = [("doubt", False), ("doubt", True), ("warning", False), ("info", False)]
    listed = [
        (code, kind)
        for section, kind in zip(sections, kinds, strict=True)
        for code in re.findall(r"(?m)^\| `([a-z0-9-]+)` \|", section)
    ]
    assert sorted(listed) == sorted((code, (each.level, each.guards_output)) for code, each in CODES.items())


def test_each_code_is_raised_somewhere():
    files = [path for path in (ROOT / "src").rglob("*.py") if path.name != "notes.py"]
    used = {word for path in files for word in re.findall(r'"([a-z0-9-]+)"', path.read_text())}
    assert not CODES.keys() - used


def test_the_message_is_the_fault_then_the_remedy_then_the_flag(tmp_path, cli):
    source, out = make(tmp_path / "in"), tmp_path / "out"
    done = cli("convert", source, out, "--json")
    assert done.returncode == 2 and not out.exists()
    assert done.stderr.strip() in (ROOT / "docs/notes.md").read_text()
    assert (
        json.loads(done.stdout).items() >= {"error_type": "DoubtError", "codes": ["wrapper-prefix"]}.items()
    )
    for flags in (["--allow", "cast-overflow", "--allow", "wrapper-prefix"], ["--no-strict"]):
        assert json.loads(cli("convert", source, out, "--json", *flags).stdout)["codes"] == ["wrapper-prefix"]
    assert cli("convert", source, out).returncode == 2


def test_the_error_keeps_its_notes_through_a_pickle(tmp_path):
    with pytest.raises(ckptio.DoubtError) as stopped:
        ckptio.convert(make(tmp_path / "in"), tmp_path / "out")
    assert [note.code for note in pickle.loads(pickle.dumps(stopped.value)).notes] == ["wrapper-prefix"]


@pytest.mark.parametrize(
    ("allow", "message"),
    [("wrapper", "not the code of a doubt.*wrapper-prefix"), ("wrapper-prefix:a", "bulk")],
)
def test_leave_that_would_do_nothing_is_refused(tmp_path, allow, message):
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.plan(make(tmp_path / "in"), tmp_path / "out", allow=allow)


def test_in_bulk_a_glob_or_a_line_allows_a_doubt_for_some_jobs(tmp_path):
    for name in ("team/a", "team/b", "other"):
        make(tmp_path / "in" / name)
    result = ckptio.bulk(tmp_path / "in", tmp_path / "out", allow="wrapper-prefix:team/*", workers=1)
    (failed,) = result.failed
    assert (failed.source, failed.error_type) == (str(tmp_path / "in/other"), "DoubtError")
    assert [row["codes"] for row in result.rows] == [["wrapper-prefix"]] * 3
    assert not (tmp_path / "out/other").exists()
    job = {"source": failed.source, "dest": failed.dest, "allow": "wrapper-prefix"}
    assert ckptio.bulk(jobs=[job], allow="cast-overflow", workers=1).ok


def test_a_doubt_that_guards_an_output_is_allowed_only_by_name_for_the_run(tmp_path):
    source, out = make(tmp_path / "in", random_arrays()), tmp_path / "out"
    ckptio.convert(source, out)
    before = files_in(out)
    (source / "config.json").unlink()
    for options in ({}, {"strict": False}, {"dry_run": True}):
        with pytest.raises(ckptio.DoubtError, match="--allow source-lost-config"):
            ckptio.convert(source, out, update=True, **options)
    job = {"source": str(source), "dest": str(out), "allow": "source-lost-config"}
    with pytest.raises(ckptio.PlanError, match="a job may not allow source-lost-config"):
        ckptio.bulk(jobs=[job], update=True)
    assert files_in(out) == before
    assert ckptio.convert(source, out, update=True, allow="source-lost-config").codes == [
        "source-lost-config"
    ]
    assert list(files_in(out)) == ["model.safetensors"]


@pytest.mark.parametrize("order", [1, -1])
def test_an_average_has_the_doubts_of_every_source(tmp_path, order):
    plain = make(tmp_path / "plain", random_arrays())
    for name in ("model.early.safetensors", "model.late.safetensors"):
        two = make(tmp_path / "two", random_arrays(), name)
    for source in ([plain, two][::order], ckptio.average([plain, two][::order])):
        with pytest.raises(ckptio.DoubtError, match=r"model\.late.*--allow ambiguous-source"):
            ckptio.convert(source, tmp_path / "out")
