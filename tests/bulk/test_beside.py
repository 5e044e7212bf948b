"""The files that are in no job: a tokenizer's folder is carried over, and the rest is listed."""

import json
import os
import shutil

import pytest
from safetensors.numpy import save

import ckptio
from ckptio._api.options import parsed
from ckptio._convert.carrying import plan_carrying
from ckptio._convert.run import run_here
from support.values import files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENIZER = "spam/components/tokenizer"
MLFLOW = f"""spam/MLmodel spam/model/config.json spam/model/model.safetensors {TOKENIZER}/tokenizer.json
    {TOKENIZER}/tokenizer_config.json {TOKENIZER}/notes.txt
    spam/components/image_processor/preprocessor_config.json"""


def put(root, paths, text="{}"):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(save(random_arrays()) if path.endswith(".safetensors") else text.encode())


def held(root):
    paths = (os.path.relpath(path, root) for path in root.rglob("*") if path.is_file())
    return sorted(path for path in paths if ".ckptio" not in path)


@pytest.fixture
def run(tmp_path):
    return lambda **options: ckptio.bulk(tmp_path / "in", tmp_path / "out", workers=1, **options)


@pytest.mark.parametrize(
    ("files", "behind"),
    [
        (MLFLOW, "spam/MLmodel"),
        ("model/model.safetensors tokenizer/vocab.txt tokenizer/config.json README.md", "README.md"),
        ("a/model/model.safetensors a/processor/preprocessor_config.json a/data/x.csv", "a/data/x.csv"),
        ("a/model/model.safetensors b/c/tokenizer/tokenizer.json", "b/c/tokenizer/tokenizer.json"),
        # It may be a repo whose weights are still to come.
        ("a/model.safetensors b/tokenizer.json", "b/tokenizer.json"),
    ],
)
def test_each_file_is_converted_or_carried_or_listed(tmp_path, run, files, behind):
    put(tmp_path / "in", files)
    forecast, result = run(dry_run=True), run()
    assert held(tmp_path / "out") == sorted(set(files.split()) - {behind})
    assert result.left_behind == [f"{tmp_path}/in/{behind}"]
    assert (len(result.rows), result.ok, result.notes) == (1, True, [])
    assert forecast.jobs[0].would_write == result.jobs[0].bytes
    assert sorted(result.jobs[0].files) == [f"{tmp_path}/out/{path}" for path in held(tmp_path / "out")]
    assert ckptio.verify(tmp_path / "out", deep=True).ok


def test_the_command_lists_what_stays_behind(tmp_path, cli):
    put(tmp_path / "in", MLFLOW)
    command = "bulk", tmp_path / "in", tmp_path / "out", "--workers", 1, "--only", "spam/*"
    assert f"left behind, as it is in no job: {tmp_path}/in/spam/MLmodel" in cli(*command).stdout
    assert json.loads(cli(*command, "--json").stdout)["left_behind"] == [f"{tmp_path}/in/spam/MLmodel"]


def test_secrets_and_globs_apply_to_a_carried_folder(tmp_path, run):
    put(tmp_path / "in", f"{MLFLOW} {TOKENIZER}/.env")
    assert list(run().jobs[0].left_out) == ["../components/tokenizer/.env"]
    assert run(update=True, include_files=".env", exclude_files="*.txt").ok
    assert held(tmp_path / "out" / TOKENIZER) == [".env", "tokenizer.json", "tokenizer_config.json"]


def test_a_carried_folder_is_kept_in_step_as_any_output(tmp_path, run, monkeypatch):
    source, out = tmp_path / "in" / TOKENIZER, tmp_path / "out" / TOKENIZER
    put(tmp_path / "in", MLFLOW)
    (first,) = run().jobs
    assert "../components/tokenizer/tokenizer.json" in first.copied
    with monkeypatch.context() as patch:
        patch.setattr("ckptio._bulk.batch.Driver", None)  # No worker may start.
        again = run()
    assert (again.jobs[0].status, again.jobs[0].copied, again.orphans) == ("skipped", first.copied, [])

    put(source, "tokenizer.json", '{"new": 1}')
    (source / "notes.txt").unlink()
    assert [(job.status, job.action) for job in run().jobs] == [("failed", "refuse")]
    assert run(update=True, dry_run=True).jobs[0].would_delete == ["../components/tokenizer/notes.txt"]
    assert [(job.status, job.action) for job in run(update=True, verify=True).jobs] == [
        ("converted", "update")
    ]
    assert files_in(out) == files_in(source)

    put(out, "tokenizer.json", '{"edited": 1}')
    assert "could not carry over ../components/tokenizer" in run(update=True).failed[0].error
    assert [repo.url for repo in ckptio.verify(tmp_path / "out").repos if not repo.ok] == [str(out)]
    shutil.rmtree(source)
    assert (run(update=True).orphans, len(files_in(out))) == ([str(out)], 2)


