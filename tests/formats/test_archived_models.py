"""A model inside a tar or a zip opens, converts and is found as a repo."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save

import ckptio
from support.archives import pickled, write_tar, write_zip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

W = np.arange(12, dtype="float32").reshape(3, 4)
TORCH, SAFE = pickled({"w": torch.tensor(W)}), save({"w": W})
LEGACY = pickled({"w": torch.tensor(W)}, _use_new_zipfile_serialization=False)
NEMO = {".": None, "./a_vocab.txt": b"a", "./model_config.yaml": b"a: 1", "./model_weights.ckpt": TORCH}
ARCHIVES = {
    "nemo": lambda at: write_tar(at / "m.nemo", NEMO | {"./b_speakers.pt": pickled({"s": torch.ones(2)})}),
    "old nemo": lambda at: write_tar(at / "m.nemo", NEMO, "w:gz"),
    "macOS": lambda at: write_tar(at / "model.tar.gz", {"._model.pth": b"\0\5", "model.pth": TORCH}, "w:gz"),
    "legacy": lambda at: write_tar(at / "model.tar.gz", {"model-v1.pth": LEGACY, "code/a.py": b""}, "w:gz"),
    "in a folder": lambda at: write_tar(at / "x.tgz", {"a/b/model.safetensors": SAFE}, "w:gz"),
    "steps": lambda at: write_tar(at / "x.tar", {"checkpoint-9/w.pt": b"", "checkpoint-10/w.pt": TORCH}),
    "below labels": lambda at: write_tar(at / "x.tar", {"labels.pt": pickled({"a": 1}), "m/w.pt": TORCH}),
    "below data": lambda at: write_tar(at / "x.tar", {"mean.npy": b"", "m/model.safetensors": SAFE}),
    "beside a step": lambda at: write_tar(at / "x.tar", {"checkpoint-5/w.pt": b"", "out/final/w.pt": TORCH}),
    "plain tar": lambda at: write_tar(at / "x.tar", {"pytorch_model.bin": TORCH}),
    "zip": lambda at: write_zip(at / "x.zip", {"__MACOSX/m/._w.pt": b"\0", "m/w.pt": TORCH}),
    "deflated": lambda at: write_zip(at / "x.zip", {"model.safetensors": SAFE}, zipfile.ZIP_DEFLATED),
    "nested": lambda at: write_tar(
        at / "model.tar.gz", {"m.nemo": write_tar(at.parent / "inner", NEMO).read_bytes()}, "w:gz"
    ),
}


def outputs(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*.*") if ".ckptio" not in p.parts)


@pytest.mark.parametrize("case", ARCHIVES)
def test_it_opens_and_converts_from_disk_and_http(case, tmp_path, web):
    path = ARCHIVES[case](tmp_path / "in")
    for number, url in enumerate((path, web.url(f"in/{path.name}"))):
        ckpt = ckptio.open(url)
        assert (list(ckpt), ckpt.url) == (["w"], str(url))
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(ckpt))["w"].to_numpy(), W)
        out = tmp_path / f"out{number}"
        assert ckptio.Plan.from_json(ckptio.plan(url, out).to_json()).run().status == "converted"
        np.testing.assert_array_equal(load_file(out / "model.safetensors")["w"], W)
        assert ckptio.convert(url, out).status == "skipped"
        assert ckptio.verify(url, deep=True).ok


def test_the_other_files_are_carried_as_a_repos_are(tmp_path):
    members = {
        "config.json": b'{"a": 1}',
        "pytorch_model.bin": TORCH,
        "code/inference.py": b"pass",
        "checkpoint-5/pytorch_model.bin": TORCH,
        ".env": b"KEY=1",
    }
    path = write_tar(tmp_path / "in/model.tar.gz", members, "w:gz")
    (tmp_path / "in/README.md").write_text("")
    assert ckptio.open(path).config == {"a": 1}
    report = ckptio.convert(path.parent, tmp_path / "out")
    assert outputs(tmp_path / "out") == ["code/inference.py", "config.json", "model.safetensors"]
    assert sorted(report.left_out) == [".env", "README.md", "checkpoint-5/"]


def test_files_above_the_weights_are_carried_unless_the_model_has_its_own_config(tmp_path):
    members = {"model_config.yaml": b"a: 1", "weights/w.pt": TORCH}
    ckptio.convert(write_tar(tmp_path / "a.nemo", members), tmp_path / "a")
    assert outputs(tmp_path / "a") == ["model.safetensors", "model_config.yaml"]
    report = ckptio.convert(
        write_tar(tmp_path / "b.tar", members | {"weights/config.json": b"{}"}), tmp_path / "b"
    )
    assert outputs(tmp_path / "b") == ["config.json", "model.safetensors"]
    assert list(report.left_out) == ["model_config.yaml"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("../w.pt", TORCH)], "not a plain path"),
        ([("w.pt", TORCH), ("/tmp/a.txt", b"")], "not a plain path"),
        ([("a::/b/w.pt", TORCH)], "not a plain path"),
        ([("a/w.pt", TORCH), ("b/c/w.pt", TORCH)], "several models"),
        ([("w.pt", TORCH), ("./w.pt", TORCH)], "two members named"),
        ([("xgboost-model", b"x")], "no weights that ckptio reads: it holds 'xgboost-model'"),
        ([("a/w.pt", TORCH), ("b/w.pt", TORCH)], "several models.*name one, as in tar://a::"),
        ([(f"mp_rank_0{n}/model_weights.ckpt", TORCH) for n in (0, 1)], "Megatron"),
        ([("a/" * 200 + "w.pt", TORCH)], "max_depth"),
    ],
)
def test_an_odd_archive_is_refused_with_the_cause(tmp_path, members, message):
    with pytest.raises(ckptio.Error, match=message):
        ckptio.convert(write_tar(tmp_path / "m.nemo", members), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damage_to_the_data_fails_the_archives_checksum(tmp_path):
    large = save({"w": np.arange(300_000, dtype="float32")})
    with pytest.raises(ckptio.FormatError, match="CRC"):
        path = write_zip(tmp_path / "m.zip", {"model.safetensors": large})
        data = bytearray(path.read_bytes())
        data[600_000] ^= 1
        path.write_bytes(data)
        ckptio.convert(path, tmp_path / "out")
    assert "CRC" in ckptio.verify(path, deep=True).problems[0]
    path = write_tar(tmp_path / "model.tar.gz", {"model.safetensors": large}, "w:gz")
    data = bytearray(path.read_bytes())
    for damaged in data[:-6] + bytes([data[-6] ^ 1]) + data[-5:], data[:-100]:
        path.write_bytes(damaged)
        assert "model.tar.gz" in ckptio.verify(path).problems[0]


def test_unpacking_stops_at_the_limit(tmp_path):
    path = write_tar(tmp_path / "model.tar.gz", {"zeros": bytes(20_000_000), "w.pt": TORCH}, "w:gz")
    padded = path.read_bytes() + bytes(500_000)
    for url in path, write_tar(tmp_path / "outer.tgz", {"model.tar.gz": padded}, "w:gz"):
        with pytest.raises(ckptio.LimitError, match="max_expanded_bytes"):
            ckptio.open(url, limits=ckptio.Limits(max_expanded_bytes=1_000_000))


def test_a_new_archive_whose_members_have_the_old_sizes_and_times_is_noticed(tmp_path):
    for url in tmp_path / "m.nemo", f"tar://model.safetensors::{tmp_path}/m.nemo":
        for step, values in enumerate((W, W + 1)):
            os.utime(write_tar(tmp_path / "m.nemo", {"model.safetensors": save({"w": values})}), (step, step))
            ckptio.convert(url, tmp_path / "out", overwrite=True)
            np.testing.assert_array_equal(load_file(tmp_path / "out/model.safetensors")["w"], values)


def test_a_stored_plan_that_pins_a_members_time_still_runs(tmp_path):
    path = write_tar(tmp_path / "m.tar", {"model.safetensors": SAFE})
    plan = json.loads(ckptio.plan(f"tar://model.safetensors::{path}", tmp_path / "out.safetensors").to_json())
    plan["blobs"][0]["version"] = "1700000000"
    ckptio.Plan.from_json(json.dumps(plan)).run()
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["w"], W)


def test_the_archive_is_never_overwritten(tmp_path):
    path = write_zip(tmp_path / "m.pt", {"model.safetensors": SAFE})
    with pytest.raises(ckptio.PlanError, match="one of the source's files"):
        ckptio.convert(path, path, overwrite=True)


def test_listing_a_tar_fetches_little_and_gzip_is_fetched_once(tmp_path, web):
    noise = np.random.default_rng(0).bytes(80_000_000)
    large = pickled({"w": torch.frombuffer(bytearray(noise), dtype=torch.uint8)})

    def fetched():
        ranges = [request.headers["Range"][6:].split("-") for request in web.log if "." in request.path]
        web.log.clear()
        return sum(int(last) - int(first) + 1 for first, last in ranges)

    write_tar(tmp_path / "m.nemo", NEMO | {"./model_weights.ckpt": large})
    ckptio.open(web.url("m.nemo"))
    assert fetched() < len(large) / 100
    path = write_tar(
        tmp_path / "model.tar.gz",
        {"model.safetensors": save({"w": np.frombuffer(noise[:5_000_000], "u1")})},
        "w:gz",
    )
    ckptio.convert(web.url("model.tar.gz"), tmp_path / "out", max_shard_size="1MB")
    assert fetched() < 1.1 * path.stat().st_size


@pytest.fixture
def prefix(tmp_path):
    write_tar(tmp_path / "in/job/output/model.tar.gz", {"model.pth": TORCH}, "w:gz")
    write_tar(tmp_path / "in/job/output/output.tar.gz", {"model.pth": TORCH}, "w:gz")
    write_tar(tmp_path / "in/trees/model.tar.gz", {"model.joblib": b"x"}, "w:gz")
    write_tar(tmp_path / "in/trees/none/model.tar.gz", {}, "w:gz")
    write_tar(tmp_path / "in/speech/asr.nemo", NEMO)
    write_zip(tmp_path / "in/speech/data.zip", {"w.pt": TORCH})
    return tmp_path / "in"


def test_a_scan_lists_archives_and_unpacks_no_gzip(prefix):
    rows = {row["source"].removeprefix(f"{prefix}/"): row for row in ckptio.scan(prefix).to_pylist()}
    assert {path: (row["status"], row["tensors"], row["pickles"]) for path, row in rows.items()} == {
        "job/output/model.tar.gz": ("unread", None, ["model.tar.gz"]),
        "trees/model.tar.gz": ("unread", None, ["model.tar.gz"]),
        "trees/none/model.tar.gz": ("unread", None, ["model.tar.gz"]),
        "speech/asr.nemo": ("ok", 1, ["model_weights.ckpt"]),
    }


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.heavy)])
def test_bulk_converts_archives_and_does_not_open_them_again(prefix, tmp_path, store, request):
    url, options = str(prefix), None
    if store == "s3":
        bucket = request.getfixturevalue("bucket")
        url, options = bucket.upload(prefix, "in"), bucket.s3.options
    result = ckptio.bulk(url, tmp_path / "out", workers=1, source_options=options)
    assert (result.ok, result.total) == (True, 2)
    assert sorted(result.passed_over) == [f"{url}/trees/model.tar.gz", f"{url}/trees/none/model.tar.gz"]
    assert result.left_behind == [f"{url}/job/output/output.tar.gz", f"{url}/speech/data.zip"]
    assert outputs(tmp_path / "out") == [
        "job/output/model/model.safetensors",
        *(f"speech/asr/{name}" for name in ("a_vocab.txt", "model.safetensors", "model_config.yaml")),
    ]
    assert len(list((tmp_path / "out").rglob("*.outcome.json"))) == 2
    again = ckptio.bulk(url, tmp_path / "out", workers=1, source_options=options)
    assert [job.status for job in again.jobs] == ["skipped"] * 2


def test_an_archive_that_has_lost_its_weights_fails_its_job(prefix, tmp_path):
    ckptio.bulk(prefix / "speech", tmp_path / "out", workers=1)
    write_tar(prefix / "speech/asr.nemo", {"model_config.yaml": b""})
    [job] = ckptio.bulk(prefix / "speech", tmp_path / "out", workers=1, update=True).failed
    assert "no weights" in job.error
