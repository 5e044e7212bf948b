"""Filters, the options of single jobs, and what a run says of itself."""

import json
import os

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save

import ckptio
from ckptio._bulk.choice import Choice
from support.jobs import find
from support.proxy import relayed, s3_error
from support.servers import S3
from support.values import random_arrays


def make(root, paths):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"{}" if path.endswith(".json") else save(random_arrays()))
    return root


RUNS = """t/open/config.json t/open/checkpoint-9/model.safetensors t/open/checkpoint-10/model.safetensors
    t/done/adapter_model.safetensors t/done/checkpoint-5/adapter_model.safetensors
    light/epoch=2-step=30.ckpt light/epoch=10-step=110.ckpt
    fsdp/step_2/pytorch_model_fsdp_0/.metadata fsdp/step_2/optimizer_0/.metadata
    fsdp/step_1/pytorch_model_fsdp_0/.metadata lost/config.json lost/inner/config.json"""


@pytest.mark.parametrize(
    ("choice", "sources", "passed_over"),
    [
        (Choice(only=["t/*-9", "lost"]), "t/open/checkpoint-9", "lost"),
        (Choice(skip=["t*", "light/*", "*_1/*"]), "fsdp/step_2/pytorch_model_fsdp_0", "lost"),
        (
            Choice(latest=True),
            "fsdp/step_2/pytorch_model_fsdp_0 light/epoch=10-step=110.ckpt t/done t/open/checkpoint-10",
            "lost",
        ),
        (Choice(["t/*"], ["*-10", "t/done"], True), "t/open/checkpoint-9", ""),
    ],
)
def test_filters(tmp_path, choice, sources, passed_over):
    found = find(make(tmp_path / "in", RUNS), tmp_path / "out", choice=choice)
    assert sorted(os.path.relpath(source, tmp_path / "in") for source, _ in found.jobs) == sources.split()
    assert [os.path.relpath(each, tmp_path / "in") for each in found.passed_over] == passed_over.split()
    with pytest.raises(ckptio.PlanError, match="leave nothing"):
        find(tmp_path / "in", tmp_path / "out", choice=Choice(["t"]))


def test_a_skipped_repo_is_not_carried_over_by_the_one_around_it(tmp_path, cli):
    make(tmp_path / "in", "a/config.json a/model.safetensors a/private/config.json lost/config.json")
    (tmp_path / "in/a/private/model.safetensors").write_bytes(save({"x": random_arrays()["layers.0.weight"]}))
    (tmp_path / "in/lost/config.json").write_text('{"model_type": "llama"}')
    command = ["bulk", tmp_path / "in", tmp_path / "out", "--skip", "*/private", "--workers", 1]
    assert [cli(*command, *flags).returncode for flags in ([], ["--allow", "no-weights:lo*"])] == [1, 0]
    assert sorted(os.listdir(tmp_path / "out/a")) == [".ckptio", "config.json", "model.safetensors"]


def test_a_job_has_its_own_options_and_its_row_repeats_them(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(make(tmp_path, "a.safetensors"))
    own = {"cast": "float16", "rename": ["layers=l"], "max_shard_size": 600, "keep": "l.0.*"}
    lines = [{"dest": "x", **own}, {"dest": "y", "owner": "float16", "max_shard_size": "1GB"}]
    (tmp_path / "jobs").write_text(
        "\n".join(json.dumps({"source": "a.safetensors"} | each) for each in lines)
    )
    flags = ["--cast", "bfloat16", "--keep", "absent", "--workers", 1]
    done = cli("bulk", "--jobs", "jobs", "--report", "r.jsonl", *flags)
    assert "'owner', which is not an option" in done.stderr and done.returncode == 1
    assert "no tensor matches --keep 'absent' in any repo" in done.stdout
    assert [ckptio.open("x")[f"l.{n}.weight"].dtype for n in "01"] == ["float32", "float16"]
    assert ckptio.open("y")["layers.0.weight"].dtype == "bfloat16"
    again = cli("bulk", "--jobs", "r.jsonl", "--report", "r.parquet", *flags)
    assert "2 skipped" in again.stdout
    assert "ignoring" not in again.stderr
    assert pq.read_table("r.parquet").sort_by("dest")["cast"].to_pylist() == ["float16", None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({key: "x"}, f"may not set {key}") for key in ("recipe", "overwrite", "limits", "dest_options")),
        ({"update": True}, "may not widen"),
        ({"dequantize": "false"}, "true or false"),
        ({"rename": ["a"]}, "REGEX=NEW"),
        ({"cast": "float17"}, "the job for a: .*float17"),
    ],
)
def test_options_that_a_job_may_not_have(options, message):
    with pytest.raises(ckptio.Error, match=message):
        ckptio.convert_many([{"source": "a", "dest": "b", **options}])


def test_a_run_that_cannot_write_stops_at_the_start(bucket, cli, tmp_path):
    source, env = make(tmp_path / "in", "a.safetensors"), bucket.s3.env
    bucket.put("r.jsonl", b"last night")
    done = cli("bulk", source, "s3://absent-bucket/out", "--report", bucket.url("r.jsonl"), env=env)
    assert (done.returncode, bucket.get("r.jsonl")) == (2, b"last night")
    with relayed(bucket.s3) as relay:
        relay.intercept = lambda call, forward: s3_error(403, "AccessDenied")
        denied = S3(relay.options["endpoint_url"]).env
        for arguments in [bucket.url("out")], [tmp_path / "out", "--report", bucket.url("r.jsonl")]:
            done = cli("bulk", source, *arguments, env=denied)
            assert (done.returncode, "access denied" in done.stderr) == (2, True)
        assert not (tmp_path / "out").exists()
        done = cli("bulk", source, bucket.url("out"), "--dry-run", "--json", env=denied)
    assert (done.returncode, json.loads(done.stdout)["error_type"]) == (2, "AccessDeniedError")
    jobs = [(source / "a.safetensors", "s3://absent-bucket/out")]
    (report,) = ckptio.convert_many(jobs, workers=1, dest_options=bucket.s3.options)
    assert (report.status, report.error_type) == ("failed", "NotFoundError")
