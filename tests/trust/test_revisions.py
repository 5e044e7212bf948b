"""A correction reaches old outputs, and nothing else makes finished work stale or reads it again."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._formats.registry import writer_for
from ckptio._records.plan_json import stamp_of
from support.values import files_in, random_arrays

OPTIONS = {"cast": "bfloat16", "max_shard_size": 1}


@pytest.fixture
def source(tmp_path):
    save_file(random_arrays(shape=(512, 512)), path := tmp_path / "m.safetensors")
    return path


def rerun(source, out, **options):
    """The report, and the bytes of the source's tensors that it took."""
    checkpoint = ckptio.open(source)
    before = checkpoint.traffic.bytes
    return ckptio.convert(checkpoint, out, **OPTIONS, **options), checkpoint.traffic.bytes - before


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_revision_that_changes_nothing_is_checked_once(source, tmp_path, monkeypatch, dry_run):
    ckptio.convert(source, out := tmp_path / "out", **OPTIONS)
    shards = {path: path.stat().st_ino for path in out.glob("*.safetensors")}
    assert rerun(source, out)[1] == 0
    monkeypatch.setattr(type(writer_for("safetensors")), "revision", 2)
    report, read = rerun(source, out, dry_run=dry_run)
    assert (report.action, read) == ("keep", 4 << 20)
    assert rerun(source, out)[1] == (4 << 20 if dry_run else 0)
    assert rerun(source, out)[1] == 0 and shards == {path: path.stat().st_ino for path in shards}
    receipts = json.loads((out / ".ckptio/model.safetensors.run.json").read_text())["receipts"]
    assert all(receipts[path.name]["revisions"] == {"write safetensors": 2} for path in shards)


def test_a_revision_covers_only_its_own_pair_of_types(tmp_path):
    def revisions(dtype):
        model = ckptio.Checkpoint({"w": np.ones(4, "float32")})
        return stamp_of(ckptio.plan(model, tmp_path, cast=dtype).tasks[0]).revisions

    assert revisions("float8_e8m0fnu") == {"cast float32 float8_e8m0fnu": 2}
    assert revisions("float8_e4m3fn") == revisions("bfloat16") == {}


@pytest.mark.parametrize("limit", [name for name in vars(ckptio.Limits()) if name.startswith("max_")])
def test_a_raised_limit_leaves_finished_work_alone(tmp_path, limit):
    pq.write_table(ckptio.Checkpoint(random_arrays()).batches().read_all(), source := tmp_path / "m.parquet")
    ckptio.convert(source, out := tmp_path / "out")
    before, limits = files_in(out), ckptio.Limits(**{limit: 2 * getattr(ckptio.Limits(), limit)})
    assert ckptio.convert(source, out, limits=limits, memory="3MiB").status == "skipped"
    assert files_in(out) == before
