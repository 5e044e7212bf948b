"""Deciding from listings and records that a job is done. A wrong "done" is the fault to fear."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, save, save_file

import ckptio
from ckptio._api.options import parsed
from ckptio._bulk import outcomes, steps
from ckptio._bulk.jobs import vetted
from released.work import DATA, SITE, WORK, served_sources
from support.proxy import relayed, s3_error
from support.servers import S3
from support.values import files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def run(monkeypatch):
    """Takes a job's steps in this process. It gives the report, and whether the job was planned."""
    plans, plan = [], steps.plan
    monkeypatch.setattr(steps, "plan", lambda *a, **k: plans.append(a) or plan(*a, **k))

    def run(source, dest, **options):
        plans.clear()
        shared, memory = parsed(options | {"memory": 2**28}), 2**28
        result = steps.Begin(*vetted([(source, dest)])).run(shared, memory, False)
        if isinstance(result, steps.RemainingSteps):
            for write in result.writes:
                result.last.shards[write.file] = write.run(shared, memory, False)
            result = result.last.run(shared, memory, False)
        return result, bool(plans)

    return run


def repo(folder, arrays=None):
    (folder / "docs").mkdir(parents=True)
    save_file(arrays or random_arrays(), folder / "model.safetensors")
    for name in ("config.json", "notes.txt", "docs/card.md"):
        (folder / name).write_text("{}")
    return folder


