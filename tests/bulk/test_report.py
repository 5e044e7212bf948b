"""What a run tells whoever has to look into it, and the repos that it is too early to convert."""

import json
import os
from datetime import timedelta

import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save

import ckptio
from ckptio._bulk.choice import Choice
from support.jobs import find
from support.proxy import relayed, s3_error
from support.values import random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def put(root, paths, *, is_old=True):
    for path in paths.split():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b'{"model_type": "toy"}' if ".json" in path else save(random_arrays()))
        if is_old:
            os.utime(root / path, (1e9, 1e9))
    return root


def names(urls, root):
    return [os.path.relpath(url, root) for url in urls]


@pytest.mark.parametrize("report", ["r.jsonl", "r.parquet"])
def test_orphans_and_what_was_passed_over_have_rows_that_are_no_jobs(tmp_path, report):
    source, out = put(tmp_path / "in", "a.safetensors gone.safetensors"), tmp_path / "out"
    ckptio.bulk(source, out, workers=1)
    (source / "gone.safetensors").unlink()
    put(put(source, "bare/config.json"), "new.safetensors", is_old=False)
    ckptio.bulk(source, out, workers=1, min_age="1h", report=(file := tmp_path / report))
    is_text = report.endswith(".jsonl")
    rows = [*map(json.loads, file.read_text().splitlines())] if is_text else pq.read_table(file).to_pylist()
    assert [(row["status"], row["source"], row["dest"], row["codes"]) for row in rows] == [
        ("skipped", f"{source}/a.safetensors", f"{out}/a", []),
        ("passed_over", f"{source}/bare", None, ["no-weights"]),
        ("passed_over", f"{source}/new.safetensors", None, ["passed-over"]),
        ("orphan", None, f"{out}/gone", []),
    ]
    again = ckptio.bulk(jobs=file if is_text else rows, workers=1)
    assert [(job.dest, job.status) for job in again.jobs] == [(f"{out}/a", "skipped")]
    assert [job.status for job in ckptio.convert_many(rows, workers=1)] == ["skipped"]


def test_a_fault_of_the_store_is_retryable_and_a_broken_source_is_not(tmp_path, bucket):
    source = put(tmp_path / "in", "good.safetensors cut.safetensors full.safetensors")
    os.truncate(source / "cut.safetensors", 100)
    with relayed(bucket.s3) as relay:
        relay.intercept = lambda call, forward: (
            s3_error(507, "XMinioStorageFull") if "full/model" in call.key else forward()
        )
        jobs = [(source / f"{name}.safetensors", bucket.url(name)) for name in ("good", "cut", "full", "no")]
        result = ckptio.bulk(
            jobs=jobs, workers=1, dest_options=relay.options, limits=ckptio.Limits(retry_seconds=0.1)
        )
    retryable = {row["dest"].rpartition("/")[2]: row["retryable"] for row in result.rows}
    assert retryable == {"good": None, "cut": False, "full": True, "no": False}


@pytest.mark.parametrize(
    ("young", "jobs", "too_young"),
    [
        ("", "x.safetensors a m/model", ""),
        ("a/docs/card.md", "x.safetensors m/model", "a"),
        ("x.safetensors notes.txt", "a m/model", "x.safetensors"),
        ("m/tokenizer/tokenizer.json", "x.safetensors a", "m/model"),
        ("b/config.json c/model-00001-of-00002.safetensors", "x.safetensors a m/model", "b c"),
    ],
)
def test_a_repo_with_a_young_file_is_passed_over_and_fails_nothing(tmp_path, young, jobs, too_young):
    source = put(tmp_path / "in", "x.safetensors a/config.json a/model.safetensors m/model/model.safetensors")
    found = find(put(source, young, is_old=False), tmp_path / "out", choice=Choice(min_age=3600))
    assert sorted(names(dict(found.jobs), source)) == sorted(jobs.split())
    assert names(found.passed_over, source) == names(found.too_young, source) == too_young.split()
    assert not found.errors


def test_the_output_of_a_young_repo_stays_and_is_no_orphan(tmp_path, cli):
    source, out = put(tmp_path / "in", "a/config.json a/model.safetensors"), tmp_path / "out"
    assert ckptio.bulk(source, out, workers=1, min_age=timedelta(days=1)).jobs[0].status == "converted"
    (source / "a/model.safetensors").unlink()
    put(source, "a/config.json", is_old=False)
    done = cli("bulk", source, out, "--update", "--min-age", "1h30m", "--json")
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["passed_over"], printed["orphans"]) == (0, [f"{source}/a"], [])
    assert ckptio.verify(out / "a").ok


def test_a_buckets_listing_gives_the_age(tmp_path, bucket):
    url = bucket.upload(put(tmp_path / "in", "a/model.safetensors"), "in")
    found = find(url, bucket.url("out"), bucket.s3.options, Choice(min_age=3600))
    assert (found.jobs, found.passed_over) == ([], [f"{url}/a"])


@pytest.mark.parametrize("age", ["soon", "-1h", "1y", "", -1, float("nan"), True])
def test_an_age_must_be_a_duration(age):
    with pytest.raises(ckptio.Error, match="is not a duration"):
        ckptio.bulk("in", "out", min_age=age)