@pytest.mark.parametrize(
    ("damage", "code"),
    [(os.unlink, "source-lost-tokenizer"), (lambda path: os.truncate(path, 1), "source-broken-config")],
)
def test_a_folder_that_has_got_worse_replaces_nothing(tmp_path, run, damage, code):
    put(tmp_path / "in", MLFLOW)
    run()
    before = files_in(tmp_path / "out")
    damage(tmp_path / "in" / TOKENIZER / "tokenizer.json")
    assert [job.codes for job in run(update=True).failed] == [[code]]
    assert files_in(tmp_path / "out") == before


def test_a_tokenizer_does_not_load_in_the_middle_of_its_switch(tmp_path, monkeypatch):
    source, out, seen = tmp_path / "in", tmp_path / "out", []

    def carry(text):
        put(source, "tokenizer_config.json vocab.json merges.txt", text)
        run_here(plan_carrying(str(source), str(out), parsed({"update": True}), ()), False)

    def watched(*args, replace=os.replace, **keywords):
        replace(*args, **keywords)
        seen.append({path.name: path.read_text() for path in out.glob("[a-z]*")})

    carry("[1]")
    monkeypatch.setattr(os, "replace", watched)
    carry("[22]")
    loadable = {frozenset(each.values()) for each in seen if "tokenizer_config.json" in each}
    assert loadable == {frozenset(["[1]"]), frozenset(["[22]"])}


def test_a_folder_waits_for_a_job_that_succeeds(tmp_path, run):
    put(tmp_path / "in", "a.safetensors b.safetensors c.safetensors tokenizer/tokenizer.json")
    os.truncate(tmp_path / "in/a.safetensors", 20)
    assert not run(only="a.*").ok
    assert run(only="b.*", skip="tokenizer").ok
    assert held(tmp_path / "out") == ["b/model.safetensors"]
    assert sum(len(job.copied) for job in run().jobs) == 1
    assert held(tmp_path / "out") == [
        "b/model.safetensors",
        "c/model.safetensors",
        "tokenizer/tokenizer.json",
    ]


def test_a_model_that_lost_its_weights_does_not_become_a_tokenizer(tmp_path, run):
    put(tmp_path / "in", "a/model.safetensors token-tagger/model.safetensors token-tagger/vocab.txt")
    run()
    before = held(tmp_path / "out")
    (tmp_path / "in/token-tagger/model.safetensors").unlink()
    assert run(overwrite=True, update=True).orphans == [f"{tmp_path}/out/token-tagger"]
    assert held(tmp_path / "out") == before


def test_in_place_nothing_is_carried_or_left_behind(tmp_path):
    put(tmp_path, "x.safetensors tokenizer/tokenizer.json README.md")
    result = ckptio.bulk(tmp_path, tmp_path, workers=1)
    assert (result.ok, result.left_behind) == (True, [])
    assert os.listdir(tmp_path / "tokenizer") == ["tokenizer.json"]


def test_a_folder_is_carried_between_buckets(tmp_path, bucket):
    put(tmp_path / "in", MLFLOW)
    places, options = (bucket.upload(tmp_path / "in", "in"), bucket.url("out")), bucket.s3.options
    settings = {"workers": 1, "source_options": options, "dest_options": options, "update": True}
    assert ckptio.bulk(*places, **settings).jobs[0].status == "converted"
    bucket.put(f"in/{TOKENIZER}/tokenizer.json", b'{"new": 1}')
    assert ckptio.bulk(*places, **settings).jobs[0].action == "update"
    assert bucket.get(f"out/{TOKENIZER}/tokenizer.json") == b'{"new": 1}'
    (job,) = ckptio.bulk(*places, **settings).jobs
    assert (job.status, job.requests) == ("skipped", 3)
    assert len(ckptio.verify(places[1], deep=True, storage_options=options).repos) == 3