def change(path, data=b"[1]"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    os.utime(path, (1, 1))


def is_known_done(outcome):
    report, planned = outcome
    return (report.status, report.action, planned) == ("skipped", "keep", False)


CHANGES = {
    "weights": lambda root: change(root / "in/model.safetensors", save(random_arrays(seed=1))),
    "a carried file": lambda root: change(root / "in/docs/card.md"),
    "a new file": lambda root: change(root / "in/docs/more.md"),
    "a new folder": lambda root: change(root / "in/more/card.md"),
    "a lost file": lambda root: (root / "in/notes.txt").unlink(),
    "a lost output": lambda root: (root / "out/model.safetensors").unlink(),
    "a lost output in a folder": lambda root: (root / "out/docs/card.md").unlink(),
    "a cut output": lambda root: os.truncate(root / "out/model.safetensors", 50),
    "another conversion": lambda root: ckptio.convert(root / "in", root / "out", cast="float16", update=True),
    "a lost claim": lambda root: (root / "out/.ckptio/model.safetensors.run.json").unlink(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_every_change_is_noticed(run, tmp_path, name):
    source, out = repo(tmp_path / "in"), tmp_path / "out"
    run(source, out)
    assert is_known_done(run(source, out, update=True))
    CHANGES[name](tmp_path)
    assert run(source, out, update=True)[0].status == "converted"
    ckptio.convert(source, tmp_path / "clean")
    assert files_in(out) == files_in(tmp_path / "clean")
    assert is_known_done(run(source, out))


@pytest.mark.parametrize("name", ["notes.txt", "pytorch_model.bin"])
def test_an_edit_or_a_rival_at_the_destination_is_still_refused(run, tmp_path, name):
    source, out = repo(tmp_path / "in"), tmp_path / "out"
    run(source, out)
    change(out / name)
    with pytest.raises(ckptio.PlanError, match=name):
        run(source, out)


def test_a_change_during_the_run_is_noticed_by_the_next(run, tmp_path, monkeypatch):
    source, finish = repo(tmp_path / "in"), steps.Finish.run
    monkeypatch.setattr(steps.Finish, "run", lambda *a: change(source / "late.txt") or finish(*a))
    run(source, tmp_path / "out")
    assert "late.txt" in run(source, tmp_path / "out")[0].copied


@pytest.mark.parametrize("count", [4, 20 << 20], ids=["streamed", "copied by the store"])
def test_a_repeated_step_of_an_update_knows_its_own_file(run, bucket, monkeypatch, count):
    write, options = steps.Write.run, dict.fromkeys(["source_options", "dest_options"], bucket.s3.options)
    monkeypatch.setattr(steps.Write, "run", lambda *a: write(*a) and write(*a[:-1], True))
    for value, action in (1, "write"), (2, "update"):
        source = bucket.put("x.safetensors", save({"w": np.full(count, value, "f4")}))
        assert run(source, bucket.url("out"), update=True, **options)[0].action == action
    assert (load(bucket.get("out/model.safetensors"))["w"] == 2).all()


def test_options_code_recipes_and_functions_plan_again(run, tmp_path, monkeypatch):
    source, out = repo(tmp_path / "in"), tmp_path / "out"
    run(source, out)
    for options in {"recipe": lambda model: model}, {"rename": lambda name: name}:
        assert [run(source, out, **options)[1] for _ in "12"] == [True, True]
    with pytest.raises(ckptio.PlanError, match="earlier conversion"):
        run(source, out, cast="float16", dry_run=True)
    monkeypatch.setattr(outcomes, "_code", lambda: "other")
    assert [run(source, out)[1] for _ in "12"] == [True, False]


def test_another_choice_of_files_plans_again(run, tmp_path):
    source, out = repo(tmp_path / "in"), tmp_path / "out"
    change(source / ".env"), change(source / "notes.md")
    for options, expected in (
        ({}, {"notes.md"}),
        ({"include_files": ".env"}, {".env", "notes.md"}),
        ({"include_files": ".env", "exclude_files": "*.md"}, {".env"}),
    ):
        assert [run(source, out, update=True, **options)[1] for _ in "12"] == [True, False]
        assert {name for name in (".env", "notes.md") if (out / name).exists()} == expected


def test_the_report_is_the_same_and_strict_is_obeyed(run, tmp_path):
    source = repo(tmp_path / "in", {"module.w": np.full(4, 1e9, "f4")})
    change(source / ".env"), change(source / "optimizer.pt")
    options = {"cast": "float16", "allow": ["wrapper-prefix", "cast-overflow"]}
    first, _ = run(source, tmp_path / "out", **options)
    again, planned = run(source, tmp_path / "out", **options)
    assert (len(first.doubts), len(first.warnings), list(first.left_out)) == (2, 2, [".env", "optimizer.pt"])
    assert not planned
    assert again == replace(first, status="skipped", action="keep", bytes=0, seconds=0)
    assert run(source, tmp_path / "out", **options, dry_run=True)[0].bytes == first.bytes
    with pytest.raises(ckptio.DoubtError, match="--allow cast-overflow"):
        run(source, tmp_path / "out", cast="float16", allow="wrapper-prefix")


def test_a_file_that_a_plain_run_kept_is_deleted_by_an_update(run, tmp_path):
    source, out = repo(tmp_path / "in"), tmp_path / "out"
    run(source, out)
    (source / "notes.txt").unlink()
    run(source, out)
    assert is_known_done(run(source, out))
    assert run(source, out, update=True)[0].action == "update"
    assert not (out / "notes.txt").exists()


def test_a_change_in_an_adapter_or_in_borrowed_files_is_noticed(run, tmp_path):
    source, out = tmp_path / "x.safetensors", tmp_path / "out"
    weights = {"q.weight": np.zeros((4, 4), "f4")}
    save_file(weights, source)
    options = {"adapter": tmp_path / "lora", "files_from": repo(tmp_path / "base", weights), "update": True}
    lora = {"base_model.model.q.lora_A.weight": (1, 4), "base_model.model.q.lora_B.weight": (4, 1)}
    change(tmp_path / "lora/adapter_model.safetensors", save({n: np.ones(s, "f4") for n, s in lora.items()}))
    for alpha in (1, 20):
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": alpha, "target_modules": ["q"]}
        change(tmp_path / "lora/adapter_config.json", json.dumps(config).encode())
        run(source, out, **options)
        assert ckptio.open(out)["q.weight"].to_numpy().mean() == alpha
        assert is_known_done(run(source, out, **options))
    change(tmp_path / "base/notes.txt", b"new")
    run(source, out, **options)
    assert (out / "notes.txt").read_text() == "new"


def test_a_loose_file_depends_on_the_neighbours_that_planning_asked_for(run, tmp_path):
    source, dest = tmp_path / "in/rank0.safetensors", tmp_path / "out/one.safetensors"
    change(source, save(random_arrays()))
    run(source, dest)
    change(tmp_path / "in/other.safetensors"), change(tmp_path / "out/other.safetensors")
    assert is_known_done(run(source, dest))
    change(tmp_path / "in/rank1.safetensors")
    assert "one of several ranks" in run(source, dest, strict=False)[0].doubts[0]


def test_converting_in_place_settles(run, tmp_path):
    source = repo(tmp_path / "in")
    assert [run(source, source, to="torch")[1] for _ in "123"] == [True, True, False]


def test_what_the_release_wrote_counts_as_done_and_gains_a_record(run, tmp_path):
    out, (name, options) = shutil.copytree(DATA / "repo", tmp_path / "out"), WORK["repo"]
    with served_sources():
        report, planned = run(f"{SITE}/{name}", out, **options)
        assert (report.status, planned) == ("skipped", True)
        assert is_known_done(run(f"{SITE}/{name}", out, **options))
    assert files_in(out) == files_in(DATA / "repo")


def test_an_older_damaged_or_newer_record_only_costs_a_plan(run, tmp_path):
    sample = Path(__file__).parents[1] / "trust/version_1/job.outcome.json"
    source, out = repo(tmp_path / "in"), tmp_path / "out"
    run(source, out)
    for text in (sample.read_text(), '{"vers', '{"version": 99}'):
        (out / ".ckptio/job.outcome.json").write_text(text)
        assert [run(source, out)[1] for _ in "12"] == [True, False]


def test_in_a_bucket_no_weights_are_read_and_nothing_is_written(run, bucket, tmp_path):
    big = {"w": np.zeros(100_000, "f4")}
    jobs = [(bucket.upload(repo(tmp_path / "in", big), "in"), bucket.url("out"))]
    jobs += [(bucket.put("x.safetensors", save(big)), bucket.url("y.safetensors"))]
    with relayed(bucket.s3) as relay:
        options = {"source_options": relay.options, "dest_options": relay.options}
        for job in jobs:
            run(*job, **options)
            relay.log.clear()
            assert is_known_done(run(*job, **options))
            assert {call.method for call in relay.log} == {"GET"}
            assert sum(call.received for call in relay.log) < 10_000
        bucket.put("x.safetensors", save({"w": big["w"] + 1}))
        assert run(*jobs[1], update=True, **options)[0].action == "update"


def test_verify_catches_a_store_that_keeps_other_bytes(run, bucket, tmp_path):
    source = repo(tmp_path / "in")
    for victim in ("model-00002-of-00002.safetensors", "notes.txt"):

        def spoil(call, forward, key=f"out/{victim}"):
            status, headers, body = forward()
            is_hit = call.name == "get" and call.key == key and status < 300
            return status, headers, body[:-1] + bytes([body[-1] ^ 1]) if is_hit else body

        with relayed(bucket.s3) as relay:
            relay.intercept = spoil
            with pytest.raises(ckptio.StorageError, match=f"{victim} does not read back"):
                run(source, bucket.url("out"), max_shard_size=1024, verify=True, dest_options=relay.options)
        assert not {f"out/{victim}", "out/model.safetensors.index.json"}.intersection(bucket.keys())
    run(source, bucket.url("out"), max_shard_size=1024, verify=True, dest_options=bucket.s3.options)
    assert ckptio.verify(bucket.url("out"), deep=True, storage_options=bucket.s3.options).ok


def test_verify_compares_what_the_store_copied_with_the_source(run, bucket):
    source = bucket.put("x.safetensors", save({"w": np.ones(20 << 20, "f4")}))

    def spoil(call, forward):
        status, headers, body = forward()
        is_hit = call.name == "get" and call.key == "out/model.safetensors" and len(body) > 1 << 20
        return status, headers, body[:-1] + b"\1" if is_hit and body.count(0) == len(body) // 2 else body

    with relayed(bucket.s3) as relay:
        relay.intercept, options = spoil, {"source_options": relay.options, "dest_options": relay.options}
        with pytest.raises(ckptio.StorageError, match="does not read back"):
            run(source, bucket.url("out"), verify=True, **options)
        assert relay.calls("copy_part")


def test_rows_count_requests_and_retries(bucket, tmp_path, cli):
    bucket.upload(repo(tmp_path / "in"), "in")
    busy = [s3_error(503, "SlowDown")] * 2
    with relayed(bucket.s3) as relay:
        relay.intercept = lambda call, forward: busy.pop() if busy and call.method == "PUT" else forward()
        env = S3(relay.options["endpoint_url"]).env
        (row,) = json.loads(cli("bulk", bucket.url("in"), bucket.url("out"), "--json", env=env).stdout)[
            "jobs"
        ]
    # The two listings that find the jobs belong to none of them.
    assert (row["requests"], row["retries"]) == (len(relay.log) - 2, 2)
    assert 0 < row["work_seconds"] <= row["seconds"]
